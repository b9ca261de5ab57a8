//! What the scheduler knows about nodes: whether they answer, what is free on them, how well they
//! start tasks, and the health of their GPUs.
//!
//! A node has three forms. `NodeRecord` is what the state stores. [`NodeSnapshot`] adds what the
//! agent last reported. `IndexedNode` is the form that placement searches.

pub(crate) mod capacity;
pub(crate) mod drain;
pub(crate) mod free_resources;
pub(crate) mod gpu_health;
pub(crate) mod index;
pub(crate) mod liveness;
pub(crate) mod score;
pub(crate) mod snapshot;
pub(crate) mod topology;

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::NodeName,
        time::Timestamp,
        units::Seconds,
    },
    policy::Scores,
};

use crate::{
    nodes::{
        capacity::Capacity,
        free_resources::NodePosition,
        index::NodeIndex,
        liveness::HeartbeatTracker,
        score::{InFlight, score_parts},
        snapshot::{Load, LoadSample, NodeSnapshot},
    },
    policy::{compiled::CompiledPolicy, settings::Settings},
    state::State,
};

/// How often the decay of learnt scores is brought into the index.
const SCORE_DECAY_INTERVAL: Seconds = Seconds(10);

/// The part that tracks nodes. None of it is stored: agents repeat their reports, and the rest is
/// derived from the state.
#[derive(Clone)]
pub(crate) struct Nodes {
    index: NodeIndex,
    capacity: Capacity,
    heartbeats: HeartbeatTracker,
    samples: BTreeMap<NodeName, Arc<LoadSample>>,
    tasks_per_node: u32,
    scores_decayed_at: Timestamp,
}

impl Nodes {
    pub fn new(now: Timestamp, settings: Settings) -> Self {
        Self {
            index: NodeIndex::default(),
            capacity: Capacity::default(),
            heartbeats: HeartbeatTracker::new(settings),
            samples: BTreeMap::new(),
            tasks_per_node: settings.tasks_per_node,
            scores_decayed_at: now,
        }
    }

    pub fn index(&self) -> &NodeIndex {
        &self.index
    }

    pub fn heartbeats(&self) -> &HeartbeatTracker {
        &self.heartbeats
    }

    pub fn heartbeats_mut(&mut self) -> &mut HeartbeatTracker {
        &mut self.heartbeats
    }

    /// The cluster's capacity when it was last counted.
    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub fn is_capacity_stale(&self) -> bool {
        self.capacity.layout != Some(self.index.layout)
    }

    /// The cluster's capacity now, for a reader that cannot call [`Self::count_capacity`].
    pub fn current_capacity(&self, rules: &CompiledPolicy) -> Cow<'_, Capacity> {
        if self.is_capacity_stale() {
            Cow::Owned(Capacity::count(&self.index, rules.pools.len()))
        } else {
            Cow::Borrowed(&self.capacity)
        }
    }

    pub fn count_capacity(&mut self, rules: &CompiledPolicy) {
        self.capacity = Capacity::count(&self.index, rules.pools.len());
    }

    /// Keeps a node's latest usage sample. Returns false if the node is unknown.
    pub fn set_sample(&mut self, state: &State, name: &NodeName, load: Load) -> bool {
        let Some(node) = NodeSnapshot::find(name, state, &self.heartbeats, &self.samples) else {
            return false;
        };
        let sample = LoadSample::new(load, node);
        self.samples.insert(name.clone(), sample.into());
        true
    }

    pub fn forget_sample(&mut self, name: &NodeName) {
        self.samples.remove(name);
    }

    /// Forgets a removed node. The other nodes' positions change, so every node must be reindexed.
    pub fn remove(&mut self, name: &NodeName) {
        self.heartbeats.forget(name);
        self.samples.remove(name);
        self.index = NodeIndex::default();
    }

    /// Brings one node's entry in the index up to date. Returns the node's position if the
    /// cluster's layout has changed.
    pub fn reindex(
        &mut self,
        state: &State,
        rules: &CompiledPolicy,
        name: &NodeName,
    ) -> Option<NodePosition> {
        let node = NodeSnapshot::find(name, state, &self.heartbeats, &self.samples)?;
        self.index.update(node, state, rules, self.tasks_per_node)
    }

    /// Updates a node's score. A score changes which node is best, and never whether a job fits.
    pub fn rescore(&mut self, now: Timestamp, state: &State, name: &NodeName, in_flight: InFlight) {
        if let Some(node) = NodeSnapshot::find(name, state, &self.heartbeats, &self.samples)
            && let Some(position) = self.index.position(name)
        {
            let indexed = &mut self.index.nodes[position];
            indexed.learnt = node.record.reputation.score;
            indexed.score = score_parts(now, &state.policy().scores, node, in_flight);
        }
    }

    pub fn decay_scores(&mut self, now: Timestamp, policy: &Scores) {
        if now < self.scores_decayed_at + SCORE_DECAY_INTERVAL {
            return;
        }
        self.scores_decayed_at = now;
        for node in self.index.nodes.iter_mut().filter(|node| node.score.learnt.0 != 0) {
            node.score.learnt = node.learnt.at(now, policy);
        }
    }
}

/// A read-only view of the state, the policy and the nodes, which nearly every decision needs.
#[derive(Clone, Copy)]
pub(crate) struct ClusterView<'a> {
    pub state: &'a State,
    pub rules: &'a CompiledPolicy,
    pub nodes: &'a Nodes,
    pub index: &'a NodeIndex,
}

impl<'a> ClusterView<'a> {
    pub fn new(state: &'a State, rules: &'a CompiledPolicy, nodes: &'a Nodes) -> Self {
        Self { state, rules, nodes, index: &nodes.index }
    }

    pub fn node(self, name: &NodeName) -> Option<NodeSnapshot<'a>> {
        NodeSnapshot::find(name, self.state, &self.nodes.heartbeats, &self.nodes.samples)
    }

    /// Every node, in the order of their names.
    pub fn all_nodes(self) -> impl Iterator<Item = NodeSnapshot<'a>> {
        self.state.records().nodes.keys().filter_map(move |name| self.node(name))
    }

    /// The node that a person has named.
    pub fn find_node(self, name: &NodeName) -> Result<NodeSnapshot<'a>, UserError> {
        self.node(name).ok_or_else(|| {
            UserError::new(format!("there is no node {name}"))
                .code(ErrorCode::NotFound)
                .hint("`remuda nodes` lists them")
        })
    }
}
