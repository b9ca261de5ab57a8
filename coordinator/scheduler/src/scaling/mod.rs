//! How many tasks an array or an elastic role runs: the brakes on its growth, and speculative
//! copies of its stragglers.

pub(crate) mod brakes;
mod early_stop;
pub(crate) mod speculation;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
    },
    protocol::telemetry::AttemptUsage,
};

use crate::state::{State, job::Job};

/// What an elastic role has reported about its remaining work.
#[derive(Clone, Copy)]
struct RemainingWork {
    /// The first report since the work last grew.
    first: WorkReport,
    latest: WorkReport,
    /// The attempt that made the latest report. A higher figure from another attempt is merely
    /// older.
    reporter: AttemptId,
}

#[derive(Clone, Copy)]
struct WorkReport {
    at: Timestamp,
    left: f64,
}

impl RemainingWork {
    /// How long the rest will take at the rate so far.
    fn time_left(self) -> Option<Duration> {
        let Self { first, latest, .. } = self;
        if latest.left == 0.0 {
            return Some(Duration::ZERO);
        }
        let seconds =
            latest.left * latest.at.since(first.at).as_secs_f64() / (first.left - latest.left);
        Duration::try_from_secs_f64(seconds).ok()
    }
}

/// The part that tracks growing and speculating jobs.
#[derive(Default, Clone)]
pub(crate) struct Scaler {
    remaining_work: BTreeMap<JobId, RemainingWork>,
    /// The unfinished arrays that speculate.
    speculators: BTreeSet<JobId>,
    is_speculation_off: bool,
}

impl Scaler {
    pub fn on_job_changed(&mut self, job: &Job) {
        if job.live.tasks == 0 {
            self.remaining_work.remove(&job.id);
        }
        if job.finish.is_some() {
            self.speculators.remove(&job.id);
        } else if job.accepted.spec.speculate && !self.is_speculation_off {
            self.speculators.insert(job.id);
        }
    }

    /// Takes in an attempt's figure for its job's remaining work. Returns whether the figure
    /// applies.
    pub fn on_work_reported(
        &mut self,
        now: Timestamp,
        state: &State,
        node: &NodeName,
        usage: &AttemptUsage,
    ) -> bool {
        let id = usage.id();
        let Some(left) = usage.remaining_work.filter(|left| left.is_finite() && *left >= 0.0)
        else {
            return false;
        };
        let Some((job, attempt)) = state.live_attempt(id) else { return false };
        if job.is_array() || job.growth.is_none() || attempt.grant.node != *node {
            return false;
        }
        let report = WorkReport { at: now, left };
        let fresh = RemainingWork { first: report, latest: report, reporter: id };
        let work = self.remaining_work.entry(id.job).or_insert(fresh);
        if left < work.latest.left {
            *work = RemainingWork { first: work.first, ..fresh };
        } else if left > work.latest.left && work.reporter == id {
            *work = fresh;
        }
        true
    }

    pub fn speculators(&self) -> &BTreeSet<JobId> {
        &self.speculators
    }

    pub fn turn_speculation_off(&mut self) {
        self.is_speculation_off = true;
        self.speculators.clear();
    }
}
