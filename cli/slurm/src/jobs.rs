//! The jobs that a command selects, with one [`Entry`] for each line that it may print.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use nix::unistd::User;
use remuda_client::{Client, routes};
use remuda_common::{
    api::slurm::{
        Details, JobListing, JobQuery, MAX_ROWS, Row, Run, Size, SlurmJob, SlurmState, Tasks,
    },
    base::{
        ids::{JobId, NodeName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{array::Array, slurm::SlurmId},
};

use crate::{
    failure::{Failure, Outcome},
    frontend::Frontend,
    options::Options,
    text::{self, Unit},
};

/// For how long `squeue` and `scontrol` still know a job that has ended. This is Slurm's default.
pub const MIN_JOB_AGE: Seconds = Seconds(300);
pub const LOAD_JOBS_ERROR: &str = "slurm_load_jobs error: ";

/// Each state that remuda's jobs can have, with Slurm's short code for it.
const STATE_CODES: [(SlurmState, &str); 11] = [
    (SlurmState::Pending, "PD"),
    (SlurmState::Configuring, "CF"),
    (SlurmState::Running, "R"),
    (SlurmState::Completing, "CG"),
    (SlurmState::Completed, "CD"),
    (SlurmState::Cancelled, "CA"),
    (SlurmState::Failed, "F"),
    (SlurmState::Timeout, "TO"),
    (SlurmState::NodeFail, "NF"),
    (SlurmState::Preempted, "PR"),
    (SlurmState::OutOfMemory, "OOM"),
];
/// Slurm's other states and their codes. A filter may name them, and then selects nothing.
const OTHER_STATES: &str = "SUSPENDED S BOOT_FAIL BF DEADLINE DL RESIZING RS RESV_DEL_HOLD RD REQUEUED RQ \
    REQUEUE_FED RF REQUEUE_HOLD RH REVOKED RV SIGNALING SI SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST";

pub fn state_code(state: SlurmState) -> &'static str {
    STATE_CODES.iter().find(|(other, _)| *other == state).map_or("", |(_, code)| code)
}

/// Reads states by their names or codes. It fails with the first word that is neither.
pub fn read_states<'a>(words: &[&'a str]) -> Result<Vec<SlurmState>, &'a str> {
    let mut states = Vec::new();
    for word in words {
        let is_named = |(state, code): &&(SlurmState, &str)| {
            code.eq_ignore_ascii_case(word) || state.to_string().eq_ignore_ascii_case(word)
        };
        match STATE_CODES.iter().find(is_named) {
            Some((state, _)) => states.push(*state),
            None if word.eq_ignore_ascii_case("all") => states.extend(SlurmState::ALL),
            None if OTHER_STATES.split(' ').any(|other| other.eq_ignore_ascii_case(word)) => {}
            None => return Err(word),
        }
    }
    Ok(states)
}

/// Reads `12`, `12_3`, `12_[1-3,7]` or `12_*`. Returns the job, and its tasks if any are named.
pub fn read_id(text: &str) -> Option<(JobId, Option<Array>)> {
    let (job, tasks) = text.split_once('_').unwrap_or((text, "*"));
    let job = JobId(job.parse().ok().filter(|id| *id > 0)?);
    let list = match tasks.strip_prefix('[') {
        _ if tasks == "*" => return Some((job, None)),
        Some(rest) => rest.strip_suffix(']')?,
        None if tasks.bytes().all(|byte| byte.is_ascii_digit()) => tasks,
        None => return None,
    };
    Some((job, Some(list.parse().ok()?)))
}

/// The jobs and tasks that a command line names.
#[derive(Default)]
pub struct Named {
    /// `None` for a whole job.
    pub jobs: BTreeMap<JobId, Option<Vec<Array>>>,
}

