//! Stores the leader's history of usage in a stream, so that charts survive a restart.
//!
//! New points are appended every few seconds. Now and then all points are written again, and the
//! records before those are dropped, so that a start has little to read.

use std::time::Duration;

use backon::Retryable;
use futures_util::TryStreamExt;
use remuda_common::{
    api::monitoring::PoolHistory,
    base::{
        time::Timestamp,
        units::{Bytes, Seconds},
    },
};
use serde::{Deserialize, Serialize};
use tokio::{task::spawn_blocking, time::sleep};

use crate::{
    journal::envelope::{compress, decompress},
    leader::{AttemptPoints, Handle, UsageHistory},
    nats::{
        connection::Bus,
        stream::{Bounds, Stream, WhenFull},
    },
    util::{clock::Clock, retry::backoff},
};

const LIMIT: Bytes = Bytes::mib(256);
const INTERVAL: Duration = Duration::from_secs(5);
/// A point gets its time a little before the leader has it, so each save looks this far back.
const OVERLAP: Seconds = Seconds(1);
const POINTS_PER_RECORD: usize = 1000;
const MAX_RECORD_BYTES: usize = 4 << 20;
/// All points are written again when the stream has this many records, beyond twice what that takes.
const MAX_EXTRA_RECORDS: u64 = 1024;

#[derive(Default, Serialize, Deserialize)]
struct Record {
    pools: Vec<PoolHistory>,
    attempts: Vec<AttemptPoints>,
}

/// The stream of points.
pub(crate) struct Charts(Stream);

impl Charts {
    pub async fn open(bus: &Bus) -> anyhow::Result<Self> {
        Ok(Self(Stream::open(bus, "charts", LIMIT, WhenFull::DropOldest).await?))
    }

    /// Gives the leader the stored points, and then stores its new ones.
    pub async fn run(self, leader: Handle, clock: Clock) -> anyhow::Result<()> {
        let mut since = clock.now() - OVERLAP;
        // After a head has failed, this stream's replicas may be the last to choose a leader.
        let (earlier, mut records) = (|| self.load())
            .retry(backoff(INTERVAL))
            .notify(|error, _| tracing::debug!("earlier charts cannot be read yet: {error:#}"))
            .await?;
        leader.restore_usage_history(earlier).await?;
        let mut records_for_all = 0;
        loop {
            sleep(INTERVAL).await;
            let now = clock.now();
            let saved = if records > MAX_EXTRA_RECORDS + 2 * records_for_all {
                self.save_all(&leader).await.inspect(|count| records_for_all = *count)
            } else {
                self.save(&leader, since).await.map(|count| records + count)
            };
            match saved {
                Ok(count) => {
                    records = count;
                    since = now - OVERLAP;
                }
                Err(error) => tracing::debug!("charts are stored later: {error:#}"),
            }
        }
    }

    /// Returns the stored points, and the number of their records.
    async fn load(&self) -> anyhow::Result<(UsageHistory, u64)> {
        let Bounds { first, last } = self.0.bounds().await?;
        let mut history = UsageHistory::default();
        let mut messages = self.0.read_stored(first..=last);
        while let Some(message) = messages.try_next().await? {
            let replay = move || {
                let json = decompress(&message.payload, MAX_RECORD_BYTES);
                match json.and_then(|json| Ok(serde_json::from_slice::<Record>(&json)?)) {
                    Ok(record) => history.replay(record.pools, record.attempts),
                    Err(error) => tracing::warn!("some points of charts are lost: {error:#}"),
                }
                history
            };
            history = spawn_blocking(replay).await?;
        }
        Ok((history, (last + 1).saturating_sub(first)))
    }

    /// Replaces the stream's records. Returns the number of new ones.
    async fn save_all(&self, leader: &Handle) -> anyhow::Result<u64> {
        let last_old = self.0.bounds().await?.last;
        let count = self.save(leader, Timestamp::from_millis(0)).await?;
        self.0.drop_before(last_old + 1).await?;
        Ok(count)
    }

    /// Appends the points from `since` on. Returns the number of records that this has taken.
    async fn save(&self, leader: &Handle, since: Timestamp) -> anyhow::Result<u64> {
        let mut count = 0;
        let pools =
            leader.read(move |cluster| cluster.usage_history().of_pools(None, since)).await?;
        for PoolHistory { pool, points } in pools {
            for points in points.chunks(POINTS_PER_RECORD) {
                let pools = vec![PoolHistory { pool: pool.clone(), points: points.to_vec() }];
                self.add(Record { pools, ..Record::default() }).await?;
                count += 1;
            }
        }
        let mut after = None;
        loop {
            let attempts = leader.read(move |cluster| {
                cluster.usage_history().of_attempts(after, since, POINTS_PER_RECORD)
            });
            let attempts = attempts.await?;
            let Some(last) = attempts.last() else { return Ok(count) };
            after = Some(last.id);
            self.add(Record { attempts, ..Record::default() }).await?;
            count += 1;
        }
    }

    async fn add(&self, record: Record) -> anyhow::Result<()> {
        self.0.bus.require_connection()?;
        let encode = move || compress(&serde_json::to_vec(&record)?);
        self.0.add("points", spawn_blocking(encode).await??).await
    }
}
