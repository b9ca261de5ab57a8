//! The record of one node, and the ledger of what it has granted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    ids::{AttemptId, GpuUuid},
    inventory::Inventory,
    time::Timestamp,
    units::{Bytes, Cpus, Gpus},
};
use serde::{Deserialize, Serialize};

use crate::job::Attempt;

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub inventory: Arc<Inventory>,
    pub liveness: Liveness,
    pub strikes: Strikes,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Liveness {
    #[default]
    Alive,
    Suspect,
    Lost,
}

/// Starts that a node has failed in a row.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strikes {
    pub count: u32,
    pub rest: Option<Rest>,
}

/// A pause in new work, so that a node that fails every start cannot swallow the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rest {
    pub until: Timestamp,
    pub detail: String,
}

/// The sum of a node's live attempts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ledger {
    pub attempts: BTreeSet<AttemptId>,
    pub gpus: BTreeMap<GpuUuid, BTreeMap<AttemptId, Gpus>>,
    pub cpus: Cpus,
    pub memory: Bytes,
}

impl Ledger {
    pub const fn new() -> Self {
        Self { attempts: BTreeSet::new(), gpus: BTreeMap::new(), cpus: Cpus(0), memory: Bytes(0) }
    }

    pub fn share_of(&self, gpu: &GpuUuid) -> Gpus {
        self.gpus.get(gpu).into_iter().flat_map(BTreeMap::values).copied().sum()
    }

    pub fn add(&mut self, attempt: &Attempt) {
        self.attempts.insert(attempt.id);
        for gpu in &attempt.grant.gpus {
            self.gpus.entry(gpu.clone()).or_default().insert(attempt.id, attempt.grant.gpu_share);
        }
        self.cpus += attempt.grant.cpus;
        self.memory += attempt.grant.memory;
    }

    pub fn remove(&mut self, attempt: &Attempt) {
        self.attempts.remove(&attempt.id);
        self.gpus.retain(|_, holders| {
            holders.remove(&attempt.id);
            !holders.is_empty()
        });
        self.cpus -= attempt.grant.cpus;
        self.memory -= attempt.grant.memory;
    }
}
