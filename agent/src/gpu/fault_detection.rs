//! Finds new faults by comparing each probe with the earlier ones. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{base::ids::GpuUuid, node::gpu_fault::GpuFault};

use super::Probe;

/// What earlier probes have shown.
#[derive(Clone)]
pub struct FaultDetector {
    /// The cards that have been seen, and have not vanished since.
    cards: BTreeSet<GpuUuid>,
    /// Each card's latest count of uncorrectable ECC errors.
    uncorrectable_errors: BTreeMap<GpuUuid, u64>,
    /// The faults that have been reported and still show, so that each is reported only once.
    reported: Vec<(GpuUuid, GpuFault)>,
}

impl FaultDetector {
    pub fn new(uncorrectable_errors: BTreeMap<GpuUuid, u64>) -> Self {
        Self { cards: BTreeSet::new(), uncorrectable_errors, reported: Vec::new() }
    }

    pub fn uncorrectable_errors(&self) -> &BTreeMap<GpuUuid, u64> {
        &self.uncorrectable_errors
    }

    /// Takes in a probe, and returns the faults that are new, each with its card.
    pub fn update(&mut self, probe: &Probe) -> Vec<(GpuUuid, GpuFault)> {
        let mut faults = probe.card_faults.clone();
        faults.retain(|fault| !self.reported.contains(fault));
        let listed: BTreeSet<_> = probe.gpus.iter().map(|reading| reading.gpu.card()).collect();
        self.reported.retain(|(card, _)| !listed.contains(card));
        self.reported.extend(probe.card_faults.clone());

        // A probe that has failed does not show that any card is gone.
        if probe.is_complete {
            let vanished = self.cards.extract_if(.., |card| !listed.contains(card));
            faults.extend(vanished.map(|card| (card, GpuFault::Vanished)));
        }
        for reading in &probe.gpus {
            let card = reading.gpu.card();
            self.cards.insert(card.clone());
            let Some(errors) = reading.extended.uncorrected_ecc_errors else { continue };
            let earlier = self.uncorrectable_errors.insert(card.clone(), errors);
            if earlier.is_some_and(|earlier| errors > earlier) {
                faults.push((card.clone(), GpuFault::UncorrectableEcc));
            }
        }
        faults
    }
}
