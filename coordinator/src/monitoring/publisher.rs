//! Publishes the cluster's totals on NATS, for monitoring tools.

use std::time::Duration;

use remuda_common::protocol::{
    subjects,
    telemetry::{ClusterUsage, SCHEMA},
};

use crate::{
    leader::Handle,
    nats::connection::{Bus, Publisher},
    util::clock::Clock,
};

const INTERVAL: Duration = Duration::from_secs(15);

/// Publishes the totals at each interval, and adds a point to the pools' usage history with them.
pub(crate) async fn publish_totals(bus: Bus, leader: Handle, clock: Clock) -> anyhow::Result<()> {
    loop {
        let time = clock.now();
        match leader.sample_pools(time).await {
            Ok(totals) => {
                let message = ClusterUsage { schema: SCHEMA, time, totals };
                bus.publish(subjects::CLUSTER_USAGE.to_owned(), &message).await;
            }
            Err(error) => tracing::debug!("no totals this time: {error}"),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
