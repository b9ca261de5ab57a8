//! The SQLite index of the history's stream. Everything here blocks.

use std::{
    collections::BTreeMap,
    fs, io,
    num::TryFromIntError,
    path::{Path, PathBuf},
};

use remuda_client::files::directory_of;
use remuda_common::base::{
    error::UserError,
    ids::{ClusterId, JobId, UserName},
    time::Timestamp,
};
use remuda_scheduler::Job;
use rusqlite::{Connection, ErrorCode, params};

use super::{accounting, artifact_records, audit, entry::Entry, search, slurm, totals};
use crate::journal::envelope::{newer_format, unseal};

const FORMAT: u32 = 1;
const JOBS_PER_PRUNE: usize = 256;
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

#[derive(Debug, thiserror::Error)]
pub(super) enum IndexError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A number is too large for SQLite.
    #[error(transparent)]
    Range(#[from] TryFromIntError),
    /// A stored user or class name is not a valid one.
    #[error(transparent)]
    InvalidName(UserError),
    /// A newer release has written the index.
    #[error(transparent)]
    NewerFormat(UserError),
}

impl IndexError {
    /// Whether the file is damaged, so that building it again would help.
    pub fn is_corruption(&self) -> bool {
        let Self::Sqlite(error) = self else { return false };
        matches!(
            error.sqlite_error_code(),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        )
    }
}

pub(super) type IndexResult<T> = Result<T, IndexError>;

/// How far the index has read the stream.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    /// The sequence of the last record that has been indexed.
    pub sequence: u64,
    /// The ordinal of the last entry that has been indexed.
    pub ordinal: u64,
    /// The number of records that were found damaged or missing.
    pub lost: u64,
}

/// A job's id as an SQLite integer.
pub(super) fn as_key(id: JobId) -> i64 {
    id.0.try_into().unwrap_or(i64::MAX)
}

/// Each incarnation has its own index, since a restore replaces the stream.
pub(crate) fn index_file(state_dir: &Path, cluster: &ClusterId, incarnation: u32) -> PathBuf {
    state_dir.join(format!("history-{cluster}-{incarnation}.sqlite"))
}

/// Opens an index, or starts an empty one if the file is damaged. Deletes the indexes of other
/// incarnations.
pub(super) fn open_or_rebuild(file: &Path) -> IndexResult<Connection> {
    remove_indexes(directory_of(file), Some(file))?;
    match open(file) {
        Err(error) if error.is_corruption() => {
            tracing::warn!("{} is damaged, so it is built afresh", file.display());
            remove_indexes(directory_of(file), None)?;
            open(file)
        }
        outcome => outcome,
    }
}

fn open(file: &Path) -> IndexResult<Connection> {
    let index = Connection::open(file)?;
    let format: u32 = index.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    if format > FORMAT {
        return Err(IndexError::NewerFormat(newer_format("it", format, FORMAT)));
    }
    let schemas = [
        SCHEMA,
        search::SCHEMA,
        slurm::SCHEMA,
        accounting::SCHEMA,
        totals::SCHEMA,
        artifact_records::SCHEMA,
        audit::SCHEMA,
    ];
    index.execute_batch(&schemas.concat())?;
    index.pragma_update(None, "user_version", FORMAT)?;
    Ok(index)
}

/// Deletes every index but `keep`, with its write-ahead log.
fn remove_indexes(directory: &Path, keep: Option<&Path>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let is_index =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"history-"));
        if is_index && keep != Some(&path.with_extension("sqlite")) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

pub(super) fn progress(index: &Connection) -> IndexResult<Progress> {
    let progress = index.query_row("SELECT sequence, ordinal, lost FROM progress", [], |row| {
        let column = |number| row.get(number).map(i64::unsigned_abs);
        Ok(Progress { sequence: column(0)?, ordinal: column(1)?, lost: column(2)? })
    });
    Ok(progress?)
}

/// Jobs with an id above `after`, in order, each passed through `summarise`.
pub(super) fn jobs<T>(
    index: &Connection,
    user: Option<&UserName>,
    after: JobId,
    limit: usize,
    summarise: fn(Job) -> T,
) -> IndexResult<Vec<T>> {
    let of_user = if user.is_some() { "user = ?1" } else { "?1 IS NULL" };
    let query = format!("SELECT job FROM jobs WHERE {of_user} AND id > ?2 ORDER BY id LIMIT ?3");
    let mut query = index.prepare_cached(&query)?;
    let values = params![user.map(UserName::as_str), as_key(after), i64::try_from(limit)?];
    let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(summarise(serde_json::from_str(&json?)?))).collect()
}

