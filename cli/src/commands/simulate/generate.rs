//! `simulate generate`: prints the jobs that a SYNTH file describes.

use std::path::PathBuf;

use remuda_common::base::text::counted;
use remuda_simulator::synth::{Job, Task, Workload};

use super::source;
use crate::output::{self, Format, or_dash};

#[derive(clap::Args)]
pub struct Args {
    /// A Hadoop SLS SYNTH file
    file: PathBuf,
    /// Use this random seed instead of the file's `rand_seed`
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    format: Format,
}

fn seconds(milliseconds: u64) -> String {
    format!("{}s", milliseconds as f64 / 1000.0)
}

fn have_same_shape(a: &Task, b: &Task) -> bool {
    a.kind == b.kind && a.memory_mb == b.memory_mb && a.vcores == b.vcores && a.gpus == b.gpus
}

/// Describes tasks that have the same shape, as in "4 map (2048 MB, 2 cores)".
fn describe_tasks(tasks: &[Task]) -> String {
    let task = &tasks[0];
    let mut size = format!("{} MB, {}", task.memory_mb, counted(task.vcores, "core"));
    if task.gpus.0 > 0 {
        size += &format!(", {}", counted(task.gpus, "GPU"));
    }
    format!("{} {} ({size})", tasks.len(), task.kind)
}

fn job_row(job: &Job) -> [String; 7] {
    [
        job.name.clone(),
        job.user.clone(),
        job.queue.clone(),
        seconds(job.submit_ms),
        or_dash(job.deadline_ms.map(seconds)),
        seconds(job.total_task_time_ms),
        output::joined(job.tasks.chunk_by(have_same_shape).map(describe_tasks), "; "),
    ]
}

fn describe(workload: &Workload) -> String {
    let header = ["JOB", "USER", "QUEUE", "SUBMIT", "DEADLINE", "TASK TIME", "TASKS"];
    let table = output::table(header, workload.jobs.iter().map(job_row));
    let task_count: usize = workload.jobs.iter().map(|job| job.tasks.len()).sum();
    let task_time = seconds(workload.jobs.iter().map(|job| job.total_task_time_ms).sum());
    let jobs = counted(workload.jobs.len(), "job");
    let tasks = counted(task_count, "task");
    let nodes = counted(workload.nodes, "node");
    let racks = counted(workload.racks, "rack");
    format!("{table}\n\n{jobs} with {tasks} and {task_time} of task time, for {nodes} in {racks}")
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let workload = Workload::generate(&source(&args.file)?, args.seed)?;
    output::notes(workload.notes());
    args.format.print(&workload, describe)
}
