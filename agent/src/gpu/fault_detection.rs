//! What has gone wrong from one probe to the next. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{base::ids::GpuUuid, node::gpu_fault::GpuFault};

use super::Probe;

#[derive(Default, Clone)]
pub(crate) struct Baseline {
    /// Those that have been seen and have not vanished.
    cards: BTreeSet<GpuUuid>,
    pub uncorrectable_errors: BTreeMap<GpuUuid, u64>,
    standing: Vec<(GpuUuid, GpuFault)>,
}

impl Baseline {
    /// A probe that has failed shows nothing to be gone.
    pub fn advance(&mut self, probe: &Probe) -> Vec<(GpuUuid, GpuFault)> {
        let mut found = probe.symptoms.clone();
        found.retain(|symptom| !self.standing.contains(symptom));
        let listed: BTreeSet<_> = probe.gpus.iter().map(|reading| reading.gpu.card()).collect();
        self.standing.retain(|(card, _)| !listed.contains(card));
        self.standing.extend(probe.symptoms.clone());
        let gone = self.cards.extract_if(.., |card| probe.is_complete && !listed.contains(card));
        found.extend(gone.map(|card| (card, GpuFault::Vanished)));
        for reading in &probe.gpus {
            let card = reading.gpu.card();
            let errors = reading.vitals.uncorrected_ecc_errors;
            self.cards.insert(card.clone());
            let known =
                errors.and_then(|errors| self.uncorrectable_errors.insert(card.clone(), errors));
            found.extend(
                (known.is_some() && errors > known)
                    .then(|| (card.clone(), GpuFault::UncorrectableEcc)),
            );
        }
        found
    }
}
