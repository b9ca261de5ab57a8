//! Indexes over the records. They are not stored: a restart rebuilds them.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::booking::Booking,
    base::{
        ids::{AttemptId, BookingId, JobId, NodeName, UserName},
        time::Timestamp,
    },
};

use crate::state::{
    Records,
    job::{Attempt, Job},
    node::Ledger,
};

/// Lookups into [`Records`], which [`State::apply`] keeps up to date.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(crate) struct StateIndex {
    pub ledgers: BTreeMap<NodeName, Ledger>,
    /// The time limits of the attempts that have not been asked to stop.
    pub time_limits: BTreeSet<(Timestamp, AttemptId)>,
    /// The jobs that have claimed resources from preempted jobs.
    pub claimants: BTreeSet<JobId>,
    pub claimants_on: BTreeMap<NodeName, BTreeSet<JobId>>,
    pub(super) booked: BTreeSet<(NodeName, BookingId)>,
    /// Pairs of an unfinished job and a job that waits for it.
    pub(super) dependents: BTreeSet<(JobId, JobId)>,
    /// When each node's backoff ends.
    pub backoffs: BTreeSet<(Timestamp, NodeName)>,
    /// The next drain to begin on each node.
    pub drains: BTreeSet<(Timestamp, NodeName)>,
    pub(super) jobs_of: BTreeMap<UserName, BTreeSet<JobId>>,
    /// The finished jobs that are not forgotten yet, by ordinal.
    pub(super) finished: BTreeMap<u64, JobId>,
}

pub(super) fn booked_nodes(booking: &Booking) -> impl Iterator<Item = (NodeName, BookingId)> {
    booking.nodes.iter().map(|node| (node.clone(), booking.id))
}

impl StateIndex {
    pub(super) fn of(records: &Records) -> Self {
        let mut index = Self::default();
        for job in records.jobs.values() {
            index.add_job(job);
        }
        for (name, node) in &records.nodes {
            if let Some(at) = node.next_drain() {
                index.drains.insert((at, name.clone()));
            }
            if let Some(backoff) = &node.reputation.backoff {
                index.backoffs.insert((backoff.until, name.clone()));
            }
        }
        for booking in records.bookings.values() {
            index.booked.extend(booked_nodes(booking));
        }
        index
    }

    pub(super) fn add_job(&mut self, job: &Job) {
        self.dependents.extend(job.unfinished_dependencies().map(|other| (other, job.id)));
        self.jobs_of.entry(job.accepted.user.name.clone()).or_default().insert(job.id);
        self.add_claims(job);
        for attempt in job.live_attempts() {
            self.add_attempt(attempt);
        }
        if let Some(finish) = &job.finish {
            self.finished.insert(finish.ordinal, job.id);
        }
    }

    pub(super) fn add_claims(&mut self, job: &Job) {
        for grant in job.claims.iter().flat_map(|claim| &claim.grants) {
            self.claimants.insert(job.id);
            self.claimants_on.entry(grant.node.clone()).or_default().insert(job.id);
        }
    }

    pub(super) fn remove_claims(&mut self, job: &Job) {
        for grant in job.claims.iter().flat_map(|claim| &claim.grants) {
            self.claimants.remove(&job.id);
            if self
                .claimants_on
                .get_mut(&grant.node)
                .is_some_and(|jobs| jobs.remove(&job.id) && jobs.is_empty())
            {
                self.claimants_on.remove(&grant.node);
            }
        }
    }

    pub(super) fn add_attempt(&mut self, attempt: &Attempt) {
        if let Some(at) = attempt.limit_at
            && attempt.is_staying()
        {
            self.time_limits.insert((at, attempt.id));
        }
        self.ledgers.entry(attempt.grant.node.clone()).or_insert_with(Ledger::new).add(attempt);
    }

    pub(super) fn remove_attempt(&mut self, attempt: &Attempt) {
        if let Some(at) = attempt.limit_at {
            self.time_limits.remove(&(at, attempt.id));
        }
        if let Some(ledger) = self.ledgers.get_mut(&attempt.grant.node) {
            ledger.remove(attempt);
            if ledger.attempts.is_empty() {
                self.ledgers.remove(&attempt.grant.node);
            }
        }
    }

    /// The earliest time limit, end of a node's backoff or start of a drain.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let time_limit = self.time_limits.first().map(|(at, _)| *at);
        let backoff = self.backoffs.first().map(|(at, _)| *at);
        let drain = self.drains.first().map(|(at, _)| *at);
        [time_limit, backoff, drain].into_iter().flatten().min()
    }
}
