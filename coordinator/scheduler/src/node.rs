//! The record of one node, and the ledger of what it has granted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    health::Quarantine,
    ids::{AttemptId, GpuUuid},
    inventory::{Gpu, Inventory},
    units::{Bytes, Cpus, Gpus},
};
use serde::{Deserialize, Serialize};

use crate::{job::Attempt, reputation::Reputation};

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    /// As its agent has it, and with the GPUs that have gone missing.
    pub described: Arc<Inventory>,
    /// The same, with each quarantine as a fault. Everything is decided by this one.
    pub inventory: Arc<Inventory>,
    /// By card. That of one that has been taken out stays, in case it is put back.
    pub quarantines: BTreeMap<GpuUuid, Quarantine>,
    pub incidents_heard: u64,
    pub liveness: Liveness,
    pub reputation: Reputation,
}

const MISSING: &str = "NVML no longer lists it";

impl Node {
    /// Adds the GPUs that it should have, and that its agent no longer lists.
    pub fn remember_missing(&self, ledger: &Ledger, new: &mut Inventory) {
        let listed = new.cards();
        let are_replaced =
            new.fake || self.described.fake || listed.len() >= self.described.cards().len();
        let missing = self.described.gpus.iter().filter(|gpu| {
            // A card that is there in another form has had its MIG slices changed.
            let is_missing = !are_replaced && !listed.contains(gpu.card());
            (is_missing || ledger.gpus.contains_key(&gpu.uuid))
                && new.gpus.iter().all(|own| own.uuid != gpu.uuid)
        });
        for gpu in Vec::from_iter(missing) {
            let fault = new
                .gpu_fault
                .as_ref()
                .map_or(MISSING.to_owned(), |cause| format!("{MISSING}: {cause}"));
            new.gpus.push(Gpu { fault: Some(fault), withheld: None, ..gpu.clone() });
        }
    }

    pub fn is_out_of_service(&self, card: &GpuUuid) -> bool {
        self.quarantines.contains_key(card)
            || self.described.gpus.iter().any(|gpu| gpu.card() == card && is_missing(gpu))
    }

    pub fn resume(&mut self, card: &GpuUuid, ledger: &Ledger) {
        self.quarantines.remove(card);
        let stays = |gpu: &Gpu| {
            gpu.card() != card || !is_missing(gpu) || ledger.gpus.contains_key(&gpu.uuid)
        };
        Arc::make_mut(&mut self.described).gpus.retain(stays);
        self.apply_quarantines();
    }

    pub fn apply_quarantines(&mut self) {
        self.inventory = self.described.clone();
        for (card, quarantine) in self.quarantines.iter().filter(|(_, it)| it.is_enforced) {
            for gpu in
                Arc::make_mut(&mut self.inventory).gpus.iter_mut().filter(|gpu| gpu.card() == card)
            {
                gpu.fault = Some(quarantine.to_string());
            }
        }
    }
}

fn is_missing(gpu: &Gpu) -> bool {
    gpu.fault.as_ref().is_some_and(|fault| fault.starts_with(MISSING))
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Liveness {
    #[default]
    Alive,
    Suspect,
    Lost,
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