impl Named {
    /// Fails with the first word that is no id.
    pub fn read<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Self, &'a str> {
        let mut named = Self::default();
        for word in words {
            let (job, tasks) = read_id(word).ok_or(word)?;
            named.add(job, tasks);
        }
        Ok(named)
    }

    fn add(&mut self, job: JobId, tasks: Option<Array>) {
        let earlier = self.jobs.entry(job).or_insert(Some(Vec::new()));
        match (earlier.as_mut(), tasks) {
            (Some(earlier), Some(tasks)) => earlier.push(tasks),
            _ => *earlier = None,
        }
    }

    /// The ids to ask for. The coordinator answers with all tasks between those that it is asked for.
    pub fn ids(&self) -> Vec<SlurmId> {
        let mut ids = Vec::new();
        for (&job, tasks) in &self.jobs {
            let bounds = || tasks.iter().flatten().map(Array::bounds);
            ids.push(SlurmId { job, task: bounds().map(|(lowest, _)| lowest).min() });
            ids.extend(bounds().map(|(_, highest)| SlurmId { job, task: Some(highest) }).max());
        }
        ids
    }

    /// Learns from a listing which plain numbers were those of arrays' tasks.
    pub fn resolve(&mut self, listing: &JobListing) {
        for (asked, resolved) in self.ids().into_iter().zip(&listing.ids) {
            if asked != *resolved {
                self.jobs.remove(&asked.job);
                self.add(resolved.job, Array::of(resolved.task, None));
            }
        }
    }

    /// The part of a row that is named. If nothing is named, that is the whole row.
    fn part_of(&self, job: JobId, tasks: &Tasks) -> Vec<Tasks> {
        let Some(Some(named)) = self.jobs.get(&job) else { return vec![tasks.clone()] };
        match tasks {
            Tasks::One(task) if named.iter().any(|array| array.contains(*task)) => {
                vec![tasks.clone()]
            }
            Tasks::Whole | Tasks::One(_) => Vec::new(),
            Tasks::Several(waiting) => {
                let all = named.iter().flat_map(|array| array.indexes_from(0));
                let mut indexes: Vec<_> = all.filter(|task| waiting.contains(*task)).collect();
                indexes.sort_unstable();
                indexes.dedup();
                indexes.into_iter().map(Tasks::One).collect()
            }
        }
    }
}

/// A job, or some tasks of an array.
#[derive(Clone)]
pub struct Entry {
    pub job: Arc<SlurmJob>,
    pub row: Row,
    pub now: Timestamp,
    pub unit: Unit,
}

impl Entry {
    pub fn id(&self) -> SlurmId {
        let task = match self.row.tasks {
            Tasks::One(task) => Some(task),
            Tasks::Whole | Tasks::Several(_) => None,
        };
        SlurmId { job: self.job.id, task }
    }

    /// `12`, `12_3` or `12_[4-9]`.
    pub fn written_id(&self) -> String {
        match &self.row.tasks {
            Tasks::Several(tasks) => format!("{}_[{}]", self.job.id, text::indexes(tasks)),
            Tasks::Whole | Tasks::One(_) => self.id().to_string(),
        }
    }

    /// A key by which entries sort as their ids do.
    pub fn position(&self) -> (JobId, u32) {
        match &self.row.tasks {
            Tasks::Whole => (self.job.id, 0),
            Tasks::One(task) => (self.job.id, *task),
            Tasks::Several(tasks) => (self.job.id, tasks.bounds().0),
        }
    }

    pub fn run(&self) -> Option<&Run> {
        self.row.run.as_deref()
    }

    pub fn details(&self) -> Option<&Details> {
        self.job.details.as_deref()
    }

    /// What it has been given or, until then, what it asks for.
    pub fn size(&self) -> Size {
        self.run().map_or(self.job.request, |run| run.size)
    }

    pub fn nodes(&self) -> &[NodeName] {
        self.run().map_or(&[], |run| &run.nodes)
    }

    pub fn node_list(&self) -> String {
        text::host_list(self.nodes().iter().map(NodeName::as_str))
    }

    /// A job that has ended without a run starts and ends at one moment, as in Slurm.
    pub fn started_at(&self) -> Option<Timestamp> {
        self.run().map(|run| run.started_at).or(self.ended_at())
    }

    pub fn ended_at(&self) -> Option<Timestamp> {
        self.row.end.as_ref().map(|end| end.at)
    }

    pub fn eligible_at(&self) -> Timestamp {
        self.job.begin.map_or(self.job.submitted_at, |begin| begin.max(self.job.submitted_at))
    }

