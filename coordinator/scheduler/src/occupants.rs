//! Who holds what a waiting job needs, and until when.

use std::collections::BTreeSet;

use remuda_common::{
    api::explanation::Holder,
    base::{
        ids::{JobId, NodeName},
        time::Timestamp,
    },
};

use crate::{
    Scheduler,
    fleet::Machine,
    gang::{Gang, Shape},
};

/// A job that holds resources.
pub(crate) struct Occupant {
    pub job: JobId,
    /// Of its first task to end.
    end: Timestamp,
    pub has_time_limit: bool,
    pub nodes: Vec<NodeName>,
}

impl Scheduler {
    /// In the order in which they should end.
    pub(crate) fn occupants(&self, now: Timestamp) -> Vec<Occupant> {
        let jobs: BTreeSet<_> = self.ends.in_order().map(|(_, attempt)| attempt.job).collect();
        let mut all: Vec<_> = jobs
            .into_iter()
            .filter_map(|id| self.state.job(id))
            .map(|job| {
                let attempts = job.live_attempts();
                let booking = self.state.booking_of(job);
                let ends = attempts.clone().map(|attempt| job.likely_end(attempt, now));
                Occupant {
                    job: job.id,
                    end: ends.chain(booking.map(|it| it.end)).min().unwrap_or(now),
                    has_time_limit: job.accepted.spec.time_limit.is_some() || booking.is_some(),
                    nodes: attempts
                        .map(|it| it.grant.node.clone())
                        .collect::<BTreeSet<_>>()
                        .into_iter()
                        .collect(),
                }
            })
            .collect();
        all.sort_by_key(|it| it.end);
        all
    }

    pub(crate) fn nodes_that_do_not_suit(&self, shape: &Shape) -> BTreeSet<&NodeName> {
        let gang = Gang::new(shape, &self.fleet.kinds);
        let is_unsuitable =
            |machine: &&Machine| gang.wants.iter().all(|want| want.could_hold(machine).is_err());
        self.fleet.machines.iter().filter(is_unsuitable).map(|it| &it.name).collect()
    }

    /// None if it has left since the list was made.
    pub(crate) fn holder(&self, now: Timestamp, occupant: &Occupant) -> Option<Holder> {
        let job = self.state.job(occupant.job).filter(|job| job.live.tasks > 0)?;
        let grants = || job.live_attempts().map(|attempt| &attempt.grant);
        Some(Holder {
            job: job.id,
            user: job.accepted.user.name.clone(),
            nodes: occupant.nodes.clone(),
            gpus: grants().map(|grant| grant.gpu_amount()).sum(),
            cpus: grants().map(|grant| grant.cpus).sum(),
            memory_bytes: grants().map(|grant| grant.memory).sum(),
            expected_end: occupant.end.max(now),
            has_time_limit: occupant.has_time_limit,
        })
    }
}
