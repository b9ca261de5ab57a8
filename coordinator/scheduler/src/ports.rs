//! Ports for tasks that must reach each other, and so share their nodes' networks.

use std::collections::BTreeSet;

use remuda_common::{
    base::ids::{AttemptId, JobId},
    job::network::{LOOPBACK, Peer, Ports},
};

use crate::{Scheduler, State, event::Grant};

impl Scheduler {
    /// They go round the whole range across all nodes, so a port rests for long before it is used
    /// again, and nodes that share a host seldom meet.
    pub(crate) fn ports_for(&mut self, job: JobId, grants: &[Grant]) -> Vec<Ports> {
        if !self.state.job(job).is_some_and(|job| job.accepted.spec.is_networked(job.stage)) {
            return Vec::new();
        }
        let [first, last] = self.settings.ports;
        let blocks = u64::from((last - first + 1) / Ports::COUNT);
        let mut chosen: Vec<Ports> = Vec::new();
        for grant in grants {
            let own = grants.iter().zip(&chosen).filter(|(other, _)| other.node == grant.node);
            let others =
                self.state.attempts_on(&grant.node).filter_map(|(_, attempt)| attempt.ports);
            let taken: BTreeSet<_> = others.chain(own.map(|(_, ports)| *ports)).collect();
            let block = |turn: u64| Ports(first + (turn % blocks) as u16 * Ports::COUNT);
            // By overlap, since the range may have moved under running jobs.
            let is_free = |Ports(port): Ports| {
                taken
                    .range(
                        Ports(port - (Ports::COUNT - 1))..Ports(port.saturating_add(Ports::COUNT)),
                    )
                    .next()
                    .is_none()
            };
            let turn = (self.port_turn..self.port_turn + blocks)
                .find(|turn| is_free(block(*turn)))
                .unwrap_or(self.port_turn);
            chosen.push(block(turn));
            self.port_turn = turn + 1;
        }
        chosen
    }
}

impl State {
    /// The tasks that run with an attempt, itself among them, in order.
    pub fn peers_of(&self, id: AttemptId) -> Vec<Peer> {
        let Some((job, own)) = self.live_attempt(id) else { return Vec::new() };
        let members = match own.ports {
            Some(_) => job
                .attempts()
                .filter(|other| !other.is_alone || other.exit.is_none())
                .collect::<Vec<_>>(),
            None => vec![own],
        };
        let peers = members.into_iter().map(|attempt| {
            let node =
                self.records().nodes.get(&attempt.grant.node).filter(|_| attempt.ports.is_some());
            Peer {
                role: attempt.grant.role,
                index: attempt.index,
                node: attempt.grant.node.clone(),
                address: node.and_then(|node| node.inventory.address).unwrap_or(LOOPBACK),
                ports: attempt.ports.unwrap_or(Ports::PRIVATE),
                gpus: attempt.grant.gpus.len(),
            }
        });
        peers.collect()
    }
}
