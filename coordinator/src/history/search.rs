//! Finds jobs, the newest first, among those that the leader has and in the history's index.

use remuda_common::{
    api::{jobs::JobSummary, portal::JobSearch},
    base::ids::{ClassName, JobId, UserName},
};
use remuda_scheduler::Job;
use rusqlite::{Connection, params};

use super::index::{IndexResult, as_key};

/// The trigram index finds any part of a name that has at least this many characters. A shorter
/// part is found by a scan, which soon has enough matches.
const TRIGRAM: usize = 3;

pub(crate) const SCHEMA: &str = "
    CREATE INDEX IF NOT EXISTS jobs_by_class ON jobs (class, id);
    CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (state, id);
    CREATE INDEX IF NOT EXISTS jobs_by_user_and_state ON jobs (user, state, id);
    CREATE VIRTUAL TABLE IF NOT EXISTS job_names USING fts5 (
        text, content = '', columnsize = 0, tokenize = 'trigram case_sensitive 1');
";

pub(super) fn add(index: &Connection, job: JobId, name: &str) -> IndexResult<()> {
    let mut insert = index.prepare_cached("INSERT INTO job_names (rowid, text) VALUES (?, ?)")?;
    insert.execute(params![as_key(job), name])?;
    Ok(())
}

/// `name` must be what [`add`] was given, because the table keeps no copy of it.
pub(super) fn remove(index: &Connection, job: JobId, name: &str) -> IndexResult<()> {
    let delete = "INSERT INTO job_names (job_names, rowid, text) VALUES ('delete', ?, ?)";
    index.prepare_cached(delete)?.execute(params![as_key(job), name])?;
    Ok(())
}

/// Whether a job that the leader holds passes the filters.
pub(crate) fn matches(search: &JobSearch, job: &Job) -> bool {
    let spec = &job.accepted.spec;
    search.user.as_ref().is_none_or(|user| *user == job.accepted.user.name)
        && search.class.as_ref().is_none_or(|class| Some(class) == spec.class.as_ref())
        && (!search.is_unfinished || job.finish.is_none())
        && search.state.is_none_or(|state| state == job.state())
        && (search.text.is_empty() || spec.name.to_lowercase().contains(&search.text))
}

/// The archived jobs that pass the filters, the newest first.
pub(super) fn in_history(search: &JobSearch, index: &Connection) -> IndexResult<Vec<JobSummary>> {
    if search.is_unfinished || search.state.is_some_and(|state| !state.is_final()) {
        return Ok(Vec::new());
    }
    let (source, order, text) = if search.text.chars().count() >= TRIGRAM {
        (
            "job_names CROSS JOIN jobs ON id = job_names.rowid WHERE job_names MATCH ?1",
            "job_names.rowid",
            format!("\"{}\"", search.text.replace('"', "\"\"")),
        )
    } else {
        ("jobs WHERE instr(name, ?1)", "id", search.text.clone())
    };
    // SQLite uses no index for a term that may or may not apply.
    let term = |is_given: bool, column: &str, number: u8| {
        if is_given { format!("{column} = ?{number}") } else { format!("?{number} IS NULL") }
    };
    let mut query = index.prepare_cached(&format!(
            "SELECT job FROM {source} AND {} AND {} AND {} AND {order} < ?5 ORDER BY {order} DESC LIMIT ?6",
            term(search.user.is_some(), "user", 2),
            term(search.class.is_some(), "class", 3),
            term(search.state.is_some(), "state", 4),
        ))?;
    let user = search.user.as_ref().map(UserName::as_str);
    let class = search.class.as_ref().map(ClassName::as_str);
    let state = search.state.map(|state| state.to_string());
    let values = params![text, user, class, state, as_key(search.end()), search.limit];
    let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(serde_json::from_str::<Job>(&json?)?.summary())).collect()
}
