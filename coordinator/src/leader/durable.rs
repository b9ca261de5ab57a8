//! The state as the journal has it. While a write is stuck, the leader's own state is ahead of the
//! journal, so nobody may see it. The journal cannot be read then either, as after a full disk.
//!
//! So the leader keeps its last snapshot and the changes that it has written since. They are folded
//! only when someone asks during an outage, and cost a round next to nothing.

use remuda_common::{
    base::{ids::ClusterId, time::Timestamp},
    protocol::agent::Generation,
};
use remuda_scheduler::State;

use super::state::Cluster;
use crate::{
    config::Config,
    journal::{record::Change, snapshots::Snapshot},
    util::{clock::Clock, unavailable::Unavailable},
};

/// Everything that is needed to build the state again, up to the last write that has succeeded.
pub(super) struct DurableState {
    config: Config,
    id: ClusterId,
    generation: Generation,
    clock: Clock,
    base: Snapshot,
    changes: Vec<Change>,
    /// The fold of `base` and `changes`, once it has been asked for.
    folded: Option<Cluster>,
}

impl DurableState {
    pub fn new(
        config: &Config,
        id: ClusterId,
        generation: Generation,
        clock: Clock,
        base: Snapshot,
    ) -> Self {
        let config = config.clone();
        Self { config, id, generation, clock, base, changes: Vec::new(), folded: None }
    }

    /// Adds the changes of a write that has succeeded. That wakes whoever watches a job of the old fold.
    pub fn add(&mut self, changes: Vec<Change>) {
        self.changes.extend(changes);
        self.folded = None;
    }

    /// Starts again from a snapshot that covers every change so far.
    pub fn rebase(&mut self, base: Snapshot) {
        self.base = base;
        self.changes = Vec::new();
    }

    /// The first call after a write takes as long as a leader's start.
    pub fn cluster(&mut self) -> Result<&mut Cluster, Unavailable> {
        let cluster = match self.folded.take() {
            Some(cluster) => cluster,
            None => self.fold(self.clock.now())?,
        };
        Ok(self.folded.insert(cluster))
    }

    fn fold(&self, now: Timestamp) -> Result<Cluster, Unavailable> {
        let mut registry = self.base.registry.clone();
        let mut state = State::from(self.base.records.clone());
        for change in &self.changes {
            if let Change::Decided { event, .. } = change {
                let cannot_fold =
                    |error| Unavailable(format!("the journal does not fold: {error}"));
                state.apply(event).map_err(cannot_fold)?;
            }
            registry.apply(change);
        }
        Ok(Cluster::new(now, &self.config, registry, state, self.id.clone(), self.generation))
    }
}
