//! Hears the nodes' usage. Only the latest of each node waits, and the leader is handed a few at a
//! time, so a flood of samples delays no heartbeat and no dispatch.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_nats::Subscriber;
use futures_util::StreamExt;
use remuda_client::lock;
use remuda_common::protocol::{subjects, telemetry::NodeUsage};
use tokio::sync::Notify;

use crate::{Services, agents::subscriber::decode};

const NODES_PER_ROUND: usize = 32;
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn hear(mut samples: Subscriber, services: Arc<Services>) -> anyhow::Result<()> {
    let latest = Mutex::new(BTreeMap::new());
    let arrived = Notify::new();
    let latest = || lock(&latest);
    let collect = async {
        while let Some(message) = samples.next().await {
            latest().insert(message.subject.clone(), message);
            arrived.notify_one();
        }
        Ok(())
    };
    let hand_over = async {
        loop {
            arrived.notified().await;
            let mut messages = std::mem::take(&mut *latest()).into_values().peekable();
            while messages.peek().is_some() {
                let some: Vec<_> = messages.by_ref().take(NODES_PER_ROUND).collect();
                let read = move || {
                    some.iter()
                        .filter_map(|it| decode::<NodeUsage>(subjects::NODE_USAGE, it))
                        .collect::<Vec<_>>()
                };
                let read = tokio::task::spawn_blocking(read).await?;
                let taken = services.leader.on_usage(read);
                if let Err(error) = taken.await {
                    tracing::debug!("some usage samples are dropped: {error}");
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    };
    tokio::select! {
        stopped = collect => stopped,
        stopped = hand_over => stopped,
    }
}
