//! HyperQueue, which its Python package starts and drives.
//! Each measure is `None` if the package is not installed.

use std::{process::Command, time::Duration};

use crate::throughput::SLOTS;

/// The median time from a submission until the task's process runs.
pub fn ms_until_start(starts: usize, pause: Duration) -> Option<f64> {
    run_driver(&format!("latency {SLOTS} {starts} {}", pause.as_secs_f64()))
}

pub fn tasks_per_second(tasks: u32) -> Option<f64> {
    run_driver(&format!("throughput {SLOTS} {tasks}"))
}

fn run_driver(arguments: &str) -> Option<f64> {
    let sandbox = crate::sandbox();
    let python = |script: &str| {
        let mut command = Command::new("python3");
        command.args(["-c", script]).args(arguments.split(' ')).current_dir(sandbox.path(""));
        command.output()
    };
    if !python("import hyperqueue").is_ok_and(|output| output.status.success()) {
        return None;
    }
    let output = python(include_str!("drive_hyperqueue.py")).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let stdout = String::from_utf8(output.stdout).unwrap();
    Some(stdout.lines().last().unwrap().parse().unwrap())
}
