//! Inputs: messages to the scheduler that get no answer.

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName, UserName},
        time::Timestamp,
    },
    job::ending::Ending,
    node::{gpu_fault::Incident, inventory::Inventory},
    policy::Groups,
    protocol::agent::Observed,
};

use crate::{
    engine::Scheduler,
    lifecycle::{
        after_restore::{hold_vanished, plan_stray},
        job::{end_job, kill_job},
    },
    nodes::{ClusterView, snapshot::Load},
    scaling::brakes::{Proof, attempts_using_gpus, widen_on_proof},
};

/// Something that has happened outside the scheduler.
#[derive(Debug, Clone)]
pub enum Input {
    Cancel {
        job: JobId,
        by: UserName,
    },
    /// Ends the grace period of a job that is stopping for good.
    Kill {
        job: JobId,
    },
    Heartbeat {
        node: NodeName,
        inventory: Inventory,
    },
    /// The node is there, but its heartbeat cannot be understood. Its jobs are taken to run on.
    Unintelligible {
        node: NodeName,
        fault: String,
    },
    /// A sample of what a node and its tasks use.
    Load {
        node: NodeName,
        load: Load,
    },
    /// What an agent sees of its attempts.
    Report {
        node: NodeName,
        attempts: Vec<(AttemptId, Observed)>,
    },
    Incident {
        node: NodeName,
        incident: Incident,
    },
    /// The groups that a user is in now. Send this before any request that a class may refuse the
    /// user.
    Groups {
        user: UserName,
        groups: Groups,
    },
    /// The caller could not receive heartbeats until now, so the nodes' silence so far means
    /// nothing.
    Listening,
}

impl Scheduler {
    /// Takes one input. An input that is late, repeated or about nothing known changes nothing.
    pub fn handle(&mut self, now: Timestamp, input: Input) {
        self.clock = now;
        match input {
            Input::Cancel { job, by } => {
                let event =
                    self.state.job(job).and_then(|job| end_job(now, job, Ending::Cancelled { by }));
                self.commit_all(now, event);
            }
            Input::Kill { job } => self.commit_all(now, self.state.job(job).and_then(kill_job)),
            Input::Heartbeat { node, inventory } => self.on_heartbeat(now, node, inventory),
            Input::Unintelligible { node, fault } => {
                let known =
                    self.cluster().node(&node).map(|node| Inventory::clone(&node.record.described));
                let inventory = Inventory { fault: Some(fault), ..known.unwrap_or_default() };
                self.on_heartbeat(now, node, inventory);
            }
            Input::Load { node, load } => self.on_load(now, &node, load),
            Input::Report { node, attempts } => {
                for (attempt, observed) in attempts {
                    self.on_report(now, &node, attempt, observed);
                }
            }
            Input::Incident { node, incident } => self.on_incident(now, &node, incident),
            Input::Groups { user, groups } => self.user_groups.set(user, groups),
            Input::Listening => self.nodes.heartbeats_mut().restart_grace(now, &self.state),
        }
    }

    fn on_load(&mut self, now: Timestamp, node: &NodeName, load: Load) {
        for id in attempts_using_gpus(&self.state, node, &load) {
            self.commit_all(now, widen_on_proof(self.cluster(), id, Proof::UsedGpu));
        }
        for usage in &load.attempts {
            if self.scaler.on_work_reported(now, &self.state, node, usage) {
                self.on_job_changed(now, usage.job);
                self.request_pass();
            }
        }
        self.reclaim_idle_gpus(now, node, &load);
        if self.nodes.set_sample(&self.state, node, load) {
            self.on_node_changed(node);
        }
    }

    fn reclaim_idle_gpus(&mut self, now: Timestamp, node: &NodeName, load: &Load) {
        for (id, is_idle) in self.idle_reclaimer.read_sample(self.cluster(), node, load) {
            let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
            let lifted_warning = self.idle_reclaimer.on_reading(now, cluster, id, is_idle);
            self.commit_all(now, lifted_warning);
        }
        if self.idle_reclaimer.take_due_review(now)
            && let Some(events) = self.or_report(self.idle_reclaimer.review(&self.pass_view(now)))
        {
            self.commit_all(now, events);
        }
    }

    /// Takes the report that a node no longer has an attempt that it had before the state went
    /// back.
    pub fn on_vanished_attempt(
        &mut self,
        now: Timestamp,
        attempt: AttemptId,
        went_back_at: Timestamp,
    ) {
        self.commit_all(now, hold_vanished(&self.state, attempt, went_back_at));
    }

    /// Takes the report of an attempt from before a restore that the state does not have on its
    /// node. Returns whether the attempt is to run on.
    pub fn on_stray_attempt(&mut self, now: Timestamp, stray: AttemptId) -> bool {
        let plan = plan_stray(&self.state, stray);
        self.commit_all(now, plan.hold);
        plan.runs_on
    }
}
