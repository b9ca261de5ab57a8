//! Keeps the traces of jobs in a stream that drops its oldest when full.

use std::collections::BTreeMap;

use remuda_common::{
    api::jobs::TraceLine,
    base::{error::excerpt, ids::JobId, units::Bytes},
};
use tokio::sync::mpsc;

use crate::{
    journal::envelope::{pack, seal, unseal},
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

const LIMIT: Bytes = Bytes::mib(256);
const WAITING_LINES: usize = 16_384;
const MAX_LINE: usize = 2000;
/// Only this many lines of one job's trace are read.
const MAX_LINES: usize = 100_000;

/// Queues lines for the task that writes traces.
#[derive(Clone)]
pub(crate) struct Sender(pub mpsc::Sender<(JobId, TraceLine)>);

impl Sender {
    /// Adds a line, or drops it if the queue is full. Tracing must never hold up what it traces.
    pub fn add(&self, job: JobId, line: TraceLine) {
        let line = TraceLine { message: excerpt(&line.message, MAX_LINE), ..line };
        if self.0.try_send((job, line)).is_err() {
            tracing::debug!(%job, "a line of its trace is dropped");
        }
    }
}

/// The stored traces.
pub(crate) struct Traces {
    stream: Stream,
    pub sender: Sender,
}

/// The task that writes queued lines to the stream.
pub(crate) struct TraceWriter {
    stream: Stream,
    receiver: mpsc::Receiver<(JobId, TraceLine)>,
}

impl Traces {
    pub async fn open(bus: &Bus) -> anyhow::Result<(Self, TraceWriter)> {
        let stream = Stream::open(bus, "traces", LIMIT, WhenFull::DropOldest).await?;
        let (sender, receiver) = mpsc::channel(WAITING_LINES);
        let writer = TraceWriter { stream: stream.clone(), receiver };
        Ok((Self { stream, sender: Sender(sender) }, writer))
    }

    pub async fn read(&self, job: JobId) -> anyhow::Result<Vec<TraceLine>> {
        let key = job.to_string();
        let mut lines = Vec::new();
        let mut from = 1;
        while lines.len() < MAX_LINES {
            let next = self.stream.bus.retry_during_election(|| self.stream.next_of(&key, from));
            let Some((sequence, sealed)) = next.await? else { break };
            lines.extend(serde_json::from_slice::<Vec<TraceLine>>(unseal(&sealed)?)?);
            from = sequence + 1;
        }
        Ok(lines)
    }
}

impl TraceWriter {
    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut batch = Vec::new();
        while self.receiver.recv_many(&mut batch, WAITING_LINES).await > 0 {
            let mut by_job = BTreeMap::<JobId, Vec<String>>::new();
            for (job, line) in batch.drain(..) {
                by_job.entry(job).or_default().push(serde_json::to_string(&line)?);
            }
            for (job, lines) in by_job {
                for record in pack(lines, self.stream.bus.record_room()) {
                    if let Err(error) =
                        self.stream.add(&job.to_string(), seal(record.as_bytes())).await
                    {
                        tracing::warn!(%job, "a part of its trace is lost: {error:#}");
                    }
                }
            }
        }
        Ok(())
    }
}
