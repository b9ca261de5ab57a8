//! Heartbeats, and what their absence means.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{error::UserError, ids::NodeName, time::Timestamp},
    job::{
        ending::{Ending, Exit, StartFailureKind},
        retries::NodeLoss,
    },
    node::inventory::Inventory,
    protocol::agent::Ended,
};

use crate::{Attempt, Scheduler, Stop, event::Event, node::Liveness};

/// Fewer than this may well fail together.
const MIN_MASS_SILENCE: usize = 3;

/// When each node was last heard, and when its silence is next judged.
#[derive(Default, Clone)]
pub(crate) struct Hearing {
    nodes: BTreeMap<NodeName, Silence>,
    deadlines: BTreeSet<(Timestamp, NodeName)>,
    /// Suspect, and not drained: a machine is drained before it is switched off.
    silent: BTreeSet<NodeName>,
    /// Past their grace period, and not lost only because so many are silent.
    spared: BTreeSet<NodeName>,
    /// Lost, with attempts that wait for them.
    awaited: BTreeSet<NodeName>,
    /// Of those last two, the ones whose attempts have changed.
    stirred: BTreeSet<NodeName>,
}

#[derive(Clone, Copy)]
struct Silence {
    since: Timestamp,
    deadline: Timestamp,
    answering: bool,
}

impl Hearing {
    /// Whether this scheduler has itself heard the node, and lately.
    pub fn is_answering(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|silence| silence.answering)
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    /// For a forecast, in which nodes go on as they are.
    pub fn stop_judging(&mut self) {
        self.deadlines.clear();
        self.spared.clear();
    }

    pub fn stir(&mut self, node: &NodeName) {
        if self.spared.contains(node) || self.awaited.contains(node) {
            self.stirred.insert(node.clone());
        }
    }

    pub fn is_stirred(&self) -> bool {
        !self.stirred.is_empty()
    }

    pub fn forget(&mut self, node: &NodeName) {
        for set in [&mut self.silent, &mut self.spared, &mut self.awaited, &mut self.stirred] {
            set.remove(node);
        }
        if let Some(before) = self.nodes.remove(node) {
            self.deadlines.remove(&(before.deadline, node.clone()));
        }
    }

    fn set(&mut self, node: &NodeName, silence: Silence) {
        if let Some(before) = self.nodes.insert(node.clone(), silence) {
            self.deadlines.remove(&(before.deadline, node.clone()));
        }
        self.deadlines.insert((silence.deadline, node.clone()));
    }

    fn take_due(&mut self, now: Timestamp) -> Option<(NodeName, Silence)> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        self.nodes.remove_entry(&self.deadlines.pop_first()?.1)
    }
}

impl Scheduler {
    pub(crate) fn restart_grace(&mut self, now: Timestamp) {
        let deadline = now + self.settings.suspect_after;
        for (name, node) in &self.state.records().nodes {
            if node.liveness != Liveness::Lost {
                let answering = self.hearing.is_answering(name);
                self.hearing.forget(name);
                self.hearing.set(name, Silence { since: now, deadline, answering });
            } else if !self.state.ledger(name).attempts.is_empty() {
                self.hearing.awaited.insert(name.clone());
                self.hearing.stir(name);
            }
        }
    }

    pub(crate) fn heartbeat(&mut self, now: Timestamp, node: NodeName, mut inventory: Inventory) {
        let was_answering = self.hearing.is_answering(&node);
        let deadline = now + self.settings.suspect_after;
        if !was_answering {
            self.hearing.forget(&node);
        }
        self.hearing.set(&node, Silence { since: now, deadline, answering: true });

        let mut listed = BTreeSet::new();
        inventory.gpus.retain(|gpu| listed.insert(gpu.uuid.clone()));
        let host = self.host(&node);
        for host in host.iter() {
            host.node.remember_missing(host.ledger, &mut inventory);
        }
        let returned = host.is_some_and(|host| host.node.liveness != Liveness::Alive);
        let is_mended =
            host.is_some_and(|host| host.inventory().fault.is_some() && inventory.fault.is_none());
        let is_new =
            host.is_none_or(|host| host.inventory().scoring.initial != inventory.scoring.initial);
        if host.is_none_or(|host| *host.node.described != inventory) {
            let failed_before = host.map(|host| host.inventory().failed_homes.clone());
            let failed_before = failed_before.unwrap_or_default();
            let failed_now = inventory.failed_homes.clone();
            self.follow_moved_cards(now, &node, &inventory);
            self.decide(
                now,
                Event::NodeDescribed { node: node.clone(), inventory: inventory.into() },
            );
            if failed_before != failed_now {
                self.refile_jobs_of(now, &failed_before);
                self.refile_jobs_of(now, &failed_now);
            }
        }
        if is_new {
            self.start_afresh(now, &node);
        } else if is_mended {
            self.end_rest(now, &node);
        }
        if returned {
            self.decide(now, Event::NodeLiveness { node, liveness: Liveness::Alive });
        } else if !was_answering {
            self.node_changed(&node);
        }
    }

