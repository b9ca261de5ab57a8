//! The figures of one replay.

use std::{collections::BTreeMap, ops::Range};

use serde::Serialize;

use crate::{
    replay::{
        accuracy::Accuracy,
        record::{JobTimes, Replay, Run},
    },
    traces::model::{Skipped, Trace, TraceJob},
};

/// The bound in "bounded slowdown". Without it, the shortest jobs would dominate the mean.
const MIN_RUN_FOR_SLOWDOWN_S: f64 = 10.0;

/// The figures of one replay, as `simulate replay --json` prints them.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Metrics {
    /// The number of jobs that ran.
    pub jobs: u64,
    pub mean_completion_s: f64,
    pub mean_wait_s: f64,
    pub max_wait_s: f64,
    /// A SYNTH job's wait ends when its first task starts. This is the mean of the tasks' waits.
    pub mean_task_wait_s: f64,
    pub max_task_wait_s: f64,
    pub mean_bounded_slowdown: f64,
    /// GPU utilisation from 0 to 1, between the first arrival and the last end.
    /// It is CPU utilisation if no job has a GPU.
    pub utilization: f64,
    pub preemptions: u64,
    /// Work that preempted jobs had to do again.
    pub gpu_hours_lost: f64,
    pub deadlines: u64,
    pub deadlines_met: u64,
    /// How well run times were predicted at submission, from the jobs that had ended by then.
    pub run_times: Option<Accuracy>,
    pub by_queue: BTreeMap<String, Waits>,
    pub by_user: BTreeMap<String, Waits>,
    /// The number of jobs that the cluster could never hold, or that the policy refuses.
    pub too_large: u64,
    /// Why the first of those jobs could not run.
    pub first_too_large: Option<String>,
    pub cut_at_time_limit: u64,
    pub skipped_rows: u64,
    pub skipped: Skipped,
}

/// The waits of a group of jobs.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize)]
pub struct Waits {
    pub jobs: u64,
    pub mean_wait_s: f64,
    pub max_wait_s: f64,
}

impl Waits {
    fn add(&mut self, wait_s: f64) {
        self.jobs += 1;
        self.mean_wait_s += (wait_s - self.mean_wait_s) / self.jobs as f64;
        self.max_wait_s = self.max_wait_s.max(wait_s);
    }
}

pub(super) fn to_seconds(ms: i64) -> f64 {
    ms as f64 / 1000.0
}

impl Replay {
    pub(super) fn jobs_with_outcomes<'a>(
        &'a self,
        trace: &'a Trace,
    ) -> impl Iterator<Item = (&'a TraceJob, &'a JobTimes)> {
        self.outcomes.iter().map(|outcome| (&trace.jobs[outcome.job], outcome))
    }

    /// From the first arrival to the last end.
    pub(super) fn period_ms(&self, trace: &Trace) -> Range<i64> {
        let start = self.jobs_with_outcomes(trace).map(|(job, _)| job.submit_ms).min().unwrap_or(0);
        let end = self.outcomes.iter().map(|outcome| outcome.end_ms).max().unwrap_or(start);
        start..end
    }

    /// Each run, with its share of the cluster's GPUs, or of its CPUs if no job has a GPU.
    pub(super) fn shares_of_cluster<'a>(
        &'a self,
        trace: &Trace,
    ) -> impl Iterator<Item = (&'a Run, f64)> + use<'a> {
        let counts_gpus = self.runs.iter().any(|run| run.gpus > 0);
        let nodes = trace.clusters.iter().flat_map(|cluster| &cluster.nodes);
        let capacity: u64 = if counts_gpus {
            nodes.map(|node| node.inventory.gpus.len() as u64 * 1000).sum()
        } else {
            nodes.map(|node| node.inventory.cpus.0).sum()
        };
        self.runs.iter().map(move |run| {
            let amount = if counts_gpus { run.gpus } else { run.cpus };
            (run, amount as f64 / capacity as f64)
        })
    }

    fn utilization(&self, trace: &Trace) -> f64 {
        let mut busy_ms = 0.0;
        for (run, share) in self.shares_of_cluster(trace) {
            busy_ms += (run.until_ms - run.from_ms) as f64 * share;
        }
        let period_ms = self.period_ms(trace);
        busy_ms / (period_ms.end - period_ms.start).max(1) as f64
    }

    /// Computes the figures. `trace` must be the trace that was replayed.
    pub fn metrics(&self, trace: &Trace) -> Metrics {
        let mut waits = Waits::default();
        let mut by_queue = BTreeMap::<String, Waits>::new();
        let mut by_user = BTreeMap::<String, Waits>::new();
        let mut total_completion_s = 0.0;
        let mut total_slowdown = 0.0;
        let mut deadlines_met = 0;
        for (job, outcome) in self.jobs_with_outcomes(trace) {
            let wait_s = to_seconds(outcome.start_ms - job.submit_ms + outcome.requeued_ms);
            let run_s = to_seconds(outcome.end_ms - outcome.start_ms - outcome.requeued_ms);
            waits.add(wait_s);
            by_queue.entry(job.queue.clone()).or_default().add(wait_s);
            by_user.entry(job.user.clone()).or_default().add(wait_s);
            total_completion_s += wait_s + run_s;
            total_slowdown += ((wait_s + run_s) / run_s.max(MIN_RUN_FOR_SLOWDOWN_S)).max(1.0);
            if job.deadline_ms.is_some_and(|deadline_ms| outcome.end_ms <= deadline_ms) {
                deadlines_met += 1;
            }
        }
        let mut task_waits = Waits::default();
        for run in &self.runs {
            task_waits.add(to_seconds(run.waited_ms));
        }

        let job_count = waits.jobs.max(1) as f64;
        Metrics {
            jobs: waits.jobs,
            mean_completion_s: total_completion_s / job_count,
            mean_wait_s: waits.mean_wait_s,
            max_wait_s: waits.max_wait_s,
            mean_task_wait_s: task_waits.mean_wait_s,
            max_task_wait_s: task_waits.max_wait_s,
            mean_bounded_slowdown: total_slowdown / job_count,
            utilization: self.utilization(trace),
            preemptions: self.preemptions,
            gpu_hours_lost: self.lost_gpu_hours,
            deadlines: trace.jobs.iter().filter(|job| job.deadline_ms.is_some()).count() as u64,
            deadlines_met,
            run_times: self.predictions.accuracy(),
            by_queue,
            by_user,
            too_large: self.refused,
            first_too_large: self.first_refusal.clone(),
            cut_at_time_limit: self.cut_at_time_limit,
            skipped_rows: trace.skipped.count(),
            skipped: trace.skipped.clone(),
        }
    }
}
