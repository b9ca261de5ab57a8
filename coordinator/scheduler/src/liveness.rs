//! Heartbeats, and what their absence means.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    control::Ended,
    ending::{Exit, Lapse},
    ids::NodeName,
    inventory::Inventory,
    time::Timestamp,
};

use crate::{Scheduler, event::Event, node::Liveness};

/// When each node was last heard, and when its silence is next judged.
#[derive(Default, Clone)]
pub(crate) struct Hearing {
    nodes: BTreeMap<NodeName, Silence>,
    deadlines: BTreeSet<(Timestamp, NodeName)>,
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
    }

    pub fn forget(&mut self, node: &NodeName) {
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
                self.hearing.set(name, Silence { since: now, deadline, answering });
            }
        }
    }

    pub(crate) fn heartbeat(&mut self, now: Timestamp, node: NodeName, mut inventory: Inventory) {
        let was_answering = self.hearing.is_answering(&node);
        let deadline = now + self.settings.suspect_after;
        self.hearing.set(&node, Silence { since: now, deadline, answering: true });

        let mut listed = BTreeSet::new();
        inventory.gpus.retain(|gpu| listed.insert(gpu.uuid.clone()));
        let host = self.host(&node);
        host.iter().for_each(|host| host.node.remember_missing(host.ledger, &mut inventory));
        let returned = host.is_some_and(|host| host.node.liveness != Liveness::Alive);
        let is_mended =
            host.is_some_and(|host| host.inventory().fault.is_some() && inventory.fault.is_none());
        let is_new =
            host.is_none_or(|host| host.inventory().scoring.initial != inventory.scoring.initial);
        if host.is_none_or(|host| *host.node.described != inventory) {
            self.follow_moved_cards(now, &node, &inventory);
            self.decide(
                now,
                Event::NodeDescribed { node: node.clone(), inventory: inventory.into() },
            );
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

    pub(crate) fn judge_silence(&mut self, now: Timestamp) {
        while let Some((node, Silence { since, .. })) = self.hearing.take_due(now) {
            self.samples.remove(&node);
            let deadline = since + self.settings.lost_after;
            let liveness = if now < deadline {
                self.hearing.set(&node, Silence { since, deadline, answering: false });
                Liveness::Suspect
            } else {
                // Attempts first: should a crash cut these events short, the node is judged again.
                for attempt in self.state.ledger(&node).attempts.clone() {
                    self.end_attempt(now, attempt, Ended::without_running(Exit::NodeLost));
                }
                self.blame(now, &node, Lapse::TimedOut, None);
                Liveness::Lost
            };
            if self.host(&node).is_some_and(|host| host.node.liveness != liveness) {
                self.decide(now, Event::NodeLiveness { node, liveness });
            }
        }
    }
}
