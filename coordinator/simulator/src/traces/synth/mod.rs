//! Workloads generated from the SYNTH files of Hadoop's Scheduler Load Simulator.
//!
//! `json` reads the file, `sample` and `generator` draw the jobs, and this file turns the jobs
//! into a trace.

mod generator;
mod json;
mod sample;

use std::{cell::RefCell, collections::BTreeSet};

use rand::SeedableRng;
use rand_pcg::Pcg64;
use remuda_common::{
    base::{
        error::{UserError, quoted},
        units::{Bytes, Cpus, Gpus},
    },
    job::spec::RoleSpec,
    node::inventory::RACK,
};
use serde::Serialize;

use self::{generator::Queue, json::Object, sample::Weighted};
use crate::traces::{
    model::{MAX_ROWS, Part, Skipped, Stage, Trace, TraceJob},
    nodes::{Sizing, identical_nodes, inventory},
    source::Source,
};

/// The size of a node in Hadoop's simulator.
const NODE_CPUS: Cpus = Cpus::whole(10);
const NODE_MEMORY: Bytes = Bytes::mib(10_240);
const MAX_STREAM_RESTARTS: u64 = 10 * MAX_ROWS as u64;
/// How far below 0 the priority of a task may be put.
const MAX_PRIORITY_RANK: usize = 999;

/// The jobs drawn from a SYNTH file, and the size of its cluster.
#[derive(Debug, PartialEq, Serialize)]
pub struct Workload {
    pub nodes: u64,
    pub racks: u64,
    pub seed: u64,
    pub jobs: Vec<Job>,
    /// The paths of the keys that were ignored. Hadoop ignores them too.
    pub unknown_keys: Vec<String>,
}

/// A generated job, whose tasks start one by one.
#[derive(Debug, PartialEq, Serialize)]
pub struct Job {
    pub name: String,
    pub class: String,
    pub user: String,
    pub queue: String,
    /// `mapreduce`, or `stream` for a job that repeats its tasks until its duration is over.
    #[serde(rename = "type")]
    pub kind: String,
    pub params: serde_json::Value,
    pub submit_ms: u64,
    pub duration_ms: u64,
    pub deadline_ms: Option<u64>,
    pub total_task_time_ms: u64,
    pub tasks: Vec<Task>,
}

/// One task of a generated job.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Task {
    /// Any word. In a `mapreduce` job, `reduce` tasks start after all others have ended.
    #[serde(rename = "type")]
    pub kind: String,
    /// As in YARN, a lower number goes first.
    pub priority: u64,
    /// `GUARANTEED` or `OPPORTUNISTIC`.
    pub execution_type: String,
    pub time_ms: u64,
    pub memory_mb: u64,
    pub vcores: u64,
    pub gpus: Gpus,
}

impl Workload {
    /// Draws the jobs. `seed` replaces the file's seed. The same file and seed always give the
    /// same jobs, though not the ones that Hadoop would draw.
    pub fn generate(source: &Source, seed: Option<u64>) -> Result<Self, UserError> {
        Self::from_text(&source.text, seed).map_err(|error| error.at(&source.name))
    }

    fn from_text(text: &str, seed: Option<u64>) -> Result<Self, UserError> {
        let value = json::parse(text)?;
        let unread = RefCell::new(BTreeSet::new());
        let file = Object::new(String::new(), &value, &unread)?;
        let mut queues = Vec::new();
        for workload in file.objects("workloads")? {
            queues.push((Queue::read(&workload)?, workload.number("workload_weight")?));
        }
        let queues = Weighted::new(&file, "workloads", queues)?;

        // Hadoop's seed is a signed 64-bit integer, which a float cannot hold.
        let integer_seed = file.get("rand_seed").and_then(serde_json::Value::as_i64);
        let seed = match (seed, integer_seed) {
            (Some(seed), _) => seed,
            (None, Some(seed)) => seed.cast_unsigned(),
            (None, None) => file.number("rand_seed")? as u64,
        };
        let job_count = file.number("num_jobs")? as usize;
        if job_count == 0 {
            return Err(file.error("num_jobs", "is missing, or 0"));
        }
        let jobs = draw_jobs(&queues, job_count, seed).ok_or_else(|| {
            UserError::new(format!("the workload has more than {MAX_ROWS} jobs or tasks"))
        })?;

        let nodes = file.number("num_nodes")? as u64;
        let nodes_per_rack = (file.number("nodes_per_rack")? as u64).max(1);
        let racks = (nodes / nodes_per_rack).max(1);
        Ok(Self { nodes, racks, seed, jobs, unknown_keys: unread.take().into_iter().collect() })
    }

