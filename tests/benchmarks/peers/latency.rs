//! The time from a submission until the task's process runs, on an idle cluster.
//!
//! Every scheduler runs `date`, which prints the time at which it ran.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use remuda_harness::{
    Image,
    figures::{median, millis},
};
use serde_json::json;

use crate::{hyperqueue, load, slurm::Slurm, table};

pub const STARTS: usize = 41;
/// The pause before each start, so that the start meets an idle scheduler.
pub const PAUSE: Duration = Duration::from_millis(600);
const PRINT_TIME: [&str; 2] = ["/bin/date", "+%s.%N"];

/// Calls `run`, which returns what `PRINT_TIME` has printed, and returns how late that time is.
fn ms_until_start(run: impl FnOnce() -> String) -> f64 {
    sleep(PAUSE);
    let submitted_at = SystemTime::now();
    let started_at = UNIX_EPOCH + Duration::from_secs_f64(run().trim().parse().unwrap());
    millis(started_at.duration_since(submitted_at).unwrap())
}

/// Times a command that runs the program given as its last arguments.
fn ms_until_start_by(mut launcher: Command) -> f64 {
    ms_until_start(|| {
        let output = launcher.args(PRINT_TIME).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    })
}

pub fn measure() {
    let image = Image::of(&PRINT_TIME[..1], &[]);
    let cluster = load::cluster(&[0]);
    let user = load::users(&cluster, 1).remove(0);
    let slurm = Slurm::start();
    let submit_over_rest = || {
        let job = json!({ "name": "clock", "roles": [{ "command": PRINT_TIME }] });
        let id = cluster.runtime.block_on(user.submit(job));
        cluster.runtime.block_on(user.wait(id));
        user.cli.call(&["logs", &id.to_string()]).ok()
    };

    let mut by_rest = Vec::new();
    let mut by_cli = Vec::new();
    let mut by_docker = Vec::new();
    let mut by_srun = Vec::new();
    for _ in 0..STARTS {
        by_rest.push(ms_until_start(submit_over_rest));
        load::wait_until_idle(&cluster);
        by_cli.push(ms_until_start_by(user.cli.command(&["run", "--"])));
        load::wait_until_idle(&cluster);
        let mut docker_run = Command::new("docker");
        docker_run.args(["run", "--rm", &image.name]);
        by_docker.push(ms_until_start_by(docker_run));
        if let Some(slurm) = &slurm {
            by_srun.push(ms_until_start_by(slurm.command("srun", "")));
        }
    }
    let srun = slurm.map(|_| median(by_srun));
    drop(cluster);
    let hyperqueue = hyperqueue::ms_until_start(STARTS, PAUSE);

    let measure = "From a call of the API until the process runs";
    table::compared(measure, " ms", median(by_rest), "HyperQueue", hyperqueue);
    let measure = "From the start of the CLI until the process runs";
    let by_cli = median(by_cli);
    table::compared(measure, " ms", by_cli, "`srun`", srun);
    table::compared(measure, " ms", by_cli, "a bare `docker run`", Some(median(by_docker)));
}
