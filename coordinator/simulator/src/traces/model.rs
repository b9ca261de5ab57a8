//! A workload and the cluster that it runs on, in the same form for every file format.

use std::{collections::BTreeMap, fmt};

use remuda_common::{
    base::{
        error::{UserError, excerpt},
        ids::NodeName,
        text::counted,
        units::Seconds,
    },
    job::spec::{JobSpec, RoleSpec},
    node::inventory::Inventory,
};
use serde::Serialize;

/// The limit on the jobs of a trace, and on the tasks of a generated workload.
pub(crate) const MAX_ROWS: usize = 2_000_000;
const MAX_NAME_LENGTH: usize = 100;

/// Jobs to replay, and the nodes to replay them on.
pub struct Trace {
    /// The jobs, in order of submission.
    pub(crate) jobs: Vec<TraceJob>,
    pub(crate) clusters: Vec<VirtualCluster>,
    pub skipped: Skipped,
    /// Assumptions that the reader made, to be shown to the user.
    pub notes: Vec<String>,
}

impl Trace {
    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    pub name: NodeName,
    pub inventory: Inventory,
}

/// Nodes that have a scheduler to themselves. Most traces have only one such cluster.
pub(crate) struct VirtualCluster {
    /// The one queue whose jobs run here, or `None` if all jobs do.
    pub queue: Option<String>,
    pub nodes: Vec<Node>,
}

impl VirtualCluster {
    pub fn for_all_queues(nodes: Vec<Node>) -> Self {
        Self { queue: None, nodes }
    }
}

/// A job as the trace counts jobs.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TraceJob {
    pub user: String,
    pub queue: String,
    pub submit_ms: i64,
    pub deadline_ms: Option<i64>,
    /// The scheduler sees each part as a job. Only SYNTH jobs have more than one part.
    pub parts: Vec<Part>,
    /// Until this long after the job's first start, a part that ends is submitted again.
    pub repeats_for_ms: Option<u64>,
}

impl TraceJob {
    /// A job of one part. An empty user or queue is shown as `-`.
    pub fn single(user: &str, queue: &str, submit_ms: i64, part: Part) -> Self {
        let or_dash = |name: &str| if name.is_empty() { "-" } else { name }.to_owned();
        Self {
            user: or_dash(user),
            queue: or_dash(queue),
            submit_ms,
            deadline_ms: None,
            parts: vec![part],
            repeats_for_ms: None,
        }
    }
}

/// One submission to the scheduler, and how long it runs once started.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Part {
    pub spec: JobSpec,
    pub run_ms: u64,
    pub stage: Stage,
}

/// When a part is submitted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// When its job arrives.
    First,
    /// When all parts of the first stage have ended, as for the reduce tasks of MapReduce.
    Second,
}

impl Part {
    pub fn new(name: &str, roles: Vec<RoleSpec>, time_limit: Option<Seconds>, run_ms: u64) -> Self {
        let spec = JobSpec { time_limit, ..job_spec(name, roles) };
        Self { spec, run_ms, stage: Stage::First }
    }
}

/// A valid job with these roles. It has a dummy command, and stops with no grace period.
pub(crate) fn job_spec(name: &str, mut roles: Vec<RoleSpec>) -> JobSpec {
    for role in &mut roles {
        role.command = vec!["run".to_owned()];
    }
    let name = excerpt(name, MAX_NAME_LENGTH);
    let name = if name.is_empty() { "job".to_owned() } else { name };
    JobSpec { name, grace: Seconds(0), roles, ..JobSpec::default() }
}

/// Counts of the rows that could not be used, by reason.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct Skipped(BTreeMap<String, SkippedRows>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
struct SkippedRows {
    rows: u64,
    /// `None` if the rows did not come from a file.
    first_line: Option<u64>,
}

impl Skipped {
    pub(crate) fn add(&mut self, reason: &str, line: Option<u64>) {
        let none_yet = SkippedRows { rows: 0, first_line: line };
        self.0.entry(reason.to_owned()).or_insert(none_yet).rows += 1;
    }

    pub fn count(&self) -> u64 {
        self.0.values().map(|skipped| skipped.rows).sum()
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} skipped", counted(self.count(), "row"))?;
        for (reason, SkippedRows { rows, first_line }) in &self.0 {
            write!(f, "\n  {rows}: {reason}")?;
            if let Some(line) = first_line {
                write!(f, " (first on line {line})")?;
            }
        }
        Ok(())
    }
}

pub(crate) fn too_many_rows(file: &str) -> UserError {
    UserError::new(format!("{file} has more than {MAX_ROWS} rows"))
        .hint("cut it to a shorter period")
}

/// Fails if no row was usable, and says why the rows were skipped.
pub(crate) fn require_rows<T>(file: &str, rows: &[T], skipped: &Skipped) -> Result<(), UserError> {
    if !rows.is_empty() {
        Ok(())
    } else if skipped.count() == 0 {
        Err(UserError::new(format!("{file} has no rows")))
    } else {
        Err(UserError::new(format!("{file} has no usable row: {skipped}")))
    }
}