    /// How many nodes are silent, and of how many, if that is so many that the network is the likelier cause.
    pub fn mass_silence(&self) -> Option<(usize, usize)> {
        let Hearing { nodes, silent, spared, .. } = &self.hearing;
        let silent = silent.len();
        let all = nodes.len() + spared.len();
        (silent >= MIN_MASS_SILENCE && silent * 100 > all * self.settings.most_silent_percent)
            .then_some((silent, all))
    }

    /// To a job that has an attempt there.
    pub(crate) fn describe_silence(&self, node: &NodeName) -> String {
        match () {
            () if self.hearing.awaited.contains(node) => format!(
                "{node} is lost, and the job waits for it; `remuda node lost {node}` ends that"
            ),
            () if self.hearing.spared.contains(node) => format!(
                "{node} is not answering, and requeueing is paused while so many nodes are not"
            ),
            () => format!("{node} is not answering"),
        }
    }

    pub(crate) fn judge_silence(&mut self, now: Timestamp) {
        if self.mass_silence().is_none() {
            // The others have come back, so these are probably about to.
            for node in std::mem::take(&mut self.hearing.spared) {
                let deadline = now + self.settings.lost_after;
                self.hearing.set(&node, Silence { since: now, deadline, answering: false });
            }
        }
        let mut overdue = Vec::new();
        while let Some((node, Silence { since, .. })) = self.hearing.take_due(now) {
            self.samples.remove(&node);
            let Some(host) = self.host(&node) else { continue };
            let was_alive = host.node.liveness == Liveness::Alive;
            let is_drained = host.node.drain.as_ref().is_some_and(|drain| drain.has_begun);
            self.hearing.silent.extend((!is_drained).then(|| node.clone()));
            let deadline = since + self.settings.lost_after;
            if now < deadline {
                self.hearing.set(&node, Silence { since, deadline, answering: false });
            } else {
                self.hearing.spared.insert(node.clone());
                overdue.push(node.clone());
            }
            if was_alive {
                self.decide(now, Event::NodeLiveness { node, liveness: Liveness::Suspect });
            }
        }
        let is_paused = self.mass_silence().is_some();
        for node in overdue {
            if is_paused && self.hearing.silent.contains(&node) {
                self.hearing.stir(&node)
            } else {
                self.lose(now, &node)
            }
        }
        while let Some(node) = self.hearing.stirred.pop_first() {
            self.give_up_attempts(now, &node, |_, attempt| is_done_for(attempt));
        }
    }

    fn give_up_attempts(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        is_meant: fn(NodeLoss, &Attempt) -> bool,
    ) {
        for id in self.state.ledger(node).attempts.clone() {
            if self
                .state
                .live_attempt(id)
                .is_some_and(|(job, attempt)| is_meant(job.accepted.spec.on_node_loss(), attempt))
            {
                self.end_attempt(now, id, Ended::without_running(Exit::NodeLost));
            }
        }
    }

    fn lose(&mut self, now: Timestamp, node: &NodeName) {
        self.hearing.forget(node);
        // Attempts first: should a crash cut these events short, the node is judged again.
        self.give_up_attempts(now, node, |choice, attempt| {
            choice != NodeLoss::Wait || is_done_for(attempt)
        });
        self.blame(now, node, StartFailureKind::TimedOut, None);
        self.hearing
            .awaited
            .extend((!self.state.ledger(node).attempts.is_empty()).then(|| node.clone()));
        self.decide(now, Event::NodeLiveness { node: node.clone(), liveness: Liveness::Lost });
    }

    /// An operator knows that a silent node is down. So even the jobs that wait for it run again.
    pub fn declare_lost(&mut self, now: Timestamp, node: &NodeName) -> Result<(), UserError> {
        let liveness = self.find_cards(node, None)?.0.node.liveness;
        if liveness == Liveness::Alive {
            return Err(UserError::new(format!("{node} is not silent"))
                .hint("`remuda drain` empties a node that answers"));
        }
        self.give_up_attempts(now, node, |_, _| true);
        if liveness == Liveness::Suspect {
            self.lose(now, node);
        }
        Ok(())
    }
}

/// Nothing will run in its place, and no result of its own would count. One would, against a time limit.
fn is_done_for(attempt: &Attempt) -> bool {
    match &attempt.stop {
        Some(Stop::End(ending)) => !matches!(ending, Ending::TimeLimit { .. }),
        stop => *stop == Some(Stop::Superseded),
    }
}
