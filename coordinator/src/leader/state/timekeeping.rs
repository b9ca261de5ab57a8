//! How the leader steps the cluster's time, and what waits for that. No I/O.

use std::collections::BTreeSet;

use remuda_common::{
    base::{ids::NodeName, time::Timestamp},
    protocol::agent::{Observed, Report},
};
use remuda_scheduler::{ClockStep, Settings};

use super::Cluster;
use crate::{
    leader::date_witnesses::{DateWitnesses, Review},
    util::clock::{MAX_DRIFT, distance},
};

/// The leader's own state of the clock.
pub(super) struct Timekeeping {
    settings: Settings,
    pub witnesses: DateWitnesses,
    /// The latest end of the wait for the nodes, at the start of a term or after a catch-up.
    waits_until: Timestamp,
    /// After a catch-up, the nodes that have yet to say what became of their attempts. An attempt
    /// that died in the outage has not run until its time limit.
    awaited: BTreeSet<NodeName>,
}

impl Timekeeping {
    pub fn new(now: Timestamp, settings: Settings) -> Self {
        Self {
            settings,
            witnesses: DateWitnesses::default(),
            waits_until: now + settings.suspect_after,
            awaited: BTreeSet::new(),
        }
    }
}

impl Cluster {
    /// Whether the clock is held back, and will probably catch up in a moment. An attempt's end that
    /// was recorded now would be recorded too early.
    pub(super) fn expects_catch_up(&self, now: Timestamp) -> bool {
        self.registry.clock.held_since.is_some() && now < self.timekeeping.waits_until
    }

    /// Whether the scheduler must not act on the time yet.
    pub(in crate::leader) fn waits_for_clock(&self, now: Timestamp) -> bool {
        let timekeeping = &self.timekeeping;
        self.expects_catch_up(now)
            || (!timekeeping.awaited.is_empty() && now < timekeeping.waits_until)
    }

    /// Ends the wait for a node once it has inspected the container of each attempt that has started.
    pub(super) fn note_inspected_attempts(&mut self, node: &NodeName, report: &Report) {
        if !self.timekeeping.awaited.contains(node) || report.strays.is_none() {
            return;
        }
        let state = self.scheduler.state();
        let is_uninspected = report.attempts.iter().any(|(id, observed)| {
            matches!(observed, Observed::Preparing(_))
                && state.live_attempt(*id).is_some_and(|(_, attempt)| attempt.started_at.is_some())
        });
        if !is_uninspected {
            self.timekeeping.awaited.remove(node);
        }
    }

    /// Steps the cluster's time if the evidence calls for that. The caller must then step the clock.
    pub(in crate::leader) fn review_time(
        &mut self,
        now: Timestamp,
        own_date: Timestamp,
    ) -> Option<ClockStep> {
        let history = self.registry.clock;
        if history.held_since.is_none() && distance(now, own_date) <= MAX_DRIFT {
            return None;
        }
        let state = self.scheduler.state();
        let step = self.timekeeping.witnesses.step(&Review {
            now,
            own_date,
            history,
            voters: state.alive_nodes().collect(),
            has_nodes: state.nodes_after(None).next().is_some(),
        })?;
        tracing::warn!("the cluster's time steps from {:#} to {:#}", step.from, step.to);

        let settings = self.timekeeping.settings;
        self.timekeeping = Timekeeping::new(step.to, settings);
        if history.held_since.is_some() {
            let busy = state.alive_nodes().filter(|node| state.attempts_on(node).next().is_some());
            self.timekeeping.awaited = busy.cloned().collect();
        }
        if let Some(settling) = &mut self.settling {
            settling.until = settling.until.min(step.to + settings.lost_after);
        }
        self.agents.on_clock_step(step);
        self.decide(step.to, |scheduler| scheduler.step_clock(settings, step));
        Some(step)
    }
}
