//! Finds finished jobs and tasks for Slurm's commands, which select them by the time of their end.

use remuda_common::{
    api::slurm::{JobQuery, Row},
    base::{ids::JobId, time::Timestamp},
};
use remuda_scheduler::{Attempt, Job};
use rusqlite::{Connection, params};

use super::index::{IndexResult, as_key};

/// Times are stored in a form that sorts as text.
pub(super) const SCHEMA: &str =
    "CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (json_extract(job, '$.finish.at'), user);";

/// Up to `limit` jobs that have ended since `since`, each passed through `describe`. Names are compared
/// in lower case, so the caller must check them again.
pub(super) fn ended_jobs<T>(
    index: &Connection,
    query: &JobQuery,
    since: Timestamp,
    limit: usize,
    describe: impl Fn(&Job) -> T,
) -> IndexResult<Vec<T>> {
    let source = if query.ids.is_empty() {
        "jobs INDEXED BY jobs_by_end WHERE ?1 = '[]'"
    } else {
        "jobs NOT INDEXED WHERE id IN (SELECT value FROM json_each(?1))"
    };
    let mut statement = index.prepare_cached(&format!(
        "SELECT job FROM {source} AND json_extract(job, '$.finish.at') >= ?2
            AND (?3 = '[]' OR user IN (SELECT value FROM json_each(?3)))
            AND (?4 = '[]' OR name IN (SELECT value FROM json_each(?4)))
         LIMIT ?5"
    ))?;
    let ids: Vec<_> = query.ids.iter().map(|id| as_key(id.job)).collect();
    let names: Vec<_> = query.names.iter().map(|name| name.to_lowercase()).collect();
    let values = params![
        serde_json::to_string(&ids)?,
        since.to_string(),
        serde_json::to_string(&query.users)?,
        serde_json::to_string(&names)?,
        i64::try_from(limit)?
    ];
    let rows = statement.query_map(values, |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(describe(&serde_json::from_str(&json?)?))).collect()
}

/// The rows of up to `limit` tasks of an array that have run to their end since `since`.
pub(super) fn ended_tasks(
    index: &Connection,
    job: JobId,
    (first, last): (u32, u32),
    since: Timestamp,
    limit: usize,
) -> IndexResult<Vec<Row>> {
    let mut statement = index.prepare_cached(
        "SELECT attempt, until_ms FROM spent INDEXED BY spent_by_task
         WHERE job = ? AND task BETWEEN ? AND ? AND until_ms >= ?",
    )?;
    let mut found = statement.query(params![as_key(job), first, last, since.millis()])?;
    let mut rows = Vec::new();
    while rows.len() < limit
        && let Some(record) = found.next()?
    {
        let attempt: Attempt = serde_json::from_str(&record.get::<_, String>(0)?)?;
        rows.extend(attempt.final_slurm_row(Timestamp::from_millis(record.get(1)?)));
    }
    Ok(rows)
}
