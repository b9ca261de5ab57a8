//! What happens to nodes: heartbeats, silence, failed starts and GPU incidents.

use std::collections::BTreeSet;

use remuda_common::{
    base::{
        ids::{JobId, NodeName, UserName},
        time::Timestamp,
    },
    job::{
        ending::{Exit, StartFailureKind},
        retries::NodeLoss,
    },
    node::{gpu_fault::Incident, inventory::Inventory},
    protocol::agent::Ended,
};

use crate::{
    engine::Scheduler,
    lifecycle::attempt::withdraw,
    nodes::{
        gpu_health::{must_hold, plan_incident, quarantines_of_moved_cards, stop_for_gpu},
        liveness::{SilentNode, is_abandoned},
    },
    state::{
        event::Event,
        job::{Attempt, Job},
        node::Liveness,
    },
};

use crate::nodes::score;

impl Scheduler {
    pub(super) fn on_heartbeat(
        &mut self,
        now: Timestamp,
        name: NodeName,
        mut inventory: Inventory,
    ) {
        let was_answering = self.nodes.heartbeats().is_answering(&name);
        self.nodes.heartbeats_mut().on_heartbeat(now, &name);

        let mut seen = BTreeSet::new();
        inventory.gpus.retain(|gpu| seen.insert(gpu.uuid.clone()));
        let known = self.state.records().nodes.get(&name);
        if let Some(record) = known {
            record.remember_missing(self.state.ledger(&name), &mut inventory);
        }
        let has_returned = known.is_some_and(|record| record.liveness != Liveness::Alive);
        let is_repaired = known
            .is_some_and(|record| record.inventory.fault.is_some() && inventory.fault.is_none());
        let has_new_initial_score = known
            .is_none_or(|record| record.inventory.scoring.initial != inventory.scoring.initial);
        if known.is_none_or(|record| *record.described != inventory) {
            self.on_new_inventory(now, &name, inventory);
        }

        if has_new_initial_score {
            self.commit_all(now, score::reset(now, &self.state, &name));
        } else if is_repaired {
            self.commit_all(now, score::end_backoff(&self.state, &name));
        }
        if has_returned {
            self.commit(now, Event::NodeLiveness { node: name, liveness: Liveness::Alive });
        } else if !was_answering {
            self.on_node_changed(&name);
        }
    }

    fn on_new_inventory(&mut self, now: Timestamp, name: &NodeName, inventory: Inventory) {
        let known = self.state.records().nodes.get(name);
        let failed_before =
            known.map(|record| record.inventory.failed_homes.clone()).unwrap_or_default();
        let failed_now = inventory.failed_homes.clone();
        self.commit_all(now, quarantines_of_moved_cards(&self.state, name, &inventory));
        self.commit(now, Event::NodeDescribed { node: name.clone(), inventory: inventory.into() });
        if failed_before == failed_now {
            return;
        }
        // A job's shape names the nodes on which its user's home directory does not work.
        for user in failed_before.keys().chain(failed_now.keys()) {
            let jobs: Vec<JobId> =
                self.state.jobs_of(user, JobId::NONE).map(|job| job.id).collect();
            for job in jobs {
                self.on_job_changed(now, job);
            }
            self.request_pass();
        }
    }

    /// Marks silent nodes as suspect, and as lost once their grace period is over.
    pub(super) fn check_heartbeats(&mut self, now: Timestamp) {
        // After a restore, nodes may need an admin before they can reach the head at all.
        let awaits_review = self.state.records().awaits_review;
        if !awaits_review {
            self.nodes.heartbeats_mut().renew_grace_of_spared(now);
        }
        let mut past_grace = Vec::new();
        while let Some(SilentNode { name, is_past_grace }) =
            self.nodes.heartbeats_mut().take_silent(now, &self.state)
        {
            self.nodes.forget_sample(&name);
            if is_past_grace {
                past_grace.push(name.clone());
            }
            if self
                .state
                .records()
                .nodes
                .get(&name)
                .is_some_and(|record| record.liveness == Liveness::Alive)
            {
                self.commit(now, Event::NodeLiveness { node: name, liveness: Liveness::Suspect });
            }
        }
        let is_mass_silence = self.nodes.heartbeats().mass_silence().is_some();
        for node in past_grace {
            let is_cut_off =
                is_mass_silence && self.nodes.heartbeats().is_unexpectedly_silent(&node);
            if is_cut_off || awaits_review {
                self.nodes.heartbeats_mut().mark_dirty(&node);
            } else {
                self.lose_node(now, &node);
            }
        }
        while let Some(node) = self.nodes.heartbeats_mut().take_dirty() {
            self.give_up_attempts(now, &node, |_, attempt| is_abandoned(attempt));
        }
    }

