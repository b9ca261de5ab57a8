//! Ports for tasks that must reach each other, and so use their nodes' networks.

use std::collections::BTreeSet;

use remuda_common::job::network::Ports;

use crate::state::{State, event::Grant};

/// Gives out blocks of ports in rotation over the whole range, across all nodes. So a port rests
/// for a long time before it is used again, and agents that share a computer seldom collide.
#[derive(Clone)]
pub(super) struct PortAllocator {
    first_port: u16,
    block_count: u64,
    /// The next block to try, modulo `block_count`.
    next_block: u64,
}

impl PortAllocator {
    pub fn new([first_port, last_port]: [u16; 2], next_block: u64) -> Self {
        let block_count = u64::from((last_port - first_port + 1) / Ports::COUNT);
        Self { first_port, block_count, next_block }
    }

    pub fn assign(&mut self, state: &State, grants: &[Grant]) -> Vec<Ports> {
        let mut chosen: Vec<Ports> = Vec::new();
        for grant in grants {
            let mut taken: BTreeSet<Ports> =
                state.attempts_on(&grant.node).filter_map(|(_, attempt)| attempt.ports).collect();
            for (earlier, ports) in grants.iter().zip(&chosen) {
                if earlier.node == grant.node {
                    taken.insert(*ports);
                }
            }
            let mut blocks = self.next_block..self.next_block + self.block_count;
            let block = blocks
                .find(|block| is_free(self.ports_of(*block), &taken))
                .unwrap_or(self.next_block);
            chosen.push(self.ports_of(block));
            self.next_block = block + 1;
        }
        chosen
    }

    fn ports_of(&self, block: u64) -> Ports {
        Ports(self.first_port + (block % self.block_count) as u16 * Ports::COUNT)
    }
}

/// Looks for any overlap, since the configured range may have moved under running jobs.
fn is_free(Ports(port): Ports, taken: &BTreeSet<Ports>) -> bool {
    let overlapping = Ports(port - (Ports::COUNT - 1))..Ports(port.saturating_add(Ports::COUNT));
    taken.range(overlapping).next().is_none()
}
