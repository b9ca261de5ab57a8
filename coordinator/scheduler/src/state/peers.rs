//! The addresses at which a job's tasks reach each other.

use remuda_common::{
    base::ids::AttemptId,
    job::network::{LOOPBACK, Peer, Ports},
};

use crate::state::State;

impl State {
    /// The tasks that run together with an attempt, including that attempt, in order.
    pub fn peers_of(&self, id: AttemptId) -> Vec<Peer> {
        let Some((job, subject)) = self.live_attempt(id) else { return Vec::new() };
        let members = match subject.ports {
            Some(_) if job.accepted.spec.is_gang(job.stage) => job
                .attempts()
                .filter(|other| !other.is_alone || other.exit.is_none())
                .collect::<Vec<_>>(),
            Some(_) | None => vec![subject],
        };
        let peers = members.into_iter().map(|attempt| {
            let node = attempt.ports.and(self.records().nodes.get(&attempt.grant.node));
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
