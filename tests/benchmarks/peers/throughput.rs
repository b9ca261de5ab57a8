//! Real tasks per second on one node. Every scheduler runs the same array of `true`, in the same
//! number of slots, and is timed from the submission until all tasks have ended.

use std::{thread::available_parallelism, time::Instant};

use remuda_harness::{Dev, figures::median, until};

use crate::{hyperqueue, slurm::Slurm, table};

/// How many tasks may run at once.
pub const SLOTS: u32 = 16;
const TASKS: u32 = 300;
const ROUNDS: usize = 3;

fn tasks_per_second(run_array: impl FnOnce()) -> f64 {
    let start = Instant::now();
    run_array();
    f64::from(TASKS) / start.elapsed().as_secs_f64()
}

fn of_remuda() -> f64 {
    let sandbox = crate::sandbox();
    let dev = Dev::start(&sandbox, &[]);
    let cpus = available_parallelism().unwrap().get() as f64 / f64::from(SLOTS);
    let submit = format!("submit --array 1-{TASKS}%{SLOTS} --cpus {cpus:.3} --memory 128M -- true");
    let rate = tasks_per_second(|| {
        let job = dev.cli.call(&submit.split(' ').collect::<Vec<_>>()).ok();
        let wait = dev.cli.command(&["wait", job.trim()]).output().unwrap();
        assert!(wait.status.success(), "{wait:?}");
    });
    until("all containers are removed", || sandbox.containers().is_empty());
    rate
}

fn of_slurm() -> Option<f64> {
    let slurm = Slurm::start()?;
    Some(tasks_per_second(|| slurm.run_array(TASKS)))
}

pub fn measure() {
    let mut ours = Vec::new();
    let mut slurm_rates = Vec::new();
    let mut hyperqueue_rates = Vec::new();
    for _ in 0..ROUNDS {
        ours.push(of_remuda());
        slurm_rates.extend(of_slurm());
        hyperqueue_rates.extend(hyperqueue::tasks_per_second(TASKS));
    }
    let ours = median(ours);
    let measure = format!("An array of {TASKS} real tasks, in {SLOTS} slots");
    for (peer, rates) in [("Slurm", slurm_rates), ("HyperQueue", hyperqueue_rates)] {
        let theirs = (!rates.is_empty()).then(|| median(rates));
        table::compared(&measure, "/s", ours, peer, theirs);
    }
}
