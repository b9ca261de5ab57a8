//! Commands that pass on what agents send.

use remuda_common::{
    base::{error::UserError, ids::NodeName},
    protocol::{
        agent::Report,
        telemetry::{Heartbeat, NodeUsage},
    },
};

use crate::{leader::Handle, util::unavailable::Unavailable};

impl Handle {
    /// Passes on a heartbeat, without waiting for the round. `skew` says how far the node's clock
    /// is off, if that is worth a warning.
    pub async fn on_heartbeat(
        &self,
        node: NodeName,
        heartbeat: Heartbeat,
        skew: Option<String>,
    ) -> Result<(), Unavailable> {
        self.enqueue(|cluster, now| cluster.on_heartbeat(now, node, heartbeat, skew)).await
    }

    /// Passes on an agent's report of its attempts, without waiting for the round.
    pub async fn on_report(&self, node: NodeName, report: Report) -> Result<(), Unavailable> {
        self.enqueue(|cluster, now| cluster.on_report(now, node, report)).await
    }

    /// Rejects an agent whose release is too far from this one, without waiting for the round.
    pub async fn on_incompatible_agent(
        &self,
        node: NodeName,
        error: UserError,
    ) -> Result<(), Unavailable> {
        self.enqueue(|cluster, now| cluster.on_incompatible_agent(now, node, error)).await
    }

    /// Passes on usage samples. It waits for the round, which keeps the sender from flooding the leader.
    pub async fn on_usage(&self, samples: Vec<(NodeName, NodeUsage)>) -> Result<(), Unavailable> {
        self.change(|cluster, now| {
            for (node, usage) in samples {
                cluster.on_usage(now, node, usage);
            }
        })
        .await
    }
}
