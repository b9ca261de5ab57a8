//! What happened in a replay. The reports are computed from this record.

use crate::replay::accuracy::AccuracyTracker;

/// The record of one trace, replayed under one policy.
#[derive(Default)]
pub struct Replay {
    pub(crate) outcomes: Vec<JobTimes>,
    pub(crate) runs: Vec<Run>,
    /// The number of jobs that could never run, and the reason for the first of them.
    pub(crate) refused: u64,
    pub(crate) first_refusal: Option<String>,
    pub(crate) cut_at_time_limit: u64,
    pub(crate) preemptions: u64,
    /// Work that preempted jobs had to repeat.
    pub(crate) lost_gpu_hours: f64,
    pub(crate) predictions: AccuracyTracker,
}

impl Replay {
    pub(super) fn refuse(&mut self, reason: &str) {
        self.refused += 1;
        self.first_refusal.get_or_insert_with(|| reason.to_owned());
    }
}

/// When one job of the trace ran.
#[derive(Debug, Clone, Copy)]
pub(crate) struct JobTimes {
    /// The job's index in the trace.
    pub job: usize,
    pub start_ms: i64,
    pub end_ms: i64,
    /// The time that the job spent back in the queue, after preemptions.
    pub requeued_ms: i64,
}

/// An unbroken period in which a gang or a task held its resources.
pub(crate) struct Run {
    /// The time in the queue before this run.
    pub waited_ms: i64,
    pub from_ms: i64,
    pub until_ms: i64,
    /// Thousandths of a GPU.
    pub gpus: u64,
    /// Thousandths of a CPU.
    pub cpus: u64,
}
