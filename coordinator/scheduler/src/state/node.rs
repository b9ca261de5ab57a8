//! The record of one node, and the ledger of what its attempts hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    base::{
        ids::{AttemptId, GpuUuid},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    node::{
        gpu_fault::Quarantine,
        inventory::{Gpu, Inventory},
        maintenance::{Drain, LabelChanges},
    },
};
use serde::{Deserialize, Serialize};

use crate::state::{
    gpu_share::{GpuShare, GrantedShare},
    job::Attempt,
    reputation::Reputation,
};

/// What is stored about a node.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    /// The inventory that the agent reported, plus the GPUs that have gone missing.
    pub described: Arc<Inventory>,
    /// `described`, with quarantines, drains and changed labels applied. All decisions use this
    /// inventory.
    #[serde(skip)]
    pub inventory: Arc<Inventory>,
    /// By card. The quarantine of a card that has been taken out stays, in case the card is put
    /// back.
    pub quarantines: BTreeMap<GpuUuid, Quarantine>,
    pub drain: Option<Drain>,
    pub drained_cards: BTreeMap<GpuUuid, Drain>,
    pub labels: LabelChanges,
    pub incidents_heard: u64,
    pub liveness: Liveness,
    pub reputation: Reputation,
}

/// The fault of a missing GPU. This text is stored, and such a GPU is recognised by it.
const MISSING: &str = "NVML no longer lists it";

impl NodeRecord {
    /// Adds to `new` the GPUs that the node should have, and that its agent no longer lists.
    pub fn remember_missing(&self, ledger: &Ledger, new: &mut Inventory) {
        let listed = new.cards();
        let are_replaced =
            new.fake || self.described.fake || listed.len() >= self.described.cards().len();
        let missing = self.described.gpus.iter().filter(|gpu| {
            // A card that is there in another form has had its MIG slices changed.
            let is_missing = !are_replaced && !listed.contains(gpu.card());
            (is_missing || ledger.gpus.contains_key(&gpu.uuid))
                && new.gpus.iter().all(|listed| listed.uuid != gpu.uuid)
        });
        let missing: Vec<&Gpu> = missing.collect();
        for gpu in missing {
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
        self.rebuild_inventory();
    }

    pub fn set_drain(&mut self, card: Option<&GpuUuid>, drain: Option<Drain>) {
        match (card, drain) {
            (None, drain) => self.drain = drain,
            (Some(card), Some(drain)) => {
                self.drained_cards.insert(card.clone(), drain);
            }
            (Some(card), None) => {
                self.drained_cards.remove(card);
            }
        }
        self.rebuild_inventory();
    }

    /// The node's drains, each with its card, or with `None` for the whole node.
    pub fn drains(&self) -> impl Iterator<Item = (Option<&GpuUuid>, &Drain)> {
        let of_cards = self.drained_cards.iter().map(|(card, drain)| (Some(card), drain));
        self.drain.iter().map(|drain| (None, drain)).chain(of_cards)
    }

    /// When the next planned drain begins.
    pub fn next_drain(&self) -> Option<Timestamp> {
        self.drains().filter(|(_, drain)| !drain.has_begun).map(|(_, drain)| drain.at).min()
    }

    pub fn is_drained(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| drain.has_begun)
    }

    pub fn rebuild_inventory(&mut self) {
        self.inventory = self.described.clone();
        for (card, quarantine) in self.quarantines.iter().filter(|(_, entry)| entry.is_enforced) {
            for gpu in slices_of(&mut self.inventory, card) {
                gpu.fault = Some(quarantine.to_string());
            }
        }
        for (card, drain) in self.drained_cards.iter().filter(|(_, entry)| entry.has_begun) {
            for gpu in slices_of(&mut self.inventory, card) {
                gpu.withheld = Some(drain.to_string());
            }
        }
        for (key, value) in &self.labels {
            let labels = &mut Arc::make_mut(&mut self.inventory).labels;
            labels.remove(key);
            labels.extend(value.clone().map(|value| (key.clone(), value)));
        }
    }
}

fn slices_of<'a>(
    inventory: &'a mut Arc<Inventory>,
    card: &'a GpuUuid,
) -> impl Iterator<Item = &'a mut Gpu> {
    Arc::make_mut(inventory).gpus.iter_mut().filter(move |gpu| gpu.card() == card)
}

fn is_missing(gpu: &Gpu) -> bool {
    gpu.fault.as_ref().is_some_and(|fault| fault.starts_with(MISSING))
}

/// Whether a node's heartbeats arrive. A suspect node gets no new work, and a lost one loses its
/// attempts.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Liveness {
    #[default]
    Alive,
    Suspect,
    Lost,
}

/// What a node's live attempts hold, in total.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ledger {
    pub attempts: BTreeSet<AttemptId>,
    pub gpus: BTreeMap<GpuUuid, BTreeMap<AttemptId, GrantedShare>>,
    pub cpus: Cpus,
    pub memory: Bytes,
    pub scratch: Bytes,
}

impl Ledger {
    pub const fn new() -> Self {
        Self {
            attempts: BTreeSet::new(),
            gpus: BTreeMap::new(),
            cpus: Cpus(0),
            memory: Bytes(0),
            scratch: Bytes(0),
        }
    }

    fn shares_of(&self, gpu: &GpuUuid) -> impl Iterator<Item = &GrantedShare> {
        self.gpus.get(gpu).into_iter().flat_map(BTreeMap::values)
    }

    /// The sum of the attempts' shares of a GPU, each rounded down.
    pub fn share_of(&self, gpu: &GpuUuid) -> Gpus {
        self.shares_of(gpu).map(|share| share.fraction).sum()
    }

    pub fn exact_share_of(&self, gpu: &Gpu) -> GpuShare {
        self.shares_of(&gpu.uuid).map(|share| share.exactly(gpu.memory)).sum()
    }

    pub fn add(&mut self, attempt: &Attempt) {
        self.attempts.insert(attempt.id);
        for gpu in &attempt.grant.gpus {
            self.gpus
                .entry(gpu.clone())
                .or_default()
                .insert(attempt.id, attempt.grant.granted_share());
        }
        self.cpus += attempt.grant.cpus;
        self.memory += attempt.grant.memory;
        self.scratch += attempt.grant.scratch;
    }

    pub fn remove(&mut self, attempt: &Attempt) {
        self.attempts.remove(&attempt.id);
        self.gpus.retain(|_, holders| {
            holders.remove(&attempt.id);
            !holders.is_empty()
        });
        self.cpus -= attempt.grant.cpus;
        self.memory -= attempt.grant.memory;
        self.scratch -= attempt.grant.scratch;
    }
}
