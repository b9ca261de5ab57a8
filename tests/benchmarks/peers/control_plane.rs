//! What remuda's own programs cost, with Docker left out. No process is started in these
//! measures, so they cannot be compared with any peer's.

use std::{thread::sleep, time::Instant};

use remuda_harness::{
    Cluster, Fleet, Setup,
    figures::{median, millis},
};

use crate::{
    latency::{PAUSE, STARTS},
    load, table,
};

const SIMULATED_NODES: u32 = 1000;
const SIMULATED_TASKS: u32 = 100_000;

/// The times from a submission to two of the agent's calls to Docker, in milliseconds.
struct DockerCalls {
    /// The first call about the job's container, which asks whether it exists.
    first: f64,
    create: f64,
}

fn time_docker_calls(cluster: &Cluster, run_job: impl FnOnce()) -> DockerCalls {
    load::wait_until_idle(cluster);
    sleep(PAUSE);
    let calls = cluster.docker.calls();
    let start = Instant::now();
    run_job();
    let calls: Vec<_> =
        calls.try_iter().filter(|(_, target)| target.contains("/containers/")).collect();
    let ms_until = |part: &str| {
        let (time, _) = calls.iter().find(|(_, target)| target.contains(part)).unwrap();
        millis(*time - start)
    };
    DockerCalls { first: ms_until("remuda-"), create: ms_until("/containers/create") }
}

fn measure_dispatch() {
    // The proxy in front of Docker records the time of each call.
    let setup = Setup { bypasses_docker_proxy: false, ..load::setup(&[1]) };
    let cluster = Cluster::start(crate::sandbox(), setup);
    let user = load::users(&cluster, 1).remove(0);
    let mut by_rest = Vec::new();
    let mut by_cli = Vec::new();
    for _ in 0..STARTS {
        by_rest.push(time_docker_calls(&cluster, || {
            let id = cluster.runtime.block_on(user.submit(load::job(0, 0)));
            cluster.runtime.block_on(user.wait(id));
        }));
        by_cli.push(time_docker_calls(&cluster, || {
            user.cli.call(&["run", "--", "true"]).ok();
        }));
    }
    let first = |all: &[DockerCalls]| median(all.iter().map(|calls| calls.first).collect());
    let create = median(by_rest.iter().map(|calls| calls.create).collect());
    table::alone("From a call of the API to the agent's first Docker call", " ms", first(&by_rest));
    table::alone("From the start of `remuda run` to that call", " ms", first(&by_cli));
    table::alone("From a call of the API to the call that creates the container", " ms", create);
}

fn measure_simulated_tasks() {
    let cluster = load::cluster(&[]);
    let _fleet = Fleet::start(&cluster, SIMULATED_NODES, 8);
    let user = load::users(&cluster, 1).remove(0);
    let mut array = load::job(1, 0);
    array["array"] = format!("1-{SIMULATED_TASKS}").into();
    let start = Instant::now();
    let id = cluster.runtime.block_on(user.submit(array));
    let ended = cluster.runtime.block_on(user.wait(id));
    let rate = f64::from(SIMULATED_TASKS) / start.elapsed().as_secs_f64();
    assert_eq!(ended["array"]["succeeded"], SIMULATED_TASKS);
    table::alone("An array's tasks, on 1,000 simulated agents", "/s", rate);
}

pub fn measure() {
    measure_dispatch();
    measure_simulated_tasks();
}
