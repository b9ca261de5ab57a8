//! What the leader does with heartbeats, reports and usage samples. No I/O.

use remuda_common::{
    api::monitoring::TaskPoint,
    base::{
        error::UserError,
        ids::{AttemptId, NodeName},
        time::Timestamp,
    },
    job::ending::Exit,
    protocol::{
        agent::{Ended, Observed, Report},
        telemetry::{Heartbeat, NodeUsage},
    },
};
use remuda_scheduler::{Input, Load};

use super::Cluster;

const AGENT_IS_AHEAD: &str = "it has heard from a later journal than the head has, which must have been set back; its jobs run on, and `remuda repair` on a head takes them up";

impl Cluster {
    pub(in crate::leader) fn on_heartbeat(
        &mut self,
        now: Timestamp,
        node: NodeName,
        heartbeat: Heartbeat,
        skew: Option<String>,
    ) {
        if !self.has_joined(&node) || !self.agents.on_heartbeat(now, &node, &heartbeat, skew) {
            return;
        }
        self.timekeeping.witnesses.on_heartbeat(now, &node, &heartbeat);
        let input = if self.agents.is_ahead(&node) {
            Input::Unintelligible { node, fault: AGENT_IS_AHEAD.to_owned() }
        } else {
            Input::Heartbeat { node, inventory: heartbeat.inventory }
        };
        self.handle(now, input);
    }

    pub(in crate::leader) fn on_incompatible_agent(
        &mut self,
        now: Timestamp,
        node: NodeName,
        error: UserError,
    ) {
        if !self.has_joined(&node) {
            return;
        }
        let fault = match &error.hint {
            Some(hint) => format!("{}; {hint}", error.message),
            None => error.message.clone(),
        };
        self.agents.reject(&node, error);
        self.handle(now, Input::Unintelligible { node, fault });
    }

    pub(in crate::leader) fn on_report(&mut self, now: Timestamp, node: NodeName, report: Report) {
        let generation = self.agents.generation();
        let newest_set = self.agents.newest_set_in(&report);
        let is_ahead = newest_set.is_some_and(|set| !self.registry.has_led_to(set, generation));
        let new_strays = self.agents.on_report(&node, &report, is_ahead);
        if is_ahead && self.agents.is_ahead(&node) {
            self.handle(now, Input::Unintelligible { node, fault: AGENT_IS_AHEAD.to_owned() });
            return;
        }
        let Some(new_strays) = new_strays else { return };

        // An agent that has just started would accept a set even from a superseded leader.
        if report.generation.is_none() {
            self.force_write();
        }
        for stray in new_strays {
            if !self.decide(now, |scheduler| scheduler.on_stray_attempt(now, stray)) {
                self.agents.stop_stray(&node, stray);
            }
        }
        let is_current =
            report.generation.is_some_and(|set| set.incarnation == generation.incarnation);
        if is_current
            && report.strays.is_some()
            && let Some(settling) = &mut self.settling
        {
            settling.awaited.remove(&node);
        }
        self.hold_vanished(now, &node, &report);
        self.note_inspected_attempts(&node, &report);
        // Progress makes no event, but a job's watchers show it.
        for (attempt, observed) in &report.attempts {
            if matches!(observed, Observed::Preparing(_) | Observed::Saving { .. }) {
                self.changed_jobs.insert(attempt.job);
            }
        }
        // Incidents come first, so that a task that its GPU has killed is not blamed for its exit.
        for incident in report.incidents {
            self.handle(now, Input::Incident { node: node.clone(), incident });
        }
        if !self.expects_catch_up(now) {
            self.handle(now, Input::Report { node, attempts: report.attempts });
        }
    }

    /// Just after a restore or a repair, an attempt that its node no longer has may have finished
    /// in the lost time. Its job is held, so that it does not run twice.
    fn hold_vanished(&mut self, now: Timestamp, node: &NodeName, report: &Report) {
        if self.settling.as_ref().is_none_or(|settling| now >= settling.until) {
            return;
        }
        let Some(went_back_at) = self.registry.went_back_at else { return };
        for (id, observed) in &report.attempts {
            let has_vanished = matches!(
                observed,
                Observed::Ended(Ended { exit: Exit::Interrupted { code: None }, .. })
            );
            if has_vanished && self.is_live_on(*id, node) {
                self.decide(now, |scheduler| scheduler.on_vanished_attempt(now, *id, went_back_at));
            }
        }
    }

    pub(in crate::leader) fn on_usage(&mut self, now: Timestamp, node: NodeName, usage: NodeUsage) {
        let NodeUsage { host, gpus, mut attempts, cached, .. } = usage;
        attempts.retain(|attempt| self.is_live_on(attempt.id(), &node));
        for attempt in &attempts {
            let point = TaskPoint { time: now, figures: (&attempt.now).into() };
            self.usage_history.add_attempt_point(attempt.id(), point);
        }
        self.handle(now, Input::Load { node, load: Load { host, gpus, attempts, cached } });
    }

    /// Whether an attempt is live on this node. A node may speak only of its own attempts.
    fn is_live_on(&self, id: AttemptId, node: &NodeName) -> bool {
        let live = self.scheduler.state().live_attempt(id);
        live.is_some_and(|(_, attempt)| attempt.grant.node == *node)
    }
}
