//! Finished jobs, attempts and bookings. They are copied, in order, to a stream, and SQLite
//! indexes that stream. An index that is deleted is built again from what the stream still has.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use futures_util::TryStreamExt;
use remuda_client::{files::directory_of, lock};
use remuda_common::base::{
    ids::{AttemptId, ClusterId, JobId, UserName},
    units::Bytes,
};
use remuda_scheduler::{Job, State, UsageRecord};
use rusqlite::{Connection, ErrorCode, params};
use serde::{Deserialize, Serialize};

use crate::{
    artifacts::references,
    history::{accounting, audit, search},
    journal::{
        append_log::Log,
        envelope::{newer_format, pack, seal, unseal},
    },
    leader::Handle,
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

const LIMIT: Bytes = Bytes::gib(2);
const ENTRIES_PER_COPY: usize = 1024;
/// Each copy is synced, and the journal must not queue behind many of them.
const GATHER_FOR: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);

const INDEX_FORMAT: u32 = 1;
const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS jobs (
        id INTEGER PRIMARY KEY, user TEXT NOT NULL, class TEXT NOT NULL, state TEXT NOT NULL, name TEXT NOT NULL,
        job TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS jobs_by_user ON jobs (user, id);
    CREATE TABLE IF NOT EXISTS progress (sequence INTEGER NOT NULL, ordinal INTEGER NOT NULL, lost INTEGER NOT NULL);
    INSERT INTO progress SELECT 0, 0, 0 WHERE NOT EXISTS (SELECT * FROM progress);
";

/// How far the index has read the stream, and the ordinal of the last entry there.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    sequence: u64,
    pub ordinal: u64,
    /// How many records it has found damaged or missing.
    pub lost: u64,
}

pub(crate) struct History {
    stream: Stream,
    pub file: PathBuf,
    index: Arc<Mutex<Connection>>,
    /// While a backup holds this, no job moves from the leader to history.
    pub moving: tokio::sync::Mutex<()>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Job(Box<Job>),
    /// Too large for a record, so it names its attempts, which have each come before it.
    WideJob(Box<Job>, Vec<AttemptId>),
    Spent(Box<UsageRecord>),
}

impl Entry {
    fn ordinal(&self) -> u64 {
        match self {
            Self::Job(job) | Self::WideJob(job, _) => {
                job.finish.as_ref().map_or(0, |finish| finish.ordinal)
            }
            Self::Spent(spent) => spent.ordinal,
        }
    }

    fn encode(mut self, room: usize) -> serde_json::Result<String> {
        if let Self::Job(job) = &mut self {
            // They are often secrets. The names tell a retry what to inherit.
            Arc::make_mut(&mut job.accepted).inherited_env.values_mut().for_each(String::clear);
        }
        match (serde_json::to_string(&self)?, self) {
            (json, Self::Job(mut job)) if json.len() > room => {
                let attempts = job.shed_attempts();
                serde_json::to_string(&Self::WideJob(job, attempts))
            }
            (json, _) => Ok(json),
        }
    }

    fn oldest_of(state: &State) -> Vec<Self> {
        let jobs =
            state.finished_jobs().take(ENTRIES_PER_COPY).map(|job| Self::Job(job.clone().into()));
        let spent =
            state.spent().take(ENTRIES_PER_COPY).map(|spent| Self::Spent(spent.clone().into()));
        let mut entries: Vec<_> = jobs.chain(spent).collect();
        entries.sort_by_key(Self::ordinal);
        entries.truncate(ENTRIES_PER_COPY);
        entries
    }
}

