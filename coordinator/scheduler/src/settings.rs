//! What the coordinator's configuration decides. All else is in the policy.

use remuda_common::base::{limits, units::Seconds};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// After this much silence a node gets no new work.
    pub suspect_after: Seconds,
    /// After this much silence it is given up.
    pub lost_after: Seconds,
    /// While more of the nodes than this are silent, none is.
    pub most_silent_percent: usize,
    pub tasks_per_node: u32,
    /// The first and the last that tasks on the host's network may be given.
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
