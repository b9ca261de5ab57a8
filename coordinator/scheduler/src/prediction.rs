//! How long jobs run, learnt from those that have finished. A prediction orders the queue and feeds
//! forecasts. It never stops a job, and never decides whether one may backfill.

use std::collections::BTreeMap;

use remuda_common::{spec::Accepted, units::Span};
use serde::{Deserialize, Serialize};

/// Memory is two generations of this many, so what goes unused is forgotten.
const GENERATION: usize = 25_000;
/// The typical run time is the mean of about this many.
const TYPICAL_OF: u64 = 256;
const WITH_NOTHING_TO_GO_BY: Span = Span::minutes(60);

/// The last two run times. People's next job is most like their latest.
type Runs = [Span; 2];

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Predictor {
    newer: BTreeMap<u64, Runs>,
    older: BTreeMap<u64, Runs>,
    finished: u64,
    typical_ms: u64,
}

/// FNV-1a, because keys are stored and so must never change.
fn hash(seed: u64, text: &str) -> u64 {
    text.bytes()
        .chain([0])
        .fold(seed, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// By user, name and command; by user and name; by user.
fn keys(Accepted { user, spec, .. }: &Accepted) -> [u64; 3] {
    let of_user = hash(0xcbf2_9ce4_8422_2325, user.name.as_str());
    let of_name = hash(of_user, &spec.name);
    let words = spec.roles.iter().flat_map(|role| &role.command);
    [words.fold(hash(of_name, ""), |seed, word| hash(seed, word)), of_name, of_user]
}

impl Predictor {
    fn runs(&self, key: u64) -> Option<Runs> {
        self.newer.get(&key).or_else(|| self.older.get(&key)).copied()
    }

    pub fn learn(&mut self, job: &Accepted, ran: Span) {
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        for key in keys(job) {
            self.newer.insert(key, [ran, self.runs(key).map_or(ran, |[latest, _]| latest)]);
        }
        self.finished += 1;
        let weight = self.finished.min(TYPICAL_OF);
        self.typical_ms = (self.typical_ms * (weight - 1) + ran.0 * 1000) / weight;
    }

    pub fn predict(&self, job: &Accepted) -> Span {
        // A limit says more about a job with a new name than its user's other jobs do.
        let keys_to_try = if job.spec.time_limit.is_some() { 2 } else { 3 };
        let learnt = keys(job)
            .into_iter()
            .take(keys_to_try)
            .find_map(|key| self.runs(key))
            .map(|[a, b]| Span((a.0 + b.0) / 2));
        let of_anyone = if self.finished > 0 { self.typical() } else { WITH_NOTHING_TO_GO_BY };
        match (learnt, job.spec.time_limit) {
            (Some(learnt), Some(limit)) => learnt.min(limit),
            (learnt, limit) => learnt.or(limit).unwrap_or(of_anyone),
        }
        .max(Span(1))
    }

    /// Of everyone's recent jobs. Zero until one has finished.
    pub fn typical(&self) -> Span {
        Span(self.typical_ms / 1000)
    }
}
