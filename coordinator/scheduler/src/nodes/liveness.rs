//! Heartbeats, and what their absence means.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{ids::NodeName, time::Timestamp},
    job::ending::Ending,
};

use crate::{
    policy::settings::Settings,
    state::{
        State,
        job::{Attempt, Stop},
        node::{Liveness, NodeRecord},
    },
    timers::earliest,
};

/// Fewer nodes than this may well fail together, and are never taken for a network failure.
const MIN_MASS_SILENCE: usize = 3;

/// When each node was last seen, and when its silence is next checked.
#[derive(Clone)]
pub(crate) struct HeartbeatTracker {
    settings: Settings,
    nodes: BTreeMap<NodeName, LastSeen>,
    deadlines: BTreeSet<(Timestamp, NodeName)>,
    /// The suspect nodes that are not drained. A node is drained before it is switched off.
    silent: BTreeSet<NodeName>,
    /// Nodes that are past their grace period, and are not lost only because so many are silent.
    spared: BTreeSet<NodeName>,
    /// Lost nodes with attempts that wait for the node to return.
    awaited: BTreeSet<NodeName>,
    /// The spared and awaited nodes whose attempts have changed.
    dirty: BTreeSet<NodeName>,
}

#[derive(Clone, Copy)]
struct LastSeen {
    at: Timestamp,
    next_check: Timestamp,
    answering: bool,
}

/// A node whose next heartbeat is overdue.
pub(crate) struct SilentNode {
    pub name: NodeName,
    /// Whether the node has been silent for long enough to be lost.
    pub is_past_grace: bool,
}

impl HeartbeatTracker {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            nodes: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            silent: BTreeSet::new(),
            spared: BTreeSet::new(),
            awaited: BTreeSet::new(),
            dirty: BTreeSet::new(),
        }
    }

    /// Whether this scheduler has itself received a heartbeat from the node lately.
    pub fn is_answering(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|seen| seen.answering)
    }

    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let next_check = self.deadlines.first().map(|(at, _)| *at);
        if self.dirty.is_empty() { next_check } else { earliest(next_check, Some(now)) }
    }

    /// The number of silent nodes and of all nodes, if so many are silent that the network is the
    /// likelier cause.
    pub fn mass_silence(&self) -> Option<(usize, usize)> {
        let silent = self.silent.len();
        let all = self.nodes.len() + self.spared.len();
        let is_mass =
            silent >= MIN_MASS_SILENCE && silent * 100 > all * self.settings.most_silent_percent;
        is_mass.then_some((silent, all))
    }

    /// Describes a node's silence to a job that has an attempt there.
    pub fn describe_silence(&self, node: &NodeName) -> String {
        if self.awaited.contains(node) {
            format!("{node} is lost, and the job waits for it; `remuda node lost {node}` ends that")
        } else if self.spared.contains(node) {
            format!("{node} is not answering, and requeueing is paused while so many nodes are not")
        } else {
            format!("{node} is not answering")
        }
    }

    /// Whether the node is silent without having been drained.
    pub fn is_unexpectedly_silent(&self, node: &NodeName) -> bool {
        self.silent.contains(node)
    }

    pub fn on_heartbeat(&mut self, now: Timestamp, node: &NodeName) {
        if !self.is_answering(node) {
            self.forget(node);
        }
        self.set(
            node,
            LastSeen { at: now, next_check: now + self.settings.suspect_after, answering: true },
        );
    }

    /// Counts every node's silence from now, after a time in which no heartbeat could arrive.
    pub fn restart_grace(&mut self, now: Timestamp, state: &State) {
        let next_check = now + self.settings.suspect_after;
        for (name, node) in &state.records().nodes {
            if node.liveness != Liveness::Lost {
                let answering = self.is_answering(name);
                self.forget(name);
                self.set(name, LastSeen { at: now, next_check, answering });
            } else if !state.ledger(name).attempts.is_empty() {
                self.await_return(name);
                self.mark_dirty(name);
            }
        }
    }

    /// Gives the spared nodes a new grace period once a mass silence is over. The other nodes have
    /// come back, so these are probably about to.
    pub fn renew_grace_of_spared(&mut self, now: Timestamp) {
        if self.mass_silence().is_some() {
            return;
        }
        let next_check = now + self.settings.lost_after;
        for node in std::mem::take(&mut self.spared) {
            self.set(&node, LastSeen { at: now, next_check, answering: false });
        }
    }

    /// Returns the next node whose check is due, and counts it as silent.
    pub fn take_silent(&mut self, now: Timestamp, state: &State) -> Option<SilentNode> {
        if self.deadlines.first()?.0 > now {
            return None;
        }
        let (_, name) = self.deadlines.pop_first()?;
        let seen = self.nodes.remove(&name)?;
        if !state.records().nodes.get(&name).is_some_and(NodeRecord::is_drained) {
            self.silent.insert(name.clone());
        }
        let lost_at = seen.at + self.settings.lost_after;
        let is_past_grace = now >= lost_at;
        if is_past_grace {
            self.spared.insert(name.clone());
        } else {
            self.set(&name, LastSeen { at: seen.at, next_check: lost_at, answering: false });
        }
        Some(SilentNode { name, is_past_grace })
    }

    /// Notes that attempts on a lost node wait for the node to return.
    pub fn await_return(&mut self, node: &NodeName) {
        self.awaited.insert(node.clone());
    }

    /// Notes that the node's attempts have changed, if the node is spared or awaited.
    pub fn mark_dirty(&mut self, node: &NodeName) {
        if self.spared.contains(node) || self.awaited.contains(node) {
            self.dirty.insert(node.clone());
        }
    }

    pub fn take_dirty(&mut self) -> Option<NodeName> {
        self.dirty.pop_first()
    }

    /// Stops checking for silence. A forecast assumes that nodes go on as they are.
    pub fn stop_checking(&mut self) {
        self.deadlines.clear();
        self.spared.clear();
    }

    pub fn forget(&mut self, node: &NodeName) {
        for set in [&mut self.silent, &mut self.spared, &mut self.awaited, &mut self.dirty] {
            set.remove(node);
        }
        if let Some(before) = self.nodes.remove(node) {
            self.deadlines.remove(&(before.next_check, node.clone()));
        }
    }

    fn set(&mut self, node: &NodeName, seen: LastSeen) {
        if let Some(before) = self.nodes.insert(node.clone(), seen) {
            self.deadlines.remove(&(before.next_check, node.clone()));
        }
        self.deadlines.insert((seen.next_check, node.clone()));
    }
}

/// Whether there is no point in waiting for an attempt on a silent node: nothing will run in its
/// place, and its result would not count. A result does count against a time limit.
pub(crate) fn is_abandoned(attempt: &Attempt) -> bool {
    match &attempt.stop {
        Some(Stop::End(ending)) => !matches!(ending, Ending::TimeLimit { .. }),
        stop => *stop == Some(Stop::Superseded),
    }
}
