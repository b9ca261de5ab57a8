//! Keeps the traces of jobs in a stream that drops its oldest when full.

use std::collections::BTreeMap;

use remuda_common::{
    api::jobs::TraceLine,
    base::{error::excerpt, ids::JobId, units::Bytes},
};
use tokio::sync::mpsc;

use crate::{
    journal::{
        append_log::Log,
        envelope::{pack, seal, unseal},
    },
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

const LIMIT: Bytes = Bytes::mib(256);
const WAITING_LINES: usize = 16_384;
const MAX_LINE: usize = 2000;
/// Of one job, the first so many are read.
const MAX_LINES: usize = 100_000;

#[derive(Clone)]
pub(crate) struct Sender(pub mpsc::Sender<(JobId, TraceLine)>);

impl Sender {
    /// It never waits, so tracing cannot hold up what it traces.
    pub fn add(&self, job: JobId, line: TraceLine) {
        if self
            .0
            .try_send((job, TraceLine { message: excerpt(&line.message, MAX_LINE), ..line }))
            .is_err()
        {
            tracing::debug!(%job, "a line of its trace is dropped");
        }
    }
}

#[derive(Clone)]
pub(crate) struct Traces {
    stream: Stream,
    pub sender: Sender,
}

impl Traces {
    /// With the task that writes them.
    pub async fn open(
        bus: &Bus,
    ) -> anyhow::Result<(Self, impl Future<Output = anyhow::Result<()>> + use<>)> {
        let stream = Stream::open(bus, "traces", LIMIT, WhenFull::DropOldest).await?;
        let (sender, receiver) = mpsc::channel(WAITING_LINES);
        Ok((Self { stream: stream.clone(), sender: Sender(sender) }, write(stream, receiver)))
    }

    pub async fn read(&self, job: JobId) -> anyhow::Result<Vec<TraceLine>> {
        let mut lines = Vec::new();
        let mut from = 1;
        while lines.len() < MAX_LINES
            && let Some((sequence, sealed)) = self.stream.next_of(&job.to_string(), from).await?
        {
            lines.extend(serde_json::from_slice::<Vec<TraceLine>>(unseal(&sealed)?)?);
            from = sequence + 1;
        }
        Ok(lines)
    }
}

async fn write(
    stream: Stream,
    mut receiver: mpsc::Receiver<(JobId, TraceLine)>,
) -> anyhow::Result<()> {
    let mut lines = Vec::new();
    while receiver.recv_many(&mut lines, WAITING_LINES).await > 0 {
        let mut by_job = BTreeMap::<JobId, Vec<String>>::new();
        for (job, line) in lines.drain(..) {
            by_job.entry(job).or_default().push(serde_json::to_string(&line)?);
        }
        for (job, lines) in by_job {
            for record in pack(lines, stream.bus.record_room()) {
                if let Err(error) = stream.add(&job.to_string(), seal(record.as_bytes())).await {
                    tracing::warn!(%job, "a part of its trace is lost: {error:#}");
                }
            }
        }
    }
    Ok(())
}
