//! Host scores, as they are set and shown. docs/admin/health.md says how they are learnt.

use std::{fmt, iter::Sum, ops::Add};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A score or a factor, kept in thousandths. A number in JSON.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(from = "f64", into = "f64")]
#[schema(value_type = f64)]
pub struct Points(pub i32);

impl Points {
    pub const MIN: Self = Self::whole(-10);
    pub const MAX: Self = Self::whole(10);
    pub const MAX_THROTTLE: Self = Self::whole(1000);

    pub const fn whole(points: i32) -> Self {
        Self(points * 1000)
    }

    #[must_use]
    pub fn times(self, factor: f64) -> Self {
        Self::from(f64::from(self) * factor)
    }

    /// The weight of a node with this score, by Karajan's curve: 1 at a neutral score, and never beyond a hundredth or a hundred.
    pub fn weight(self) -> f64 {
        let steepness = 2.0 * 100f64.ln() / std::f64::consts::PI;
        (steepness * (0.2 * f64::from(self)).atan()).exp()
    }
}

impl From<f64> for Points {
    fn from(points: f64) -> Self {
        Self((points * 1000.0).round() as i32)
    }
}

impl From<Points> for f64 {
    fn from(points: Points) -> Self {
        Self::from(points.0) / 1000.0
    }
}

impl Add for Points {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sum for Points {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self(0), Add::add)
    }
}

impl fmt::Display for Points {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f64::from(*self).fmt(f)
    }
}

/// The terms that add up to a node's score.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ScoreParts {
    /// What the node has earned from its successful and failed starts.
    pub learnt: Points,
    /// The adjustment for starts that are in flight.
    pub starts: Points,
    /// The adjustment for image pulls that are in flight.
    pub pulls: Points,
    /// The adjustment for file transfers that are in flight.
    pub transfers: Points,
    /// The adjustment for load from outside remuda.
    pub load: Points,
    /// The bonus for having one job's image and inputs already. It is always 0 in a list of nodes.
    pub cached: Points,
}

impl ScoreParts {
    fn named(self) -> [(&'static str, Points); 6] {
        let Self { learnt, starts, pulls, transfers, load, cached } = self;
        [
            ("learnt", learnt),
            ("starts", starts),
            ("pulls", pulls),
            ("transfers", transfers),
            ("load", load),
            ("cached", cached),
        ]
    }

    pub fn total(self) -> Points {
        self.named().into_iter().map(|(_, points)| points).sum()
    }
}

/// Writes the total and its parts: `0.4 (learnt -0.6, cached 1)`.
impl fmt::Display for ScoreParts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.named().into_iter().filter(|(_, points)| points.0 != 0);
        match &parts.map(|(name, points)| format!("{name} {points}")).collect::<Vec<_>>()[..] {
            [] => f.write_str("0"),
            parts => write!(f, "{} ({})", self.total(), parts.join(", ")),
        }
    }
}

/// The `[score]` table of an agent's configuration.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct NodeScoring {
    /// The node's score when it first joins, and when it is resumed.
    pub initial: Points,
    /// The node's start throttle, in place of the policy's.
    pub throttle: Option<Points>,
}
