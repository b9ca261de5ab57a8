//! The `[scores]` table: how the outcomes of a node's starts affect its use.

use serde::{Deserialize, Serialize};

use crate::{base::units::Seconds, job::ending::StartFailureKind, node::score::Points};

/// The points that events add to a node's score, and how the score limits the node's starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scores {
    /// If false, every node's learnt score is neutral, and no node backs off.
    pub learn: bool,
    pub choice: NodeChoice,
    pub success: Points,
    pub node_fault: Points,
    pub refused_connection: Points,
    pub timeout: Points,
    pub slow_start: Points,
    /// A start is slow if it takes longer than this, not counting pulls and transfers.
    pub slow_after: Seconds,
    /// The points for each start, pull and transfer that is in progress.
    pub in_flight: Points,
    /// The points for each of a job's images and inputs that the node already has.
    pub cached: Points,
    /// The half-life with which a score returns to 0.
    pub half_life: Seconds,
    /// A node may have `throttle` × weight + 1 starts in progress. The weight follows from the
    /// score.
    pub throttle: Points,
    /// After a failed start, a node takes no jobs for 0.1 s × `back_off_base` ^ -score.
    pub back_off_base: Points,
    pub longest_back_off: Seconds,
    /// The maximum number of starts in progress across the cluster. 0 means no limit.
    pub most_starts: u32,
    /// The maximum number of transfers in progress across the cluster. 0 means no limit.
    pub most_transfers: u32,
}

impl Default for Scores {
    fn default() -> Self {
        Self {
            learn: true,
            choice: NodeChoice::Best,
            success: Points(100),
            node_fault: Points::whole(-3),
            refused_connection: Points::whole(-4),
            timeout: Points::whole(-5),
            slow_start: Points(-500),
            slow_after: Seconds(20),
            in_flight: Points(-200),
            cached: Points::whole(1),
            half_life: Seconds::minutes(10),
            throttle: Points::whole(7),
            back_off_base: Points::whole(3),
            longest_back_off: Seconds::minutes(45),
            most_starts: 0,
            most_transfers: 0,
        }
    }
}

impl Scores {
    /// The points that a node gets for a failed start.
    pub fn for_start_failure(&self, failure: StartFailureKind) -> Points {
        match failure {
            StartFailureKind::Fault => self.node_fault,
            StartFailureKind::RefusedConnection => self.refused_connection,
            StartFailureKind::TimedOut => self.timeout,
        }
    }
}

words!(
    /// How the nodes' scores affect placement.
    NodeChoice {
        /// Always takes the best node.
        Best = "best",
        /// Draws a node at random, weighted by its score.
        WeightedRandom = "weighted-random",
    }
);
