//! The settings that come from the coordinator's configuration. All others are in the policy.

use remuda_common::base::{limits, units::Seconds};

/// Settings that stay fixed for the life of a scheduler.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// After this much silence a node gets no new work.
    pub suspect_after: Seconds,
    /// After this much silence a node is lost.
    pub lost_after: Seconds,
    /// While more than this percentage of the nodes are silent, no node is lost.
    pub most_silent_percent: usize,
    pub tasks_per_node: u32,
    /// The first and the last port that tasks on a node's network may be given.
    pub ports: [u16; 2],
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            suspect_after: Seconds(20),
            lost_after: Seconds::minutes(5),
            most_silent_percent: 25,
            tasks_per_node: limits::ATTEMPTS_PER_NODE,
            ports: [20_000, 23_999],
        }
    }
}
