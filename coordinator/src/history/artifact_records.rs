//! Records of the bundles that jobs have brought and left, and their table in the history's index.

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, UserName},
        time::Timestamp,
    },
    job::{bundle::Bundle, state::JobState},
};
use remuda_scheduler::{Attempt, Job, Stop};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::index::{IndexResult, as_key};

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS holdings (
        user TEXT, job INTEGER, record TEXT, PRIMARY KEY (user, job, record)
    ) WITHOUT ROWID;
";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BundleKind {
    Upload,
    Outputs,
    Checkpoint,
    /// Outputs or a checkpoint of a speculative copy that another copy has beaten.
    Superseded,
    /// A task's part of a checkpoint, which waits for the parts of the rest of its gang. History has
    /// none of these.
    Offered,
}

/// A bundle in the store, and the attempt that refers to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub kind: BundleKind,
    /// For an upload, only the job's id in this counts.
    pub from: AttemptId,
    pub bundle: Bundle,
}

/// The end of a job that has files. Its files expire some time after that.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct JobEnd {
    pub job: JobId,
    pub at: Timestamp,
    pub has_succeeded: bool,
    pub retry_of: Option<JobId>,
}

/// One fact that decides which bundles are kept.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ArtifactRecord {
    Holds(Reference),
    Ended(JobEnd),
    /// The attempt has outputs that the store did not take when it ended.
    UnstoredOutputs(AttemptId),
}

/// The records of a job's uploads, of the checkpoints in its own record, and of its end.
pub(crate) fn of_job(job: &Job) -> Vec<ArtifactRecord> {
    let spec = &job.accepted.spec;
    let from = AttemptId { job: job.id, task: 0, number: 0 };
    let mut records = Vec::new();
    for bundle in spec.files.uploads().into_iter().filter_map(|upload| upload.bundle) {
        records.push(ArtifactRecord::Holds(Reference { kind: BundleKind::Upload, from, bundle }));
    }
    for &(from, bundle) in job.results.checkpoints.values() {
        let kind = BundleKind::Checkpoint;
        records.push(ArtifactRecord::Holds(Reference { kind, from, bundle }));
    }
    if let Some(finish) = &job.finish
        && !spec.files.is_empty()
    {
        records.push(ArtifactRecord::Ended(JobEnd {
            job: job.id,
            at: finish.at,
            has_succeeded: job.state() == JobState::Succeeded,
            retry_of: spec.retry_of,
        }));
    }
    records
}

/// The records of the outputs and the checkpoint that an attempt has saved.
pub(crate) fn of_attempt(attempt: &Attempt) -> Vec<ArtifactRecord> {
    let mut records = Vec::new();
    let Some(saved) = &attempt.saved else { return records };
    let is_superseded = attempt.stop == Some(Stop::Superseded);
    if saved.has_unstored_outputs && !is_superseded {
        records.push(ArtifactRecord::UnstoredOutputs(attempt.id));
    }
    for (kind, bundle) in
        [(BundleKind::Outputs, saved.outputs), (BundleKind::Checkpoint, saved.checkpoint)]
    {
        if let Some(bundle) = bundle {
            let kind = if is_superseded { BundleKind::Superseded } else { kind };
            records.push(ArtifactRecord::Holds(Reference { kind, from: attempt.id, bundle }));
        }
    }
    records
}

pub(super) fn add(
    index: &Connection,
    user: &UserName,
    records: Vec<ArtifactRecord>,
) -> IndexResult<()> {
    for record in records {
        let job = match record {
            ArtifactRecord::Holds(reference) => reference.from.job,
            ArtifactRecord::Ended(end) => end.job,
            ArtifactRecord::UnstoredOutputs(attempt) => attempt.job,
        };
        let values = params![user.as_str(), as_key(job), serde_json::to_string(&record)?];
        index.prepare_cached("INSERT OR IGNORE INTO holdings VALUES (?, ?, ?)")?.execute(values)?;
    }
    Ok(())
}

pub(super) fn read(
    index: &Connection,
    user: &UserName,
    only_job: Option<JobId>,
) -> IndexResult<Vec<ArtifactRecord>> {
    let mut query = index
        .prepare_cached("SELECT record FROM holdings WHERE user = ? AND job BETWEEN ? AND ?")?;
    let values =
        params![user.as_str(), only_job.map_or(0, as_key), only_job.map_or(i64::MAX, as_key)];
    let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
}

/// Deletes the records of those of `jobs` that the index no longer has.
pub(super) fn prune(index: &mut Connection, user: &UserName, jobs: &[JobId]) -> IndexResult<()> {
    const DELETE: &str = "DELETE FROM holdings WHERE user = ?1 AND job = ?2
        AND NOT EXISTS (SELECT 1 FROM jobs WHERE id = ?2)";
    let transaction = index.transaction()?;
    for job in jobs {
        transaction.prepare_cached(DELETE)?.execute(params![user.as_str(), as_key(*job)])?;
    }
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_go_once_both_their_files_and_their_job_have() {
        let mut index = Connection::open_in_memory().unwrap();
        index.execute_batch(SCHEMA).unwrap();
        index.execute_batch("CREATE TABLE jobs (id); INSERT INTO jobs VALUES (2)").unwrap();
        let user = "ann".parse().unwrap();
        let record = |id: &str| ArtifactRecord::UnstoredOutputs(id.parse().unwrap());
        add(&index, &user, ["1-0-1", "2-0-1", "3-0-1"].map(record).into()).unwrap();

        prune(&mut index, &user, &[JobId(1), JobId(2)]).unwrap();
        let count = |job| read(&index, &user, Some(JobId(job))).unwrap().len();
        assert_eq!([1, 2, 3].map(count), [0, 1, 1]);
    }
}
