//! The placed jobs, in the order in which they will give their resources back.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{ids::JobId, time::Timestamp};

use crate::{State, job::Job};

/// A job with a time limit is filed under that, and any other under a guess.
#[derive(Default, Clone)]
pub(crate) struct Ends {
    order: BTreeSet<(Timestamp, JobId)>,
    filed: BTreeMap<JobId, Timestamp>,
}

impl Ends {
    /// Files the job afresh, or drops it if it holds nothing.
    pub fn update(&mut self, job: &Job, now: Timestamp) {
        if let Some(at) = self.filed.remove(&job.id) {
            self.order.remove(&(at, job.id));
        }
        if job.live_attempts().next().is_some() {
            let at = job.latest_end().unwrap_or_else(|| job.likely_end(now));
            self.filed.insert(job.id, at);
            self.order.insert((at, job.id));
        }
    }

    /// Guesses again for jobs that have outrun their guess.
    pub fn revise(&mut self, state: &State, now: Timestamp) {
        let overdue =
            self.order.iter().take_while(|(at, _)| *at < now).filter_map(|(_, id)| state.job(*id));
        overdue.collect::<Vec<_>>().into_iter().for_each(|job| self.update(job, now));
    }

    pub fn in_order(&self) -> impl Iterator<Item = (Timestamp, JobId)> {
        self.order.iter().copied()
    }
}
