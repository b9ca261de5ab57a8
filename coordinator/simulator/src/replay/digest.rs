//! Hashes the decisions of a simulation, so that two commits can be shown to decide alike.

use std::{
    hash::{DefaultHasher, Hasher},
    sync::Mutex,
};

use remuda_scheduler::Decision;

/// The digest of the simulation that is being recorded, if one is.
static RECORDING: Mutex<Option<DefaultHasher>> = Mutex::new(None);

pub(super) fn record(decisions: &[Decision]) {
    if let Some(hasher) = RECORDING.lock().unwrap().as_mut() {
        for decision in decisions {
            hasher.write(&serde_json::to_vec(&decision.event).unwrap());
        }
    }
}

/// Hashes every decision made while `simulate` runs. No other simulation may run meanwhile.
pub(crate) fn digest_of<T>(simulate: impl FnOnce() -> T) -> u64 {
    *RECORDING.lock().unwrap() = Some(DefaultHasher::new());
    simulate();
    let digest = RECORDING.lock().unwrap().take().unwrap().finish();
    assert_ne!(digest, DefaultHasher::new().finish(), "the simulation made no decision");
    digest
}
