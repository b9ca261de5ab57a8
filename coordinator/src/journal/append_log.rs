//! A numbered run of stored records, and how to add to one exactly once though any try may fail after
//! it has worked. JetStream is one, and the fault simulation has another.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::bail;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::{sync::watch, time::Instant};

const RETRY_AFTER: Duration = Duration::from_millis(200);
const MAX_LOOK: Duration = Duration::from_secs(1);

/// Another coordinator has written where this one expected to.
#[derive(Debug, thiserror::Error)]
#[error("another coordinator has taken over this cluster, so this one stands down")]
pub(crate) struct Superseded;

/// What was stored is not there, or not as it was.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Damage(pub String);

/// For how long [`Damage`] has been seen, which a replica that is behind shows too. An outage or a
/// pause between two looks proves nothing.
#[derive(Default)]
pub(crate) struct Doubt {
    seen_at: Option<Instant>,
    lasted: Duration,
}

impl Doubt {
    pub fn seen_again(&mut self) -> Duration {
        let gap = self.seen_at.replace(Instant::now()).map_or(Duration::ZERO, |at| at.elapsed());
        self.lasted += gap.min(MAX_LOOK);
        self.lasted
    }
}

pub(crate) trait Log: Clone + Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// What one record may hold.
    fn record_room(&self) -> usize;

    /// For how long a replica that is behind may answer as if it were not.
    fn lag(&self) -> Duration;

    /// Why appends are not getting through, while that is so.
    fn trouble(&self) -> &watch::Sender<Option<String>>;

    /// The first sequence that is still held, and the last ever written.
    fn bounds(&self) -> impl Future<Output = anyhow::Result<(u64, u64)>> + Send;

    fn get(&self, sequence: u64) -> impl Future<Output = anyhow::Result<Option<Bytes>>> + Send;

    fn next_of(
        &self,
        key: &str,
        from: u64,
    ) -> impl Future<Output = anyhow::Result<Option<(u64, Bytes)>>> + Send;

    fn drop_before(&self, sequence: u64) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// One try. Gives the sequence that is acknowledged, or None if the last is not `after`.
    fn offer(
        &self,
        key: &str,
        after: u64,
        payload: Bytes,
    ) -> impl Future<Output = anyhow::Result<Option<u64>>> + Send;

    /// Has another replica answer from now on, if there is one.
    fn turn_to_another_copy(&self) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }

    /// For encoding and decoding what is large.
    fn off_thread<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = anyhow::Result<T>> + Send {
        async { Ok(tokio::task::spawn_blocking(work).await?) }
    }

    /// Each with its sequence, whether it is there or not.
    fn scan(
        &self,
        sequences: RangeInclusive<u64>,
    ) -> impl Stream<Item = anyhow::Result<(u64, Option<Bytes>)>> + Unpin + Send {
        let get = move |sequence| async move { Ok((sequence, self.get(sequence).await?)) };
        stream::iter(sequences).map(get).buffered(16).boxed()
    }

    /// A run of records that must all be there.
    fn read(
        &self,
        sequences: RangeInclusive<u64>,
    ) -> impl Stream<Item = anyhow::Result<(u64, Bytes)>> + Unpin + Send {
        let name = self.name();
        self.scan(sequences).map(move |found| match found? {
            (sequence, Some(payload)) => Ok((sequence, payload)),
            (sequence, None) => {
                bail!(Damage(format!("record {sequence} of the {name} is missing")))
            }
        })
    }

    /// Stores `payload` as record `after + 1`, exactly once, trying until the outcome is known.
    fn append(
        &self,
        key: &str,
        after: u64,
        payload: Bytes,
    ) -> impl Future<Output = anyhow::Result<u64>> + Send {
        async move {
            let mut doubt = Doubt::default();
            loop {
                match try_append(self, key, after, &payload).await {
                    Ok(is_ours) => {
                        self.trouble().send_if_modified(|trouble| trouble.take().is_some());
                        return if is_ours { Ok(after + 1) } else { Err(Superseded.into()) };
                    }
                    Err(error) if error.is::<Damage>() && doubt.seen_again() >= self.lag() => {
                        return Err(error);
                    }
                    Err(error) => {
                        // The first error names the cause: after a full disk, JetStream just goes silent.
                        if self.trouble().borrow().is_none() {
                            let trouble =
                                format!("JetStream cannot write the {}: {error:#}", self.name());
                            tracing::error!("{trouble}; trying again");
                            self.trouble().send_replace(Some(trouble));
                        }
                    }
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// Says whether the record that follows `after` is this one.
async fn try_append(
    log: &impl Log,
    key: &str,
    after: u64,
    payload: &Bytes,
) -> anyhow::Result<bool> {
    if log.offer(key, after, payload.clone()).await? == Some(after + 1) {
        return Ok(true);
    }
    // An earlier try may have been stored. And a server may acknowledge with sequence 0 what it has not stored.
    match log.bounds().await? {
        (_, last) if last > after => Ok(log.get(after + 1).await?.as_ref() == Some(payload)),
        (_, last) if last < after => bail!(Damage(format!(
            "the {} ends at record {last}, though it has had {after}",
            log.name()
        ))),
        _ => bail!("it has answered without storing the record"),
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn an_outage_between_two_stale_reads_does_not_make_them_damage() {
    let mut doubt = Doubt::default();
    let mut lasted = Vec::new();
    for gap in [250, 250, 40_000, 250] {
        tokio::time::sleep(Duration::from_millis(gap)).await;
        lasted.push(doubt.seen_again().as_millis());
    }
    assert_eq!(lasted, [0, 250, 1250, 1500]);
}
