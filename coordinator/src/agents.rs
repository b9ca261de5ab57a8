//! Which agent speaks for each node, and which of them are owed a desired set. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    control::{DesiredSet, Generation},
    ids::{ClusterId, NodeName},
    telemetry::AgentId,
    time::Timestamp,
    units::Span,
};
use remuda_scheduler::Scheduler;

struct Session {
    agent: AgentId,
    heard: Timestamp,
    /// Of the node's current set, once that has been sent.
    generation: Option<Generation>,
}

pub(crate) struct Agents {
    cluster: ClusterId,
    incarnation: u32,
    /// How long a machine must be silent before another may take its name.
    name_held_for: Span,
    sessions: BTreeMap<NodeName, Session>,
    owed: BTreeSet<NodeName>,
}

impl Agents {
    pub fn new(cluster: ClusterId, incarnation: u32, name_held_for: Span) -> Self {
        Self {
            cluster,
            incarnation,
            name_held_for,
            sessions: BTreeMap::new(),
            owed: BTreeSet::new(),
        }
    }

    /// Whether to believe this agent. Two machines under one name would each run every job.
    pub fn admit(&mut self, now: Timestamp, node: &NodeName, agent: &AgentId) -> bool {
        match self.sessions.get_mut(node) {
            Some(session) if session.agent == *agent => {
                session.heard = now;
                return true;
            }
            Some(held)
                if held.agent.install != agent.install && now < held.heard + self.name_held_for =>
            {
                tracing::warn!("a second machine claims to be {node}, and is ignored");
                // Hearing the first one's set is how the second learns of it.
                self.owed.insert(node.clone());
                return false;
            }
            _ => {}
        }
        self.sessions
            .insert(node.clone(), Session { agent: agent.clone(), heard: now, generation: None });
        self.owed.insert(node.clone());
        true
    }

    pub fn acknowledged(&mut self, node: &NodeName, generation: Option<Generation>) {
        if self.sessions.get(node).is_some_and(|session| session.generation != generation) {
            self.owed.insert(node.clone());
        }
    }

    pub fn changed(&mut self, node: &NodeName) {
        if let Some(session) = self.sessions.get_mut(node) {
            session.generation = None;
            self.owed.insert(node.clone());
        }
    }

    /// A set that is only sent again keeps its generation, or acknowledgements would never catch up.
    pub fn take_owed(
        &mut self,
        scheduler: &Scheduler,
        sequence: u64,
    ) -> Vec<(NodeName, DesiredSet)> {
        let newest = Generation { incarnation: self.incarnation, sequence };
        let sets = std::mem::take(&mut self.owed).into_iter().filter_map(|node| {
            let session = self.sessions.get_mut(&node)?;
            let set = DesiredSet {
                cluster: self.cluster.clone(),
                agent: session.agent.clone(),
                generation: *session.generation.get_or_insert(newest),
                attempts: scheduler.assignments(&node),
                incidents_heard: scheduler.state().incidents_heard(&node),
            };
            Some((node, set))
        });
        sets.collect()
    }
}
