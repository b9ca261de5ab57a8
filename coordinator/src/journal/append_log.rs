//! A numbered sequence of stored records, and how to append to it exactly once, although any try
//! may fail after it has taken effect.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::anyhow;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::{sync::watch, time::Instant};

use super::JournalError;
use crate::nats::stream::Bounds;

/// The delay is fixed, so that the fault simulation is repeatable.
const RETRY_DELAY: Duration = Duration::from_millis(200);
const READS_IN_FLIGHT: usize = 16;
const MAX_COUNTED_GAP: Duration = Duration::from_secs(1);

/// Measures for how long a log has looked corrupt. A replica that lags behind looks corrupt too,
/// so only corruption that outlasts the lag is believed. An outage or a pause between two reads
/// proves nothing, and counts for at most [`MAX_COUNTED_GAP`].
#[derive(Default)]
pub(crate) struct CorruptionTimer {
    last_seen: Option<Instant>,
    total: Duration,
}

impl CorruptionTimer {
    /// Notes that the log looks corrupt now, and returns for how long it has.
    pub fn observe(&mut self) -> Duration {
        if let Some(last_seen) = self.last_seen {
            self.total += last_seen.elapsed().min(MAX_COUNTED_GAP);
        }
        self.last_seen = Some(Instant::now());
        self.total
    }
}

/// An append-only log. An error of a required method means only that the store has not answered,
/// or has refused. The provided methods tell that apart from corruption and from another writer.
pub(crate) trait AppendLog: Clone + Send + Sync + 'static {
    /// The log's name in messages.
    fn name(&self) -> &'static str;

    /// The number of bytes that one record may hold.
    fn record_room(&self) -> usize;

    /// For how long a replica that is behind may answer as if it were current.
    fn max_lag(&self) -> Duration;

    /// Why appends are not getting through, while that is so.
    fn trouble(&self) -> &watch::Sender<Option<String>>;

    fn bounds(&self) -> impl Future<Output = anyhow::Result<Bounds>> + Send;

    fn get(&self, sequence: u64) -> impl Future<Output = anyhow::Result<Option<Bytes>>> + Send;

    /// The first record with this key from sequence `from` on, with its sequence.
    fn next_of(
        &self,
        key: &str,
        from: u64,
    ) -> impl Future<Output = anyhow::Result<Option<(u64, Bytes)>>> + Send;

    fn drop_before(&self, sequence: u64) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Tries once to append. Returns the sequence that is acknowledged, or `None` if the log's last
    /// sequence is not `after`.
    fn offer(
        &self,
        key: &str,
        after: u64,
        payload: Bytes,
    ) -> impl Future<Output = anyhow::Result<Option<u64>>> + Send;

    /// Has another replica answer from now on, if there is one.
    fn switch_replica(&self) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs a large encoding or decoding off the async runtime. The simulation runs it in place.
    fn off_thread<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = anyhow::Result<T>> + Send {
        async { Ok(tokio::task::spawn_blocking(work).await?) }
    }

    /// Yields each sequence with its record, or with `None` if that record is missing.
    fn scan(
        &self,
        sequences: RangeInclusive<u64>,
    ) -> impl Stream<Item = anyhow::Result<(u64, Option<Bytes>)>> + Unpin + Send {
        let get = move |sequence| async move { Ok((sequence, self.get(sequence).await?)) };
        stream::iter(sequences).map(get).buffered(READS_IN_FLIGHT).boxed()
    }

    /// Yields each sequence with its record. A missing record is corruption.
    fn read(
        &self,
        sequences: RangeInclusive<u64>,
    ) -> impl Stream<Item = Result<(u64, Bytes), JournalError>> + Unpin + Send {
        let name = self.name();
        self.scan(sequences).map(move |found| match found? {
            (sequence, Some(payload)) => Ok((sequence, payload)),
            (sequence, None) => {
                Err(JournalError::Corrupt(format!("record {sequence} of the {name} is missing")))
            }
        })
    }

    /// Stores `payload` as record `after + 1`, exactly once. It tries until the outcome is known.
    fn append(
        &self,
        key: &str,
        after: u64,
        payload: Bytes,
    ) -> impl Future<Output = Result<u64, JournalError>> + Send {
        async move {
            let mut corruption = CorruptionTimer::default();
            loop {
                match try_append(self, key, after, &payload).await {
                    Ok(is_ours) => {
                        self.trouble().send_if_modified(|trouble| trouble.take().is_some());
                        return if is_ours { Ok(after + 1) } else { Err(JournalError::Superseded) };
                    }
                    Err(error @ JournalError::Corrupt(_))
                        if corruption.observe() >= self.max_lag() =>
                    {
                        return Err(error);
                    }
                    Err(error) => note_trouble(self, &error),
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Keeps only the first error, which names the cause. After a full disk, JetStream just goes silent.
fn note_trouble(log: &impl AppendLog, error: &JournalError) {
    if log.trouble().borrow().is_none() {
        let trouble = format!("JetStream cannot write the {}: {error:#}", log.name());
        tracing::error!("{trouble}; trying again");
        log.trouble().send_replace(Some(trouble));
    }
}

/// Returns whether the record that follows `after` is this one, and not another writer's.
async fn try_append(
    log: &impl AppendLog,
    key: &str,
    after: u64,
    payload: &Bytes,
) -> Result<bool, JournalError> {
    if log.offer(key, after, payload.clone()).await? == Some(after + 1) {
        return Ok(true);
    }
    // An earlier try may have been stored. Also, a server may acknowledge a record with sequence 0
    // when it has not stored it.
    let last = log.bounds().await?.last;
    if last > after {
        return Ok(log.get(after + 1).await?.as_ref() == Some(payload));
    }
    if last < after {
        let name = log.name();
        let finding = format!("the {name} ends at record {last}, though it has had {after}");
        return Err(JournalError::Corrupt(finding));
    }
    Err(anyhow!("it has answered without storing the record").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_between_two_stale_reads_does_not_make_them_corruption() {
        let mut corruption = CorruptionTimer::default();
        let mut totals = Vec::new();
        for gap in [250, 250, 40_000, 250] {
            tokio::time::sleep(Duration::from_millis(gap)).await;
            totals.push(corruption.observe().as_millis());
        }
        assert_eq!(totals, [0, 250, 1250, 1500]);
    }
}