/// Deletes some of the jobs that finished before `cutoff`. Returns whether there were any.
pub(super) fn prune_jobs(index: &mut Connection, cutoff: Timestamp) -> IndexResult<bool> {
    let summarise = |job: Job| {
        (job.id, job.accepted.spec.name.to_lowercase(), job.finish.map(|finish| finish.at))
    };
    let mut oldest = jobs(index, None, JobId(0), JOBS_PER_PRUNE, summarise)?;
    oldest.retain(|(_, _, finished_at)| finished_at.is_some_and(|at| at < cutoff));
    let transaction = index.transaction()?;
    for (id, name, _) in &oldest {
        transaction.prepare_cached("DELETE FROM jobs WHERE id = ?")?.execute([as_key(*id)])?;
        search::remove(&transaction, *id, name)?;
    }
    transaction.commit()?;
    Ok(!oldest.is_empty())
}

/// Indexes one record of the stream. `sealed` is `None` if the stream lacks that record.
pub(super) fn add_record(
    index: &mut Connection,
    sequence: u64,
    sealed: Option<&[u8]>,
) -> IndexResult<()> {
    let sequence = i64::try_from(sequence)?;
    let Some(Ok(content)) = sealed.map(unseal) else {
        tracing::error!(
            "record {sequence} of the history is damaged or missing, and its finished jobs are lost"
        );
        index.execute("UPDATE progress SET sequence = ?, lost = lost + 1", [sequence])?;
        return Ok(());
    };
    let entries: Vec<Entry> = serde_json::from_slice(content)?;
    let last_ordinal = i64::try_from(entries.last().map_or(0, Entry::ordinal))?;
    let transaction = index.transaction()?;
    for entry in entries {
        add_entry(&transaction, entry)?;
    }
    let previous_ordinal =
        transaction.query_row("SELECT ordinal FROM progress", [], |row| row.get(0))?;
    accounting::roll_up(&transaction, previous_ordinal)?;
    transaction
        .execute("UPDATE progress SET sequence = ?, ordinal = ?", [sequence, last_ordinal])?;
    Ok(transaction.commit()?)
}

fn add_entry(index: &Connection, entry: Entry) -> IndexResult<()> {
    match entry {
        Entry::Job(job) => add_job(index, &job),
        Entry::WideJob(mut job, ids) => {
            let ended = accounting::attempts(index, job.id, 0..=u32::MAX)?;
            let mut ended: BTreeMap<_, _> =
                ended.into_iter().map(|attempt| (attempt.id, attempt)).collect();
            for attempt in ids.iter().filter_map(|id| ended.remove(id)) {
                job.regain(attempt);
            }
            add_job(index, &job)
        }
        Entry::Usage(record) => {
            accounting::add(index, &record)?;
            if let Some(user) = &record.consumer.user
                && let Some(attempt) = &record.attempt
            {
                artifact_records::add(index, user, artifact_records::of_attempt(attempt))?;
            }
            Ok(())
        }
    }
}

fn add_job(index: &Connection, job: &Job) -> IndexResult<()> {
    artifact_records::add(index, &job.accepted.user.name, artifact_records::of_job(job))?;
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

#[cfg(test)]
mod tests {
    use remuda_common::{
        base::{
            time::Timestamp,
            units::{Bytes, Cpus},
        },
        job::{
            ending::Exit,
            spec::{Accepted, Identity, JobSpec, RoleSpec},
        },
        node::inventory::Inventory,
        protocol::agent::{Ended, Observed},
    };
    use remuda_scheduler::{Input, Scheduler, Settings, State};

    use super::*;
    use crate::journal::envelope::{pack, seal};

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
        let attempts =
            attempts.map(|assignment| (assignment.id, Observed::Ended(failure.clone()))).collect();
        scheduler.handle(now, Input::Report { node, attempts });
        scheduler.advance(now);

        let room = 8192;
        let mut index = open(":memory:".as_ref()).unwrap();
        let job = scheduler.state().job(id).unwrap();
        assert!(serde_json::to_vec(job).unwrap().len() > room);
        let entries = Entry::oldest_of(scheduler.state(), usize::MAX)
            .into_iter()
            .map(|entry| entry.encode(room).unwrap());
        for (record, sequence) in pack(entries.collect(), room).iter().zip(1..) {
            assert!(record.len() <= room);
            add_record(&mut index, sequence, Some(&seal(record.as_bytes()))).unwrap();
        }
        let stored: String = index.query_row("SELECT job FROM jobs", [], |row| row.get(0)).unwrap();
        assert_eq!(serde_json::from_str::<Job>(&stored).unwrap(), *job);
    }
}