    pub fn elapsed(&self) -> Seconds {
        let until = self.ended_at().unwrap_or(self.now);
        Seconds(self.started_at().map_or(0, |start| until.since(start).as_secs()))
    }

    /// Whether it is on one of these nodes, or none are given.
    pub fn is_on(&self, nodes: &[NodeName]) -> bool {
        nodes.is_empty() || self.nodes().iter().any(|node| nodes.contains(node))
    }
}

/// Filters that several commands have. An empty list selects all.
pub struct Filter<'a> {
    pub partitions: Vec<&'a str>,
    pub accounts: Vec<&'a str>,
    pub qos: Vec<&'a str>,
    pub reservations: Vec<&'a str>,
    pub nodes: Vec<NodeName>,
}

impl<'a> Filter<'a> {
    pub fn of(options: &'a Options) -> Outcome<Self> {
        Ok(Self {
            partitions: options.list("partition"),
            accounts: options.list("account"),
            qos: options.list("qos"),
            reservations: options.list("reservation"),
            nodes: options.nodes("nodelist")?,
        })
    }

    pub fn selects(&self, entry: &Entry) -> bool {
        let has = |wanted: &[&str], value: &str| wanted.is_empty() || wanted.contains(&value);
        let job = &entry.job;
        has(&self.partitions, &job.partition)
            && has(&self.accounts, &job.account)
            && has(&self.qos, &job.qos)
            && has(&self.reservations, &text::or(job.booking, ""))
            && entry.is_on(&self.nodes)
    }

    pub fn is_empty(&self) -> bool {
        let lists = [&self.partitions, &self.accounts, &self.qos, &self.reservations];
        lists.iter().all(|list| list.is_empty()) && self.nodes.is_empty()
    }
}

/// The time since which jobs that have ended are still in the queue's listings.
pub fn lately() -> Timestamp {
    Timestamp::from(SystemTime::now()) - MIN_JOB_AGE
}

/// `error_prefix` is what the command writes before the cause of a failed query.
pub fn connect(frontend: &impl Frontend, error_prefix: &str) -> Outcome<Client> {
    frontend.client().map_err(|error| Failure::of_query(error_prefix, error))
}

/// Asks for the jobs that `query` and `named` select, by id.
pub async fn load(
    client: &Client,
    query: JobQuery,
    named: &mut Named,
    error_prefix: &str,
) -> Outcome<Vec<Entry>> {
    let query = JobQuery { ids: named.ids(), ..query };
    let listing = client.call(routes::slurm::list_jobs(&query)).await;
    let listing = listing.map_err(|error| Failure::of_query(error_prefix, error))?;
    // A person who has never used remuda has no jobs. A name that this machine lacks too is mistyped.
    let is_mistyped = |user: &&UserName| matches!(User::from_name(user.as_str()), Ok(None));
    if let Some(user) = listing.unknown_users.iter().find(is_mistyped) {
        return Err(Failure::new(format!("error: Invalid user: {user}")));
    }
    named.resolve(&listing);
    let mut entries = Vec::new();
    for mut job in listing.jobs {
        let rows = std::mem::take(&mut job.rows);
        let job = Arc::new(job);
        for row in rows {
            for tasks in named.part_of(job.id, &row.tasks) {
                let row = Row { tasks, ..row.clone() };
                entries.push(Entry {
                    job: job.clone(),
                    row,
                    now: listing.now,
                    unit: Unit::Fitting,
                });
            }
        }
    }
    Ok(entries)
}

/// Gives each waiting task of an array an entry of its own. Returns `None` if that would be too many.
pub fn one_for_each_task(entries: Vec<Entry>) -> Option<Vec<Entry>> {
    let mut expanded = Vec::new();
    for entry in entries {
        let Tasks::Several(tasks) = &entry.row.tasks else {
            expanded.push(entry);
            continue;
        };
        if expanded.len() + tasks.count() as usize > MAX_ROWS {
            return None;
        }
        for task in tasks.indexes_from(0) {
            let row = Row { tasks: Tasks::One(task), ..entry.row.clone() };
            expanded.push(Entry { row, ..entry.clone() });
        }
    }
    Some(expanded)
}
