//! The journal and its snapshots, as streams of JetStream.

use std::time::Duration;

use remuda_common::base::units::Bytes;
use tokio::sync::watch;

use super::{
    JournalError, append_log::AppendLog, envelope::refuse_newer, record::RECORD_KEY,
    snapshots::Snapshots,
};
use crate::nats::{
    connection::Bus,
    stream::{Bounds, Stream, WhenFull},
};

const JOURNAL: &str = "journal";
pub(crate) const SNAPSHOTS: &str = "snapshots";
const JOURNAL_LIMIT: Bytes = Bytes::gib(2);
const SNAPSHOTS_LIMIT: Bytes = Bytes::gib(3);
/// A server that is cut off from the others goes on leading its streams for up to 20 s.
const MAX_REPLICA_LAG: Duration = Duration::from_secs(30);

/// Whether no coordinator has ever written to this store. It changes nothing.
pub(crate) async fn is_blank(bus: &Bus) -> Result<bool, JournalError> {
    let Some(stream) = Stream::existing(bus, JOURNAL).await? else { return Ok(true) };
    // Each leader begins with a record, so the last record shows whether a newer release has led.
    if let Some(last) = stream.last_of(RECORD_KEY).await? {
        refuse_newer("the journal", &last).map_err(JournalError::NewerFormat)?;
    }
    Ok(stream.bounds().await?.last == 0)
}

pub(crate) async fn open_journal(bus: &Bus) -> anyhow::Result<Stream> {
    Stream::open(bus, JOURNAL, JOURNAL_LIMIT, WhenFull::Refuse).await
}

impl Snapshots<Stream> {
    pub async fn open(bus: &Bus) -> anyhow::Result<Self> {
        let journal = open_journal(bus).await?;
        let log = Stream::open(bus, SNAPSHOTS, SNAPSHOTS_LIMIT, WhenFull::Refuse).await?;
        Ok(Self { log, journal })
    }
}

impl AppendLog for Stream {
    fn name(&self) -> &'static str {
        Stream::name(self)
    }

    fn record_room(&self) -> usize {
        self.bus.record_room()
    }

    fn max_lag(&self) -> Duration {
        if self.bus.replicas() > 1 { MAX_REPLICA_LAG } else { Duration::ZERO }
    }

    fn trouble(&self) -> &watch::Sender<Option<String>> {
        Stream::trouble(self)
    }

    async fn bounds(&self) -> anyhow::Result<Bounds> {
        Stream::bounds(self).await
    }

    async fn get(&self, sequence: u64) -> anyhow::Result<Option<bytes::Bytes>> {
        Stream::get(self, sequence).await
    }

    async fn next_of(&self, key: &str, from: u64) -> anyhow::Result<Option<(u64, bytes::Bytes)>> {
        Stream::next_of(self, key, from).await
    }

    async fn drop_before(&self, sequence: u64) -> anyhow::Result<()> {
        Stream::drop_before(self, sequence).await
    }

    async fn offer(
        &self,
        key: &str,
        after: u64,
        payload: bytes::Bytes,
    ) -> anyhow::Result<Option<u64>> {
        Stream::offer(self, key, after, payload).await
    }

    async fn switch_replica(&self) -> anyhow::Result<()> {
        Stream::switch_replica(self).await
    }
}
