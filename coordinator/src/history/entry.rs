//! The entries of the history's stream.

use std::sync::Arc;

use remuda_common::base::ids::AttemptId;
use remuda_scheduler::{Job, State, UsageRecord};
use serde::{Deserialize, Serialize};

/// One finished thing. A record of the stream is a JSON array of these.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Entry {
    Job(Box<Job>),
    /// A job that is too large for a record. It only names its attempts, each of which has come
    /// before it in an entry of its own.
    WideJob(Box<Job>, Vec<AttemptId>),
    /// An attempt or a booking that has ended.
    #[serde(rename = "spent")]
    Usage(Box<UsageRecord>),
}

impl Entry {
    /// The oldest entries that the leader still holds, in order.
    pub fn oldest_of(state: &State, limit: usize) -> Vec<Self> {
        let jobs = state.finished_jobs().take(limit).map(|job| Self::Job(job.clone().into()));
        let usage = state.spent().take(limit).map(|record| Self::Usage(record.clone().into()));
        let mut entries: Vec<_> = jobs.chain(usage).collect();
        entries.sort_by_key(Self::ordinal);
        entries.truncate(limit);
        entries
    }

    /// The entry's place in the order in which things have finished.
    pub fn ordinal(&self) -> u64 {
        match self {
            Self::Job(job) | Self::WideJob(job, _) => {
                job.finish.as_ref().map_or(0, |finish| finish.ordinal)
            }
            Self::Usage(record) => record.ordinal,
        }
    }

    /// The entry as JSON, for a record that holds `room` bytes.
    pub fn encode(mut self, room: usize) -> serde_json::Result<String> {
        if let Self::Job(job) = &mut self {
            // A job that ended before its variables were sealed has these in clear, and they are
            // often secrets. The names stay, for `retry --current-env`.
            for value in Arc::make_mut(&mut job.accepted).inherited_env.values_mut() {
                value.clear();
            }
        }
        let json = serde_json::to_string(&self)?;
        match self {
            Self::Job(mut job) if json.len() > room => {
                let attempts = job.shed_attempts();
                serde_json::to_string(&Self::WideJob(job, attempts))
            }
            _ => Ok(json),
        }
    }
}