    pub(super) fn lose_node(&mut self, now: Timestamp, node: &NodeName) {
        self.nodes.heartbeats_mut().forget(node);
        // The attempts go first. If a crash cuts these events short, the node is then lost again.
        self.give_up_attempts(now, node, |job, attempt| {
            job.accepted.spec.on_node_loss() != NodeLoss::Wait || is_abandoned(attempt)
        });
        self.penalize_node(now, node, StartFailureKind::TimedOut, None);
        if !self.state.ledger(node).attempts.is_empty() {
            self.nodes.heartbeats_mut().await_return(node);
        }
        self.commit(now, Event::NodeLiveness { node: node.clone(), liveness: Liveness::Lost });
    }

    /// Ends the chosen attempts on a node, as lost with the node.
    pub(super) fn give_up_attempts(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        is_chosen: fn(&Job, &Attempt) -> bool,
    ) {
        for id in self.state.ledger(node).attempts.clone() {
            if self.state.live_attempt(id).is_some_and(|(job, attempt)| is_chosen(job, attempt)) {
                self.end_attempt(now, id, Ended::without_running(Exit::NodeLost));
            }
        }
    }

    /// Lowers a node's score. If there is a `detail`, the node also backs off.
    pub(super) fn penalize_node(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        kind: StartFailureKind,
        detail: Option<&str>,
    ) {
        let Some(reputation) = score::after_failure(now, self.cluster(), node, kind, detail) else {
            return;
        };
        let backs_off = reputation.backoff.is_some();
        self.commit(now, Event::NodeScored { node: node.clone(), reputation });
        if backs_off {
            // These attempts would only sit out the backoff.
            for id in self.start_throttle.waiting_on(node) {
                self.commit_all(now, withdraw(&self.state, id));
            }
        }
    }

    /// The event that marks the incident as handled comes last. If a crash cuts the events short,
    /// the agent repeats the incident.
    pub(super) fn on_incident(&mut self, now: Timestamp, node: &NodeName, incident: Incident) {
        let Some(plan) = plan_incident(now, self.cluster(), node, &incident) else { return };
        self.commit_all(now, plan.quarantine);
        if let Some(ending) = &plan.ending {
            for &id in &plan.holders {
                let Some(stop) = stop_for_gpu(now, &self.state, id, ending.clone()) else {
                    continue;
                };
                self.commit(now, stop);
                // One fault can strike several of a job's GPUs. Only the one that stops the job
                // counts.
                if let Some(gpu) = &plan.implicates {
                    self.implicate(now, id.job, format!("{gpu} in attempt {}", id.number));
                }
            }
        }
        let noted = if plan.is_noted { plan.holders.into_iter().collect() } else { Vec::new() };
        self.commit(now, Event::IncidentHandled { node: node.clone(), incident, noted });
    }

    /// Notes that a GPU or a node has failed under a job. A job to which this keeps happening is
    /// held.
    pub(super) fn implicate(&mut self, now: Timestamp, job: JobId, hardware: String) {
        if self.rules.policy.health.hold_after == 0 {
            return;
        }
        self.commit(now, Event::JobImplicated { at: now, job, to: hardware });
        if self.state.job(job).is_some_and(|job| must_hold(job, &self.rules.policy)) {
            let by = UserName::scheduler();
            self.commit(now, Event::JobHeld { job, by, may_have_finished: false });
        }
    }
}
