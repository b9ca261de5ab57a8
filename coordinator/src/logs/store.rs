//! Fetches logs from nodes, and keeps finished ones in a stream that drops its oldest when full.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use remuda_client::lock;
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        units,
    },
    protocol::{
        agent::{LOG_WAIT, LogRequest, LogStatus},
        subjects,
    },
};
use remuda_wire::frame::Frames;

use crate::{
    journal::envelope::{seal, unseal},
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

/// The number of nodes whose logs are collected at once. Other nodes go on offering theirs.
const NODES_AT_ONCE: usize = 8;

/// The logs of attempts, on their nodes and in the stream.
pub(crate) struct LogStore {
    stream: Stream,
    /// The nodes whose logs are being collected.
    collecting: Mutex<BTreeSet<NodeName>>,
}

/// The offset in the log after the last of these frames.
pub(crate) fn end_of(frames: &[u8]) -> Option<u64> {
    Frames(frames).last().map(|frame| frame.end())
}

/// The key of an attempt's records. It names the node, so that no other node can write that log.
fn key(attempt: AttemptId, node: &NodeName) -> String {
    format!("{attempt}.{node}")
}

impl LogStore {
    pub async fn open(bus: &Bus, limit: units::Bytes) -> anyhow::Result<Self> {
        let stream = Stream::open(bus, "logs", limit, WhenFull::DropOldest).await?;
        Ok(Self { stream, collecting: Mutex::default() })
    }

    /// Sends a request to a node's agent. Returns the status, and the frames that came with it.
    pub async fn ask_node(
        &self,
        node: &NodeName,
        request: LogRequest,
    ) -> anyhow::Result<(LogStatus, Bytes)> {
        let bus = &self.stream.bus;
        bus.require_connection()?;
        let request = async_nats::Request::new()
            .payload(serde_json::to_vec(&request)?.into())
            .timeout(Some(LOG_WAIT.duration() * 3 / 2));
        let answer = bus.client.send_request(subjects::LOG.of(node), request).await;
        let answer =
            answer.map_err(|_| anyhow!("the log is on {node}, which is not answering"))?.payload;
        match answer.first().and_then(|byte| LogStatus::from_byte(*byte)).context("no status")? {
            LogStatus::Failed => {
                bail!("{node} has trouble with the log: {}", String::from_utf8_lossy(&answer[1..]))
            }
            status => Ok((status, answer.slice(1..))),
        }
    }

    /// The next stored frames past `offset`. `cursor` starts at 0, and saves searching again.
    pub async fn read(
        &self,
        attempt: AttemptId,
        node: &NodeName,
        offset: u64,
        cursor: &mut u64,
    ) -> anyhow::Result<Option<Bytes>> {
        let key = key(attempt, node);
        loop {
            let from = *cursor + 1;
            let next = self.stream.bus.retry_during_election(|| self.stream.next_of(&key, from));
            let Some((sequence, sealed)) = next.await? else { return Ok(None) };
            *cursor = sequence;
            let mut frames = Vec::new();
            for frame in Frames(unseal(&sealed)?).filter_map(|frame| frame.from_offset(offset)) {
                frame.encode(&mut frames);
            }
            if !frames.is_empty() {
                return Ok(Some(frames.into()));
            }
        }
    }

    /// Starts to move a node's finished logs into the store, unless that is under way.
    pub fn collect(self: &Arc<Self>, node: &NodeName, attempts: &[AttemptId]) {
        let mut collecting = lock(&self.collecting);
        if attempts.is_empty() || collecting.len() >= NODES_AT_ONCE || collecting.contains(node) {
            return;
        }
        collecting.insert(node.clone());
        let store = self.clone();
        let node = node.clone();
        let attempts = attempts.to_vec();
        tokio::spawn(async move {
            for attempt in attempts {
                if let Err(error) = store.collect_one(&node, attempt).await {
                    tracing::warn!(%attempt, "its log stays on {node} for now: {error:#}");
                    break;
                }
            }
            lock(&store.collecting).remove(&node);
        });
    }

    /// Copies the part of a log that the stream lacks, and then lets the node delete the log.
    async fn collect_one(&self, node: &NodeName, attempt: AttemptId) -> anyhow::Result<()> {
        let key = key(attempt, node);
        let mut offset = match self.stream.last_of(&key).await? {
            Some(sealed) => end_of(unseal(&sealed)?).unwrap_or(0),
            None => 0,
        };
        loop {
            let request = LogRequest::Read { attempt, offset, wait: false };
            let (status, frames) = self.ask_node(node, request).await?;
            let Some(end) = end_of(&frames).filter(|end| *end > offset) else { break };
            self.stream.add(&key, seal(&frames)).await?;
            offset = end;
            if status != LogStatus::More {
                break;
            }
        }
        self.ask_node(node, LogRequest::Release { attempt }).await?;
        Ok(())
    }
}
