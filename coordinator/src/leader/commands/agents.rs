//! Commands that pass on what agents send.

use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, NodeName},
    },
    protocol::{
        agent::{CheckpointStatus, Report},
        telemetry::{Heartbeat, NodeUsage},
    },
};

use crate::{
    journal::record::{Change, LateResults},
    leader::Handle,
    util::unavailable::Unavailable,
};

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

    /// Passes on how a running attempt's checkpoint stands.
    pub async fn on_checkpoint(
        &self,
        attempt: AttemptId,
        status: CheckpointStatus,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.on_checkpoint(now, attempt, status))
        })
        .await
    }

    /// Records the results that a node has stored after their attempt had ended.
    pub async fn add_late_results(
        &self,
        attempt: AttemptId,
        results: LateResults,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, _| cluster.record(Change::ResultsStored { attempt, results }))
            .await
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
