//! The figures of one replay.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    Accuracy, Replay, Skipped, Trace,
    replay::player::{Holding, Outcome},
    traces::model::TraceJob,
};

/// Without a floor on the run time, the shortest jobs would decide the mean slowdown.
const SHORTEST_RUN_S: f64 = 10.0;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Metrics {
    /// Those that ran.
    pub jobs: u64,
    pub mean_completion_s: f64,
    pub mean_wait_s: f64,
    pub max_wait_s: f64,
    /// A SYNTH job has started once its first task has. These count each task's own wait.
    pub mean_task_wait_s: f64,
    pub max_task_wait_s: f64,
    pub mean_bounded_slowdown: f64,
    /// From 0 to 1, between the first arrival and the last end. Of GPUs, or of CPUs if no job has one.
    pub utilization: f64,
    pub preemptions: u64,
    /// Work that preempted jobs had to do again.
    pub gpu_hours_lost: f64,
    pub deadlines: u64,
    pub deadlines_met: u64,
    /// Each job is predicted at its submission, from those that had finished by then.
    pub run_times: Option<Accuracy>,
    pub by_queue: BTreeMap<String, Waits>,
    pub by_user: BTreeMap<String, Waits>,
    pub too_large: u64,
    pub first_too_large: Option<String>,
    pub cut_at_time_limit: u64,
    pub skipped_rows: u64,
    pub skipped: Skipped,
}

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

pub(crate) fn seconds(ms: i64) -> f64 {
    ms as f64 / 1000.0
}

impl Replay {
    pub(crate) fn each_job<'a>(
        &'a self,
        trace: &'a Trace,
    ) -> impl Iterator<Item = (&'a TraceJob, &'a Outcome)> {
        self.outcomes.iter().map(|outcome| (&trace.jobs[outcome.job], outcome))
    }

    /// The first arrival and the last end.
    pub(crate) fn period(&self, trace: &Trace) -> (i64, i64) {
        let first = self.each_job(trace).map(|(job, _)| job.submit_ms).min().unwrap_or(0);
        (first, self.outcomes.iter().map(|outcome| outcome.end_ms).max().unwrap_or(first))
    }

    /// Each holding, with its part of the cluster.
    pub(crate) fn usage<'a>(
        &'a self,
        trace: &Trace,
    ) -> impl Iterator<Item = (&'a Holding, f64)> + use<'a> {
        let by_gpus = self.holdings.iter().any(|holding| holding.gpus > 0);
        let nodes = trace.pools.iter().flat_map(|pool| &pool.machines);
        let capacity: u64 = nodes
            .map(|(_, node)| if by_gpus { node.gpus.len() as u64 * 1000 } else { node.cpus.0 })
            .sum();
        self.holdings.iter().map(move |held| {
            (held, if by_gpus { held.gpus } else { held.cpus } as f64 / capacity as f64)
        })
    }

    pub fn metrics(&self, trace: &Trace) -> Metrics {
        let mut waits = Waits::default();
        let mut completion_s = 0.0;
        let mut slowdown = 0.0;
        let mut by_queue = BTreeMap::<String, Waits>::new();
        let mut by_user = BTreeMap::<String, Waits>::new();
        for (job, outcome) in self.each_job(trace) {
            let wait_s = seconds(outcome.start_ms - job.submit_ms + outcome.requeued_ms);
            let run_s = seconds(outcome.end_ms - outcome.start_ms - outcome.requeued_ms);
            waits.add(wait_s);
            by_queue.entry(job.queue.clone()).or_default().add(wait_s);
            by_user.entry(job.user.clone()).or_default().add(wait_s);
            completion_s += wait_s + run_s;
            slowdown += ((wait_s + run_s) / run_s.max(SHORTEST_RUN_S)).max(1.0);
        }
        let count = waits.jobs.max(1) as f64;
        let (first, last) = self.period(trace);
        let busy_ms: f64 = self
            .usage(trace)
            .map(|(held, part)| (held.until_ms - held.from_ms) as f64 * part)
            .sum();
        let mut of_tasks = Waits::default();
        for held in &self.holdings {
            of_tasks.add(seconds(held.waited_ms));
        }
        let in_time =
            self.each_job(trace).filter(|(job, outcome)| Some(outcome.end_ms) <= job.deadline_ms);
        Metrics {
            jobs: waits.jobs,
            mean_completion_s: completion_s / count,
            mean_wait_s: waits.mean_wait_s,
            max_wait_s: waits.max_wait_s,
            mean_task_wait_s: of_tasks.mean_wait_s,
            max_task_wait_s: of_tasks.max_wait_s,
            mean_bounded_slowdown: slowdown / count,
            utilization: busy_ms.abs() / (last - first).max(1) as f64,
            preemptions: self.preemptions,
            gpu_hours_lost: self.lost_gpu_hours,
            deadlines: trace.jobs.iter().filter(|job| job.deadline_ms.is_some()).count() as u64,
            deadlines_met: in_time.count() as u64,
            run_times: self.run_times.accuracy(),
            by_queue,
            by_user,
            too_large: self.too_large,
            first_too_large: self.first_too_large.clone(),
            cut_at_time_limit: self.cut_at_limit,
            skipped_rows: trace.skipped.count(),
            skipped: trace.skipped.clone(),
        }
    }
}
