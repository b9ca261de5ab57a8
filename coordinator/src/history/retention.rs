//! Stores the totals of usage, and then prunes the index by age.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use remuda_common::base::{time::Timestamp, units::Seconds};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    History, index,
    totals::{self, Batch},
};
use crate::{
    journal::{
        append_log::AppendLog,
        envelope::{compress, decompress},
    },
    nats::stream::Bounds,
    util::clock::Clock,
};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
const SAVE_INTERVAL: Duration = Duration::from_secs(3600);
/// Totals are also saved after this many records of history, which are a tenth of its stream at
/// most. So no flood of jobs can push out usage that is in no total yet.
const MAX_UNSAVED_RECORDS: u64 = 256;
/// A standby prunes only this many times in a row, because it does not follow the journal meanwhile.
const STANDBY_PRUNE_STEPS: usize = 16;
const MAX_BATCH_BYTES: usize = 4 << 20;

/// When the totals were last saved.
struct Saved {
    at: Instant,
    /// How far the history's stream had been read.
    sequence: u64,
}

/// A damaged record gives `None`. This blocks.
fn decode(sequence: u64, sealed: Option<&[u8]>) -> serde_json::Result<Option<Batch>> {
    let Some(Ok(json)) = sealed.map(|sealed| decompress(sealed, MAX_BATCH_BYTES)) else {
        tracing::error!("record {sequence} of the usage totals is damaged or missing");
        return Ok(None);
    };
    serde_json::from_slice(&json)
}

impl History {
    /// Saves totals and prunes the index, for as long as this head leads.
    pub async fn run_retention(
        self: Arc<Self>,
        clock: Clock,
        retention: Seconds,
    ) -> anyhow::Result<()> {
        let mut saved = None;
        let mut has_warned = false;
        loop {
            let outcome = self.save_and_prune_if_due(&mut saved, clock, retention).await;
            if let Err(error) = &outcome
                && !has_warned
            {
                tracing::warn!("cannot save the totals of usage yet: {error:#}");
            }
            has_warned = outcome.is_err();
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn save_and_prune_if_due(
        &self,
        saved: &mut Option<Saved>,
        clock: Clock,
        retention: Seconds,
    ) -> anyhow::Result<()> {
        let sequence = self.progress().await?.sequence;
        let is_due = saved.as_ref().is_none_or(|saved| {
            saved.at.elapsed() >= SAVE_INTERVAL.min(retention.duration())
                || sequence >= saved.sequence + MAX_UNSAVED_RECORDS
        });
        if is_due {
            self.save_totals(clock, retention).await?;
            while self.prune_some(clock.cutoff(retention)).await? {}
            *saved = Some(Saved { at: Instant::now(), sequence });
        }
        Ok(())
    }

    /// Appends a batch for all the usage that is in the index and in no batch.
    pub async fn save_totals(&self, clock: Clock, retention: Seconds) -> anyhow::Result<()> {
        // Standbys prune by a batch's time, so it leaves out the time in which nothing has aged.
        let now = clock.cutoff(retention) + retention;
        loop {
            // The lock is taken for each batch, so that a long backlog does not hold up the archiver.
            let _archiving = self.pause_archiving().await;
            let sequence = self.catch_up_with_totals().await?;
            let batch = self.with_index(move |index| totals::next_batch(index, now)).await?;
            let Some(batch) = batch else { return Ok(()) };
            let json = serde_json::to_vec(&batch)?;
            let payload = spawn_blocking(move || compress(&json)).await??;
            // An append that is not acknowledged is found by the next catch-up, or made again.
            let stored = self.totals.offer("batch", sequence, payload).await?;
            anyhow::ensure!(stored == Some(sequence + 1), "JetStream has not stored them");
        }
    }

    /// Reads the stream of totals, unless this head has done so since it began to lead.
    pub(super) async fn require_totals(&self) -> anyhow::Result<()> {
        let read = || async {
            let _archiving = self.pause_archiving().await;
            self.totals.bus.retry_during_election(|| self.catch_up_with_totals()).await.map(drop)
        };
        self.has_read_totals.get_or_try_init(read).await?;
        Ok(())
    }

    /// Indexes new totals, and prunes a little. A standby has no clock that it could trust, so it goes
    /// by the time at which the leader has written the last batch.
    pub async fn follow_retention(&self, retention: Seconds) -> anyhow::Result<()> {
        self.catch_up_with_totals().await?;
        if let Some(time) = self.with_index(|index| totals::last_written_at(index)).await? {
            for _ in 0..STANDBY_PRUNE_STEPS {
                if !self.prune_some(time - retention).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Indexes what is new in both streams, and returns the sequence of the last batch.
    async fn catch_up_with_totals(&self) -> anyhow::Result<u64> {
        // The bounds come first, so that the index has every row of these batches that it can get.
        let Bounds { first, last } = self.totals.bounds().await?;
        self.catch_up().await?;
        let known = self.with_index(|index| totals::last_sequence(index)).await?;
        let mut records = self.totals.scan(first.max(known + 1)..=last);
        while let Some((sequence, sealed)) = records.try_next().await? {
            let add = self.with_index(move |index| {
                totals::add_batch(index, sequence, decode(sequence, sealed.as_deref())?)
            });
            add.await?;
        }
        Ok(last)
    }

    /// Deletes some of what ended before `cutoff`. Returns whether there was any.
    async fn prune_some(&self, cutoff: Timestamp) -> anyhow::Result<bool> {
        self.with_index(move |index| {
            let had_jobs = index::prune_jobs(index, cutoff)?;
            Ok(totals::prune_batch(index, cutoff)? || had_jobs)
        })
        .await
    }
}
