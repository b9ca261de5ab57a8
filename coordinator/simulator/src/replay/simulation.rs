//! The real scheduler on simulated nodes, and the reports that agents would send it.

use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, JobId, NodeName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{
        ending::Exit,
        spec::{Accepted, Identity, JobSpec},
    },
    policy::{KeyLines, Policy},
    protocol::agent::{Ended, Observed},
};
use remuda_scheduler::{Decision, Input, Scheduler, Settings, State};

use crate::traces::model::Node;

/// The time at which every simulation begins.
pub(crate) const START: Timestamp = Timestamp::from_millis(0);

/// A scheduler whose nodes need no heartbeats, and are never suspect or lost.
pub(crate) struct Simulation {
    pub scheduler: Scheduler,
}

impl Simulation {
    pub fn new(nodes: &[Node], policy: &Policy) -> Result<Self, UserError> {
        if policy.paused {
            return Err(UserError::new("the policy has `paused = true`, so nothing would start"));
        }
        let never = Seconds(u64::MAX);
        let settings = Settings {
            suspect_after: never,
            lost_after: never,
            tasks_per_node: u32::MAX,
            ..Settings::default()
        };
        let mut scheduler = Scheduler::new(START, settings, State::default());
        for Node { name, inventory } in nodes.iter().cloned() {
            scheduler.handle(START, Input::Heartbeat { node: name, inventory });
        }
        scheduler
            .set_policy(START, policy.clone(), true)
            .map_err(|error| KeyLines::default().locate(error))?;
        Ok(Self { scheduler })
    }

    /// Lets the scheduler do all that is due, and returns what it has decided.
    pub fn decide(&mut self, now: Timestamp) -> Result<Vec<Decision>, UserError> {
        while self.scheduler.next_deadline(now).is_some_and(|deadline| deadline <= now) {
            self.scheduler.advance(now);
        }
        self.take_decisions()
    }

    /// Every simulation takes its decisions here, so that `tests/run --digests` sees them all.
    pub fn take_decisions(&mut self) -> Result<Vec<Decision>, UserError> {
        // A result that rests on a bug in the scheduler must not be reported.
        if let Some(error) = self.scheduler.take_invariant_errors().first() {
            return Err(UserError::new(format!("the scheduler has a bug: {error}")));
        }
        let decisions = self.scheduler.take_decisions();
        #[cfg(test)]
        super::digest::record(&decisions);
        Ok(decisions)
    }

    /// Frees the memory of finished jobs, as the coordinator does once history holds them.
    pub fn forget_finished(&mut self) {
        self.scheduler.forget_finished(u64::MAX);
    }

    /// Reports on one attempt, unless it has already ended.
    pub fn report(&mut self, now: Timestamp, id: AttemptId, observed: Observed) {
        if let Some((_, attempt)) = self.scheduler.state().live_attempt(id) {
            self.send_report(now, attempt.grant.node.clone(), id, observed);
        }
    }

    /// Reports the same on every attempt of a gang, or of one task of an array.
    pub fn report_all(&mut self, now: Timestamp, unit: Unit, observed: &Observed) {
        let attempts = self.scheduler.state().attempts_of(unit.job, unit.task);
        let attempts: Vec<_> =
            attempts.map(|attempt| (attempt.grant.node.clone(), attempt.id)).collect();
        for (node, id) in attempts {
            self.send_report(now, node, id, observed.clone());
        }
    }

    fn send_report(&mut self, now: Timestamp, node: NodeName, id: AttemptId, observed: Observed) {
        self.scheduler.handle(now, Input::Report { node, attempts: vec![(id, observed)] });
    }
}

/// What starts and ends as a whole: a gang, or one task of an array.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Unit {
    pub job: JobId,
    /// `None` for a gang.
    pub task: Option<u32>,
}

/// What an agent reports of an attempt that has ended.
pub(crate) fn ended(exit: Exit) -> Observed {
    Observed::Ended(Ended::without_running(exit))
}

/// A job as submitted by a user who needs no account.
pub(crate) fn submitted_by(user: UserName, spec: JobSpec) -> Accepted {
    Accepted::new(Identity { name: user, uid: 1, gid: 1, home: None }, spec)
}
