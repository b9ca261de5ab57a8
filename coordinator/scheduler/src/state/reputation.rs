//! A node's learnt score and backoff, after the host scores of the Karajan workflow engine.

use std::time::Duration;

use remuda_common::{base::time::Timestamp, node::score::Points, policy::Scores};
use serde::{Deserialize, Serialize};

const BACKOFF_UNIT: Duration = Duration::from_millis(100);

/// How many good starts in a row end a probation. A node that fails half its starts has one chance
/// in 256.
const GOOD_STARTS_TO_PROVE: u32 = 8;

/// A score as it stood at one time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Score {
    points: Points,
    pub(super) at: Timestamp,
}

impl Default for Score {
    fn default() -> Self {
        Self { points: Points(0), at: Timestamp::from_millis(0) }
    }
}

impl Score {
    /// The score at `now`. It decays towards zero.
    pub(crate) fn at(self, now: Timestamp, policy: &Scores) -> Points {
        if !policy.learn || self.points.0 == 0 {
            return Points(0);
        }
        self.points
            .times((-now.since(self.at).div_duration_f64(policy.half_life.duration())).exp2())
    }

    #[must_use]
    pub(crate) fn moved(self, by: Points, now: Timestamp, policy: &Scores) -> Self {
        Self { points: (self.at(now, policy) + by).clamp(Points::MIN, Points::MAX), at: now }
    }
}

/// What the scheduler has learnt from a node's starts.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reputation {
    pub score: Score,
    #[serde(rename = "rest")]
    pub backoff: Option<Backoff>,
    probation: Option<Probation>,
}

/// Lasts from a backoff until the node has proved itself. A score decays during a long backoff, so
/// without probation a node that is still faulty would have to fail many more jobs before its next
/// backoff.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Probation {
    #[serde(rename = "rested")]
    last_backoff: Duration,
    good_starts: u32,
}

/// A pause in new work, so that a node that fails its starts cannot drain the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backoff {
    pub until: Timestamp,
    pub detail: String,
}

impl Reputation {
    /// How many starts the node may have in flight at once.
    pub(crate) fn starts_allowed(&self, now: Timestamp, policy: &Scores, throttle: Points) -> u32 {
        let by_score = (f64::from(throttle) * self.score.at(now, policy).weight()) as u32 + 1;
        match self.probation {
            _ if self.backoff.is_some() => 0,
            Some(probation) if policy.learn => by_score.min(probation.good_starts / 2 + 1),
            _ => by_score,
        }
    }

    pub(crate) fn on_start(&mut self, score: Score) {
        self.score = score;
        self.probation.take_if(|probation| {
            probation.good_starts += 1;
            probation.good_starts >= GOOD_STARTS_TO_PROVE
        });
    }

    /// Begins a backoff, and the probation that follows it.
    pub(crate) fn back_off(&mut self, now: Timestamp, length: Duration, detail: &str) {
        self.backoff = Some(Backoff { until: now + length, detail: detail.to_owned() });
        self.probation = Some(Probation { last_backoff: length, good_starts: 0 });
    }

    /// How long a backoff that began now should last.
    pub(crate) fn backoff_length(&self, now: Timestamp, policy: &Scores) -> Duration {
        let deficit = -f64::from(self.score.at(now, policy));
        let by_score = if deficit > 0.0 {
            BACKOFF_UNIT.mul_f64(f64::from(policy.back_off_base).powf(deficit))
        } else {
            Duration::ZERO
        };
        let before = self.probation.map_or(Duration::ZERO, |probation| {
            probation.last_backoff.mul_f64(policy.back_off_base.into())
        });
        by_score.max(before).min(policy.longest_back_off.duration())
    }
}
