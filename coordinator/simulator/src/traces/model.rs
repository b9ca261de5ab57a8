//! A workload and the cluster that it runs on, whichever file it came from.

use std::{collections::BTreeMap, fmt};

use remuda_common::{
    base::{ids::NodeName, text::counted, units::Seconds},
    job::spec::{JobSpec, RoleSpec},
    node::inventory::Inventory,
};
use serde::Serialize;

/// Jobs, or the tasks of a generated workload.
pub(crate) const MAX_ROWS: usize = 2_000_000;

pub struct Trace {
    pub(crate) jobs: Vec<TraceJob>,
    pub(crate) pools: Vec<Pool>,
    pub skipped: Skipped,
    /// What was assumed.
    pub notes: Vec<String>,
}

impl Trace {
    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }
}

pub(crate) type Machine = (NodeName, Inventory);

/// Nodes with a scheduler of their own.
pub(crate) struct Pool {
    /// With this, it serves only the jobs of that queue.
    pub queue: Option<String>,
    pub machines: Vec<Machine>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TraceJob {
    pub user: String,
    pub queue: String,
    pub submit_ms: i64,
    pub deadline_ms: Option<i64>,
    /// Each is one job to the scheduler.
    pub parts: Vec<Part>,
    /// For so long after its first start, a part that ends is run again.
    pub repeats_for_ms: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Part {
    pub spec: JobSpec,
    pub run_ms: u64,
    /// It is submitted when all parts that are not late have ended.
    pub is_late: bool,
}

impl Part {
    pub fn new(
        name: &str,
        mut roles: Vec<RoleSpec>,
        time_limit: Option<Seconds>,
        run_ms: u64,
    ) -> Self {
        for role in roles.iter_mut() {
            role.command = vec!["run".to_owned()];
        }
        let name = remuda_common::base::error::excerpt(name, 100);
        let name = if name.is_empty() { "job".to_owned() } else { name };
        let spec = JobSpec { name, time_limit, grace: Seconds(0), roles, ..JobSpec::default() };
        Self { spec, run_ms, is_late: false }
    }
}

impl TraceJob {
    pub fn single(user: &str, queue: &str, submit_ms: i64, part: Part) -> Self {
        let named = |name: &str| if name.is_empty() { "-" } else { name }.to_owned();
        Self {
            user: named(user),
            queue: named(queue),
            submit_ms,
            deadline_ms: None,
            parts: vec![part],
            repeats_for_ms: None,
        }
    }
}

/// Rows that could not be used, by reason.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct Skipped(BTreeMap<String, Rows>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
struct Rows {
    rows: u64,
    /// Null where the rows came from no file.
    first_line: Option<u64>,
}

impl Skipped {
    pub(crate) fn add(&mut self, reason: &str, line: Option<u64>) {
        self.0.entry(reason.to_owned()).or_insert(Rows { rows: 0, first_line: line }).rows += 1;
    }

    pub fn count(&self) -> u64 {
        self.0.values().map(|of_reason| of_reason.rows).sum()
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} skipped", counted(self.count(), "row"))?;
        for (reason, Rows { rows, first_line }) in &self.0 {
            write!(f, "\n  {rows}: {reason}")?;
            first_line.iter().try_for_each(|line| write!(f, " (first on line {line})"))?;
        }
        Ok(())
    }
}
