//! The audit log. Changes and refusals each have a stream, so that no flood of the one pushes out the
//! other. SQLite indexes both. A submission's entry comes by way of the journal.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::TryStreamExt;
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter, Outcome},
    base::{ids::UserName, time::Timestamp, units::Bytes},
};
use rusqlite::params;
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::{
    Services,
    history::archive::History,
    journal::{
        append_log::Log,
        envelope::{pack, seal, unseal},
    },
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

const CHANGES: Bytes = Bytes::gib(1);
const REFUSALS: Bytes = Bytes::mib(128);
const COPY_EVERY: Duration = Duration::from_secs(1);
const INDEX_EVERY: Duration = Duration::from_secs(15);
/// The key of records that may be stored twice.
const LATE: &str = "late";
const LATE_RECORDS_KEPT: usize = 256;
const WAITING_ENTRIES: usize = 4096;
const RECORDS_PER_TRANSACTION: u64 = 64;

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS audit (
        refused INTEGER NOT NULL, sequence INTEGER NOT NULL, time INTEGER NOT NULL, who TEXT, entry TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS audit_by_sequence ON audit (refused, sequence);
    CREATE INDEX IF NOT EXISTS audit_by_time ON audit (time);
";

const ADD: &str = "INSERT INTO audit SELECT ?1, ?2, ?3, ?4, ?5
    WHERE NOT (?6 AND EXISTS (SELECT * FROM audit WHERE time = ?3 AND entry = ?5))";

/// The sender is dropped once the entry has been written.
type Waiting = (AuditEntry, oneshot::Sender<()>);

pub(crate) struct Audit {
    streams: [Stream; 2],
    sender: mpsc::Sender<Waiting>,
    indexing: Mutex<()>,
    copying: Mutex<()>,
}

/// A damaged record shows in the log, and hides none that follow.
fn entries_of(sequence: u64, sealed: &[u8]) -> serde_json::Result<Vec<AuditEntry>> {
    let loss = |error| AuditEntry {
        time: SystemTime::now().into(),
        who: None,
        from: "the head".to_owned(),
        action: "read the audit log".to_owned(),
        request: format!("record {sequence}"),
        outcome: Outcome::Failed,
        detail: Some(format!("its entries are lost: {error}")),
    };
    unseal(sealed).map_or_else(|error| Ok(vec![loss(error)]), serde_json::from_slice)
}

impl Audit {
    /// With the task that writes it.
    pub async fn open(
        bus: &Bus,
    ) -> anyhow::Result<(Self, impl Future<Output = anyhow::Result<()>> + use<>)> {
        let open = |name, limit| Stream::open(bus, name, limit, WhenFull::DropOldest);
        let streams = [open("audit", CHANGES).await?, open("refusals", REFUSALS).await?];
        let (sender, receiver) = mpsc::channel(WAITING_ENTRIES);
        Ok((
            Self {
                streams: streams.clone(),
                sender,
                indexing: Mutex::default(),
                copying: Mutex::default(),
            },
            write(streams, receiver),
        ))
    }

    /// Returns once it is on disk or, if JetStream cannot take it yet, in the coordinator's own log.
    pub async fn add(&self, entry: AuditEntry) {
        let (sender, written) = oneshot::channel();
        if self.sender.send((entry, sender)).await.is_ok() {
            drop(written.await);
        }
    }

    /// For what root has done to the head's own files.
    pub async fn add_from_the_head(
        &self,
        time: Timestamp,
        action: &str,
        command: &str,
        detail: String,
    ) {
        let entry = AuditEntry {
            time,
            who: Some(UserName::root().to_string()),
            from: "the head".to_owned(),
            action: action.to_owned(),
            request: command.to_owned(),
            outcome: Outcome::Done,
            detail: Some(detail),
        };
        self.add(entry).await;
    }

    async fn catch_up(&self, history: &History) -> anyhow::Result<()> {
        let _alone = self.indexing.lock().await;
        self.index(history, false).await?;
        self.index(history, true).await
    }

    async fn index(&self, history: &History, refused: bool) -> anyhow::Result<()> {
        let stream = &self.streams[usize::from(refused)];
        let (first, last) = stream.bounds().await?;
        let known = history.with_index(move |index| {
            index.execute(
                "DELETE FROM audit WHERE refused = ? AND sequence < ?",
                params![refused, i64::try_from(first)?],
            )?;
            let query = "SELECT coalesce(max(sequence), 0) FROM audit WHERE refused = ?";
            Ok(index.query_row(query, [refused], |row| row.get::<_, i64>(0))?.unsigned_abs())
        });
        for from in (first.max(known.await? + 1)..=last).step_by(RECORDS_PER_TRANSACTION as usize) {
            let sequences = from..=last.min(from + RECORDS_PER_TRANSACTION - 1);
            let records: Vec<_> = stream.read_keyed(sequences.clone()).try_collect().await?;
            let added = history.with_index(move |index| {
                let transaction = index.transaction()?;
                for (sequence, (key, sealed)) in
                    sequences.zip(records).filter_map(|(at, record)| Some((at, record?)))
                {
                    for entry in entries_of(sequence, &sealed)? {
                        let sequence = i64::try_from(sequence)?;
                        let json = serde_json::to_string(&entry)?;
                        let values = params![
                            refused,
                            sequence,
                            entry.time.millis(),
                            entry.who,
                            json,
                            key == LATE
                        ];
                        transaction.prepare_cached(ADD)?.execute(values)?;
                    }
                }
                Ok(transaction.commit()?)
            });
            added.await?;
        }
        Ok(())
    }

    /// The latest so many, oldest first.
    pub async fn find(
        &self,
        history: &History,
        filter: AuditFilter,
        limit: usize,
    ) -> anyhow::Result<Vec<AuditEntry>> {
        self.catch_up(history).await?;
        let found = history.with_index(move |index| {
            let mut query = index.prepare_cached(
                "SELECT entry FROM audit WHERE time BETWEEN ?1 AND ?2
                 AND (?3 IS NULL OR who = ?3) AND (?4 IS NULL OR refused = ?4)
                 ORDER BY time DESC, rowid DESC LIMIT ?5",
            )?;
            let since = filter.since.map_or(0, Timestamp::millis);
            let until = filter.until.map_or(i64::MAX, Timestamp::millis);
            let values = params![since, until, filter.who, filter.refused, i64::try_from(limit)?];
            let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
            rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect::<anyhow::Result<Vec<_>>>()
        });
        Ok(found.await?.into_iter().rev().collect())
    }
}

pub(crate) async fn copy_submissions(
    Services { audit, leader, .. }: &Services,
) -> anyhow::Result<()> {
    let _alone = audit.copying.lock().await;
    let [changes, _] = &audit.streams;
    let entries = leader.read(|cluster| cluster.registry().audited.clone()).await?;
    let Some(&job) = entries.keys().next_back() else { return Ok(()) };
    let entries = entries.values().map(serde_json::to_string).collect::<Result<_, _>>()?;
    for record in pack(entries, changes.bus.record_room()) {
        changes.add(LATE, seal(record.as_bytes())).await?;
    }
    Ok(leader.mark_audit_copied(job).await?)
}

/// So that a query has little left to index.
pub(crate) async fn index_for_ever(services: Arc<Services>) -> anyhow::Result<()> {
    loop {
        tokio::time::sleep(INDEX_EVERY).await;
        if let Err(error) = services.audit.catch_up(&services.history).await {
            tracing::debug!("the audit log is indexed later: {error:#}");
        }
    }
}

pub(crate) async fn copy_submissions_for_ever(services: Arc<Services>) -> anyhow::Result<()> {
    loop {
        tokio::time::sleep(COPY_EVERY).await;
        if let Err(error) = copy_submissions(&services).await
            && services.leader.trouble().is_none()
        {
            tracing::warn!("cannot copy submissions to the audit log yet: {error:#}");
        }
    }
}

async fn store(stream: &Stream, key: &str, record: &str) -> anyhow::Result<()> {
    stream.bus.require_connection()?;
    stream.add(key, seal(record.as_bytes())).await
}

async fn write(streams: [Stream; 2], mut receiver: mpsc::Receiver<Waiting>) -> anyhow::Result<()> {
    let mut waiting = Vec::new();
    let mut late = VecDeque::<(&Stream, String)>::new();
    loop {
        tokio::select! {
            count = receiver.recv_many(&mut waiting, WAITING_ENTRIES) => if count == 0 { return Ok(()) },
            () = tokio::time::sleep(COPY_EVERY), if !late.is_empty() => {}
        }
        let mut is_failing = false;
        for (stream, refused) in streams.iter().zip([false, true]) {
            let own =
                waiting.iter().filter(|(entry, _)| (entry.outcome == Outcome::Refused) == refused);
            let own =
                own.map(|(entry, _)| serde_json::to_string(entry)).collect::<Result<_, _>>()?;
            for record in pack(own, stream.bus.record_room()) {
                if let Err(error) = store(stream, "all", &record).await {
                    tracing::error!("the audit log lacks these so far ({error}): {record}");
                    late.extend((late.len() < LATE_RECORDS_KEPT).then_some((stream, record)));
                    is_failing = true;
                }
            }
        }
        waiting.clear();
        while let Some((stream, record)) = late.front().filter(|_| !is_failing)
            && store(stream, LATE, record).await.is_ok()
        {
            late.pop_front();
        }
    }
}

#[cfg(test)]
#[test]
fn a_damaged_record_becomes_an_entry_that_says_so() {
    let [entry] = <[_; 1]>::try_from(entries_of(7, b"\x01 not what was stored").unwrap()).unwrap();
    assert_eq!(entry.request, "record 7");
    assert_eq!(entry.detail.unwrap(), "its entries are lost: its checksum is wrong");
}
