//! Receives the nodes' usage samples. Only the latest sample of each node waits, and the leader gets
//! a few in each round, so a flood of samples delays no heartbeat and no start.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use remuda_client::lock;
use remuda_common::protocol::{subjects, telemetry::NodeUsage};
use tokio::sync::Notify;

use super::subscriber::decode;
use crate::leader::Handle;

const NODES_PER_ROUND: usize = 32;
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn run(mut samples: Subscriber, leader: Handle) -> anyhow::Result<()> {
    let latest_by_subject = Mutex::new(BTreeMap::new());
    let arrived = Notify::new();
    let collect = async {
        while let Some(message) = samples.next().await {
            lock(&latest_by_subject).insert(message.subject.clone(), message);
            arrived.notify_one();
        }
        Ok(())
    };
    let forward = async {
        loop {
            arrived.notified().await;
            let latest = std::mem::take(&mut *lock(&latest_by_subject));
            let messages: Vec<_> = latest.into_values().collect();
            for batch in messages.chunks(NODES_PER_ROUND) {
                forward_batch(&leader, batch.to_vec()).await?;
            }
            tokio::time::sleep(PAUSE).await;
        }
    };
    tokio::select! {
        stopped = collect => stopped,
        stopped = forward => stopped,
    }
}

async fn forward_batch(leader: &Handle, messages: Vec<Message>) -> anyhow::Result<()> {
    let samples = tokio::task::spawn_blocking(move || {
        messages
            .iter()
            .filter_map(|message| decode::<NodeUsage>(subjects::NODE_USAGE, message))
            .collect()
    });
    if let Err(error) = leader.on_usage(samples.await?).await {
        tracing::debug!("some usage samples are dropped: {error}");
    }
    Ok(())
}
