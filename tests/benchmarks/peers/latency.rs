//! From a submission to the agent's calls to Docker, on an idle cluster.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use remuda_harness::{
    figures::{median, millis},
    until,
};

use crate::{
    hyperqueue, load,
    slurm::Slurm,
    table::{self, Target},
};

const STARTS: usize = 41;
const REST: Duration = Duration::from_millis(600);

pub fn measure() {
    let cluster = load::cluster(&[1]);
    let user = load::users(&cluster, 1).remove(0);
    // To the first call that is about the container, and to the one that makes it.
    let time = |submit: &dyn Fn()| {
        until("the cluster is idle", || {
            load::jobs_that_are(&cluster, "running") == 0 && cluster.sandbox.containers().is_empty()
        });
        sleep(REST);
        let calls = cluster.docker.calls();
        let began = Instant::now();
        submit();
        let calls = Vec::from_iter(calls.try_iter());
        ["remuda-", "/containers/create"].map(|part| {
            let is_meant = |target: &str| target.contains(part) && target.contains("/containers/");
            millis(calls.iter().find(|(_, target)| is_meant(target)).unwrap().0 - began)
        })
    };
    let by_rest = || {
        cluster
            .runtime
            .block_on(async { drop(user.wait(user.submit(load::job(0, 0)).await).await) })
    };
    let by_cli = || drop(user.cli.call(&["run", "--", "true"]).ok());
    let slurm = Slurm::start();
    let mut times = <[Vec<f64>; 4]>::default();
    for _ in 0..STARTS {
        let [first, create] = time(&by_rest);
        let [from_cli, _] = time(&by_cli);
        until("the cluster is idle", || cluster.sandbox.containers().is_empty());
        sleep(REST);
        let srun = slurm.as_ref().map(|slurm| millis(slurm.srun_to_start()));
        for (all, one) in times.iter_mut().zip([Some(first), Some(create), Some(from_cli), srun]) {
            all.extend(one);
        }
    }
    drop((slurm, cluster));
    let [first, create, from_cli, srun] = times.map(|all| (!all.is_empty()).then(|| median(all)));
    let hyperqueue = ("HyperQueue", hyperqueue::measure("ms_to_start"));
    let srun = ("`srun`", srun);
    for (measure, ours, theirs, target) in [
        ("Submit to the agent's first Docker call", first, hyperqueue, Target::AtMost(1.0)),
        ("The same", first, srun, Target::AtMost(0.25)),
        ("The same, from the start of `remuda run`", from_cli, srun, Target::None),
        ("Submit to the call that makes the container", create, hyperqueue, Target::None),
    ] {
        table::ratio(measure, " ms", ours.unwrap(), theirs, target);
    }
}
