//! Finds jobs, the newest first, among those that the leader has and in the history's index.

use remuda_common::{
    api::jobs::JobSummary,
    base::ids::{ClassName, JobId, UserName},
    job::state::JobState,
};
use remuda_scheduler::Job;
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use crate::history::archive::as_key;

/// A trigram index finds any part of a name that is at least so long. A shorter one soon matches.
const TRIGRAM: usize = 3;

pub(crate) const SCHEMA: &str = "
    CREATE INDEX IF NOT EXISTS jobs_by_class ON jobs (class, id);
    CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (state, id);
    CREATE INDEX IF NOT EXISTS jobs_by_user_and_state ON jobs (user, state, id);
    CREATE VIRTUAL TABLE IF NOT EXISTS job_names USING fts5 (
        text, content = '', columnsize = 0, tokenize = 'trigram case_sensitive 1');
";

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct JobSearch {
    pub user: Option<UserName>,
    pub class: Option<ClassName>,
    pub state: Option<JobState>,
    pub is_unfinished: bool,
    /// A part of its name, in lower case.
    pub text: String,
    pub before: Option<JobId>,
    pub limit: u8,
}

pub(crate) fn add(index: &Connection, job: JobId, name: &str) -> anyhow::Result<()> {
    let mut insert = index.prepare_cached("INSERT INTO job_names (rowid, text) VALUES (?, ?)")?;
    Ok(insert.execute(params![as_key(job), name]).map(drop)?)
}

impl JobSearch {
    pub fn end(&self) -> JobId {
        self.before.unwrap_or(JobId(u64::MAX))
    }

    pub fn takes(&self, job: &Job) -> bool {
        let spec = &job.accepted.spec;
        self.user.as_ref().is_none_or(|user| *user == job.accepted.user.name)
            && self.class.as_ref().is_none_or(|class| Some(class) == spec.class.as_ref())
            && (!self.is_unfinished || job.finish.is_none())
            && self.state.is_none_or(|state| state == job.state())
            && (self.text.is_empty() || spec.name.to_lowercase().contains(&self.text))
    }

    pub fn in_history(&self, index: &Connection) -> anyhow::Result<Vec<JobSummary>> {
        if self.is_unfinished || self.state.is_some_and(|state| !state.is_final()) {
            return Ok(Vec::new());
        }
        let (source, order, text) = if self.text.chars().count() >= TRIGRAM {
            (
                "job_names CROSS JOIN jobs ON id = job_names.rowid WHERE job_names MATCH ?1",
                "job_names.rowid",
                format!("\"{}\"", self.text.replace('"', "\"\"")),
            )
        } else {
            ("jobs WHERE instr(name, ?1)", "id", self.text.clone())
        };
        // SQLite uses no index for a term that may or may not apply.
        let term = |is_given: bool, column: &str, number: u8| {
            if is_given { format!("{column} = ?{number}") } else { format!("?{number} IS NULL") }
        };
        let mut query = index.prepare_cached(&format!(
            "SELECT job FROM {source} AND {} AND {} AND {} AND {order} < ?5 ORDER BY {order} DESC LIMIT ?6",
            term(self.user.is_some(), "user", 2),
            term(self.class.is_some(), "class", 3),
            term(self.state.is_some(), "state", 4),
        ))?;
        let user = self.user.as_ref().map(UserName::as_str);
        let class = self.class.as_ref().map(ClassName::as_str);
        let state = self.state.map(|state| state.to_string());
        let values = params![text, user, class, state, as_key(self.end()), self.limit];
        let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
        rows.map(|json| Ok(serde_json::from_str::<Job>(&json?)?.summary())).collect()
    }
}
