//! Tasks a second through the coordinator, the journal and NATS, to simulated agents.

use std::time::Instant;

use remuda_harness::Fleet;

use crate::{
    hyperqueue, load,
    table::{self, Target},
};

const TASKS: u32 = 100_000;
const NOMADS_C1M: f64 = 3750.0;

pub fn measure() {
    let rate = {
        let cluster = load::cluster(&[]);
        let _fleet = Fleet::start(&cluster, 1000, 8);
        let user = load::users(&cluster, 1).remove(0);
        let mut array = load::job(1, 0);
        let began = Instant::now();
        array["array"] = format!("1-{TASKS}").into();
        let ended = cluster.runtime.block_on(async { user.wait(user.submit(array).await).await });
        assert_eq!(ended["array"]["succeeded"], TASKS);
        f64::from(TASKS) / began.elapsed().as_secs_f64()
    };
    let beside = ("HyperQueue's array", hyperqueue::measure("tasks_per_second"));
    table::ratio("Tasks to 1,000 simulated agents", "/s", rate, beside, Target::AtLeast(10.0));
    table::ratio(
        "The same",
        "/s",
        rate,
        ("Nomad's C1M, as published", Some(NOMADS_C1M)),
        Target::None,
    );
}