    /// Warnings about the file, to be shown to the user.
    pub fn notes(&self) -> Vec<String> {
        let keys = self.unknown_keys.iter();
        keys.map(|key| format!("ignoring the unknown key {}", quoted(key))).collect()
    }

    pub(crate) fn into_trace(self, sizing: &Sizing) -> Result<Trace, UserError> {
        let has_gpus = self.jobs.iter().flat_map(|job| &job.tasks).any(|task| task.gpus.0 > 0);
        let gpus_per_node = if has_gpus { sizing.gpus_per_node() } else { 0 };
        let default_node = inventory(NODE_CPUS, NODE_MEMORY, gpus_per_node, None);
        let nodes = identical_nodes("node", self.nodes as usize, &default_node)?;
        let mut skipped = Skipped::default();
        let mut clusters = sizing.clusters(nodes, &default_node, &mut skipped)?;
        let nodes = clusters.iter_mut().flat_map(|cluster| &mut cluster.nodes);
        for (node, rack) in nodes.zip((0..self.racks).cycle()) {
            node.inventory.labels.insert(RACK.to_owned(), rack.to_string());
        }

        let restarts = self.jobs.iter().map(Job::restarts).fold(0, u64::saturating_add);
        if restarts > MAX_STREAM_RESTARTS {
            return Err(UserError::new("its stream tasks would restart too often")
                .hint("a task's `time` is in milliseconds"));
        }
        let notes = self.notes();
        let mut jobs = Vec::new();
        for job in self.jobs {
            if job.tasks.is_empty() {
                skipped.add("it drew no tasks", None);
            } else {
                jobs.push(job.into_trace_job());
            }
        }
        Ok(Trace { jobs, clusters, skipped, notes })
    }
}

/// Draws and names the jobs, in order of submission.
/// Returns `None` if there would be too many jobs or tasks.
fn draw_jobs(queues: &Weighted<Queue>, count: usize, seed: u64) -> Option<Vec<Job>> {
    if count > MAX_ROWS {
        return None;
    }
    let mut random = Pcg64::seed_from_u64(seed);
    let mut jobs = Vec::new();
    let mut tasks_left = MAX_ROWS;
    for _ in 0..count {
        let queue = queues.draw(&mut random);
        let job = queue.draw(&mut random, tasks_left)?;
        tasks_left -= job.tasks.len();
        jobs.push(job);
    }
    jobs.sort_by_key(|job| job.submit_ms);
    for (number, job) in jobs.iter_mut().enumerate() {
        job.name = format!("{}_{number:06}", job.class);
    }
    Some(jobs)
}

impl Job {
    fn is_stream(&self) -> bool {
        self.kind == "stream"
    }

    /// About how many times this job's tasks will be started again.
    fn restarts(&self) -> u64 {
        if !self.is_stream() {
            return 0;
        }
        let per_task = self.tasks.iter().map(|task| self.duration_ms / task.time_ms.max(1));
        per_task.fold(0, u64::saturating_add)
    }

    fn stage_of(&self, task: &Task) -> Stage {
        if !self.is_stream() && task.kind == "reduce" { Stage::Second } else { Stage::First }
    }

    /// Makes each task a job for the scheduler, because YARN starts tasks one by one.
    fn into_trace_job(self) -> TraceJob {
        let priorities: BTreeSet<(Stage, u64)> =
            self.tasks.iter().map(|task| (self.stage_of(task), task.priority)).collect();
        let mut parts = Vec::new();
        for task in &self.tasks {
            let role = RoleSpec {
                gpus: task.gpus,
                cpus: Some(Cpus::whole(task.vcores)),
                memory: Some(Bytes::mib(task.memory_mb)),
                ..RoleSpec::default()
            };
            let name = format!("{} {}", self.class, task.kind);
            let mut part = Part::new(&name, vec![role], None, task.time_ms);
            part.stage = self.stage_of(task);
            part.spec.opportunistic = task.execution_type == "OPPORTUNISTIC";
            // In remuda a higher priority goes first, so a stage's levels become 0, -1, -2, ...
            let levels_before = priorities.range((part.stage, 0)..(part.stage, task.priority));
            part.spec.priority = -(levels_before.take(MAX_PRIORITY_RANK).count() as i32);
            parts.push(part);
        }
        TraceJob {
            parts,
            submit_ms: self.submit_ms.cast_signed(),
            deadline_ms: self.deadline_ms.map(u64::cast_signed),
            repeats_for_ms: self.is_stream().then_some(self.duration_ms),
            user: self.user,
            queue: self.queue,
        }
    }
}