pub(crate) fn as_key(id: JobId) -> i64 {
    id.0.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn index_file(state_dir: &Path, cluster: &ClusterId, incarnation: u32) -> PathBuf {
    state_dir.join(format!("history-{cluster}-{incarnation}.sqlite"))
}

fn open_index(file: &Path) -> anyhow::Result<Connection> {
    let index = Connection::open(file)?;
    let format: u32 = index.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    if format > INDEX_FORMAT {
        return Err(newer_format("it", format, INDEX_FORMAT).into());
    }
    index.execute_batch(
        &[SCHEMA, search::SCHEMA, accounting::SCHEMA, references::SCHEMA, audit::SCHEMA].concat(),
    )?;
    index.pragma_update(None, "user_version", INDEX_FORMAT)?;
    Ok(index)
}

fn is_corrupt(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// With their write-ahead logs.
fn remove_indexes(beside: &Path, is_meant: impl Fn(&Path) -> bool) -> io::Result<()> {
    for entry in fs::read_dir(directory_of(beside))? {
        let path = entry?.path();
        let is_index =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"history-"));
        if is_index && is_meant(&path.with_extension("sqlite")) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

impl History {
    /// It is still to catch up.
    pub async fn open(bus: &Bus, file: PathBuf) -> anyhow::Result<Self> {
        let stream = Stream::open(bus, "history", LIMIT, WhenFull::DropOldest).await?;
        let path = file.clone();
        let open = tokio::task::spawn_blocking(move || {
            remove_indexes(&path, |other| other != path)?;
            open_index(&path).or_else(|error| {
                anyhow::ensure!(is_corrupt(&error), error);
                tracing::warn!("{} is damaged, so it is built afresh", path.display());
                remove_indexes(&path, |_| true)?;
                open_index(&path)
            })
        });
        let index = open.await?.with_context(|| format!("cannot open {}", file.display()))?;
        Ok(Self { stream, file, index: Arc::new(Mutex::new(index)), moving: Default::default() })
    }

    pub async fn with_index<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let index = self.index.clone();
        let work = move || work(&mut lock(&index));
        tokio::task::spawn_blocking(work).await?.map_err(|error| {
            if is_corrupt(&error) {
                error.context(format!(
                    "delete {} and restart the coordinator, which builds it afresh",
                    self.file.display()
                ))
            } else {
                error
            }
        })
    }

    pub async fn job(&self, id: JobId) -> anyhow::Result<Option<Job>> {
        let next = self.jobs(None, JobId(id.0.saturating_sub(1)), 1, |job| job).await?;
        Ok(next.into_iter().find(|job| job.id == id))
    }

    /// Jobs with an id above `after`, in order, each cut down by `keep`.
    pub async fn jobs<T: Send + 'static>(
        &self,
        user: Option<UserName>,
        after: JobId,
        limit: usize,
        keep: fn(Job) -> T,
    ) -> anyhow::Result<Vec<T>> {
        self.with_index(move |index| {
            let whose = if user.is_some() { "user = ?1" } else { "?1 IS NULL" };
            let query =
                format!("SELECT job FROM jobs WHERE {whose} AND id > ?2 ORDER BY id LIMIT ?3");
            let mut query = index.prepare_cached(&query)?;
            let values =
                params![user.as_ref().map(UserName::as_str), as_key(after), i64::try_from(limit)?];
            let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
            rows.map(|json| Ok(keep(serde_json::from_str(&json?)?))).collect()
        })
        .await
    }

    pub async fn progress(&self) -> anyhow::Result<Progress> {
        let read = |row: &rusqlite::Row<'_>| {
            let [sequence, ordinal, lost] =
                [row.get(0)?, row.get(1)?, row.get(2)?].map(i64::unsigned_abs);
            Ok(Progress { sequence, ordinal, lost })
        };
        self.with_index(move |index| Ok(index.query_row("SELECT * FROM progress", [], read)?)).await
    }

    /// No decision rests on history, so damage there is counted and shown, and stops nothing.
    pub async fn catch_up(&self) -> anyhow::Result<Progress> {
        let known = self.progress().await?;
        let (first, last) = self.stream.bounds().await?;
        let mut records = self.stream.scan(first.max(known.sequence + 1)..=last);
        while let Some((sequence, sealed)) = records.try_next().await? {
            self.with_index(move |index| add_record(index, sequence, sealed.as_deref())).await?;
        }
        self.progress().await
    }

    /// Moves finished jobs out of the leader's state, for ever.
    pub async fn archive(&self, leader: &Handle) -> anyhow::Result<()> {
        loop {
            match self.archive_some(leader).await {
                Ok(0) => leader.history_due().await,
                Ok(ENTRIES_PER_COPY) => {}
                Ok(_) => tokio::time::sleep(GATHER_FOR).await,
                Err(error) => {
                    if leader.trouble().is_none() {
                        tracing::warn!("cannot copy finished jobs to history yet: {error:#}");
                    }
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    async fn archive_some(&self, leader: &Handle) -> anyhow::Result<usize> {
        let _alone = self.moving.lock().await;
        let mut entries =
            leader.read(|cluster| Entry::oldest_of(cluster.scheduler().state())).await?;
        let count = entries.len();
        if count == 0 {
            return Ok(0);
        }
        // After a restart the journal brings back jobs that were copied already.
        let Progress { mut sequence, ordinal: copied, .. } = self.catch_up().await?;
        entries.retain(|entry| entry.ordinal() > copied);
        let room = self.stream.bus.record_room();
        let encoded = entries.into_iter().map(|entry| entry.encode(room));
        for record in pack(encoded.collect::<Result<_, _>>()?, room) {
            sequence = self.stream.append("jobs", sequence, seal(record.as_bytes())).await?;
        }
        let indexed = self.catch_up().await?.ordinal;
        leader.forget_finished(indexed).await?;
        Ok(count)
    }
}

fn add_job(index: &Connection, job: &Job) -> anyhow::Result<()> {
    references::add(index, &job.accepted.user.name, references::of_job(job))?;
    let name = job.accepted.spec.name.to_lowercase();
    let class = job.class();
    let values = params![
        as_key(job.id),
        job.accepted.user.name.as_str(),
        class.as_str(),
        job.state().to_string(),
        name,
        serde_json::to_string(job)?
    ];
    index
        .prepare_cached("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)")?
        .execute(values)?;
    search::add(index, job.id, &name)
}

fn add_record(index: &mut Connection, sequence: u64, sealed: Option<&[u8]>) -> anyhow::Result<()> {
    let Some(content) = sealed.and_then(|sealed| unseal(sealed).ok()) else {
        tracing::error!(
            "record {sequence} of the history is damaged or missing, and its finished jobs are lost"
        );
        index.execute(
            "UPDATE progress SET sequence = ?, lost = lost + 1",
            [i64::try_from(sequence)?],
        )?;
        return Ok(());
    };
    let entries: Vec<Entry> = serde_json::from_slice(content)?;
    let ordinal = entries.last().map_or(0, Entry::ordinal);
    let transaction = index.transaction()?;
    for entry in entries {
        match entry {
            Entry::Job(job) => add_job(&transaction, &job)?,
            Entry::WideJob(mut job, ids) => {
                let ended = accounting::attempts(&transaction, job.id, 0..=u32::MAX)?;
                let mut ended: BTreeMap<_, _> = ended.into_iter().map(|it| (it.id, it)).collect();
                for it in ids.iter().filter_map(|id| ended.remove(id)) {
                    job.regain(it);
                }
                add_job(&transaction, &job)?;
            }
            Entry::Spent(spent) => {
                accounting::add(&transaction, &spent)?;
                if let Some((user, attempt)) =
                    spent.consumer.user.as_ref().zip(spent.attempt.as_ref())
                {
                    references::add(&transaction, user, references::of_attempt(attempt))?;
                }
            }
        }
    }
    let known = transaction.query_row("SELECT ordinal FROM progress", [], |row| row.get(0))?;
    accounting::roll_up(&transaction, known)?;
    let values = [i64::try_from(sequence)?, i64::try_from(ordinal)?];
    transaction.execute("UPDATE progress SET sequence = ?, ordinal = ?", values)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use remuda_common::{
        base::{time::Timestamp, units::Cpus},
        job::{
            ending::Exit,
            spec::{Accepted, Identity, JobSpec, RoleSpec},
        },
        node::inventory::Inventory,
        protocol::agent::{Ended, Observed},
    };
    use remuda_scheduler::{Input, Scheduler, Settings};

    use super::*;

    #[test]
    fn a_job_that_has_outgrown_a_record_comes_back_whole() {
        let now = Timestamp::from_millis(0);
        let node = "a".parse().unwrap();
        let mut scheduler = Scheduler::new(now, Settings::default(), State::default());
        let inventory =
            Inventory { cpus: Cpus::whole(64), memory: Bytes::gib(512), ..Inventory::default() };
        scheduler.handle(now, Input::Heartbeat { node: Clone::clone(&node), inventory });
        let role = RoleSpec {
            command: vec!["true".into()],
            replicas: 20,
            cpus: Some(Cpus(100)),
            memory: Some(Bytes::gib(1)),
            ..RoleSpec::default()
        };
        let spec = JobSpec { name: "wide".to_owned(), roles: vec![role], ..JobSpec::default() };
        let user = Identity { name: "ada".parse().unwrap(), uid: 1000, gid: 1000, home: None };
        let accepted = Accepted::new(user, spec);
        let id = scheduler.submit(now, accepted, false).unwrap();
        scheduler.advance(now);
        let failure =
            Ended::without_running(Exit::CannotStart { detail: "x".repeat(400), next_try: None });
        let attempts = scheduler.assignments(&node).into_iter();
        let attempts = attempts.map(|it| (it.id, Observed::Ended(failure.clone()))).collect();
        scheduler.handle(now, Input::Report { node, attempts });
        scheduler.advance(now);

        let room = 8192;
        let mut index = open_index(":memory:".as_ref()).unwrap();
        let job = scheduler.state().job(id).unwrap();
        assert!(serde_json::to_vec(job).unwrap().len() > room);
        let entries =
            Entry::oldest_of(scheduler.state()).into_iter().map(|it| it.encode(room).unwrap());
        for (record, sequence) in pack(entries.collect(), room).iter().zip(1..) {
            assert!(record.len() <= room);
            add_record(&mut index, sequence, Some(&seal(record.as_bytes()))).unwrap();
        }
        let stored: String = index.query_row("SELECT job FROM jobs", [], |row| row.get(0)).unwrap();
        assert_eq!(serde_json::from_str::<Job>(&stored).unwrap(), *job);
    }
}
