//! Tells a job when it has reached its limit on processes. The job's own error is only "Resource
//! temporarily unavailable", and a job may hang on that, so the log says it while the job runs.

use std::{
    io,
    sync::{Arc, Mutex, Once},
    thread,
    time::Duration,
};

use crate::{
    cgroup,
    output::Output,
    threads::{in_background, lock},
};

const INTERVAL: Duration = Duration::from_secs(5);

static REPORTED: Once = Once::new();

/// Writes to the log if the limit has been reached, and has not been reported yet.
pub fn report(output: &Mutex<Output>) {
    let Some(limit) = cgroup::exceeded_process_limit() else { return };
    REPORTED.call_once(|| {
        lock(output).write_error(&format!(
            "the task has reached its limit of {limit} processes and threads; \
             the limit grows with the task's CPUs and memory"
        ));
    });
}

/// Calls [`report`] at intervals.
pub fn watch(output: Arc<Mutex<Output>>) -> io::Result<()> {
    in_background(move || {
        while !REPORTED.is_completed() {
            thread::sleep(INTERVAL);
            report(&output);
        }
    })
}
