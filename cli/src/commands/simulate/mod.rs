//! `simulate`.

mod faults;
pub mod load;
mod replay;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use indicatif::ProgressBar;
use remuda_common::{
    base::{error::UserError, text::counted, units::Seconds},
    policy::Placement,
};
use remuda_simulator::{Packing, Source, synth::Workload};
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::output::{self, Format, or_dash};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replay a trace, or this cluster's history, through the scheduler
    Replay(Box<replay::Args>),
    /// Fill nodes with pods that never end, and say how much of the GPUs gets allocated
    Pack(PackArgs),
    /// Let some nodes fail their starts, and compare host scores with none
    Faults(faults::Args),
    /// Print the jobs that a Hadoop SLS SYNTH file describes
    Generate {
        file: PathBuf,
        /// In place of the file's `rand_seed`
        #[arg(long)]
        seed: Option<u64>,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub struct PackArgs {
    /// Alibaba's node list
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// Alibaba's pod list
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// How many random orders to take the mean of
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: u32,
    /// `least-waste`, `best-fit`, `spread` or `fgd`. Several, with commas, are compared
    #[arg(long, value_delimiter = ',', default_value = "least-waste")]
    placement: Vec<Placement>,
    #[command(flatten)]
    format: Format,
}

/// One policy's figures.
#[derive(Serialize)]
struct Named<T> {
    #[serde(rename = "policy")]
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    preset: Option<replay::Preset>,
    placement: Placement,
    #[serde(flatten)]
    figures: T,
}

/// One policy is an object, and a comparison is an array of them.
fn print<T: Serialize>(
    format: Format,
    results: &[Named<T>],
    for_people: String,
) -> anyhow::Result<()> {
    match results {
        [only] => format.print(only, |_| for_people),
        _ => format.print(&results, |_| for_people),
    }
}

pub fn source(path: &Path) -> Result<Source, UserError> {
    let file = File::open(path)
        .map_err(|error| UserError::new(format!("cannot read {}: {error}", path.display())))?;
    Source::read(&path.display().to_string(), file)
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let history = match &command {
        Command::Replay(args) if let Some(within_s) = args.history => {
            Some(replay::fetch_history(within_s).await?)
        }
        _ => None,
    };
    let work = move || match command {
        Command::Replay(args) => replay::run(&args, history),
        Command::Pack(args) => pack(&args),
        Command::Faults(args) => faults::run(&args),
        Command::Generate { file, seed, format } => {
            generate(&Workload::generate(&source(&file)?, seed)?, format)
        }
    };
    spawn_blocking(work).await?
}

fn generate(workload: &Workload, format: Format) -> anyhow::Result<()> {
    workload.notes().iter().for_each(output::note);
    format.print(workload, |workload| {
        let seconds = |ms: u64| format!("{}s", ms as f64 / 1000.0);
        let rows = workload.jobs.iter().map(|job| {
            let kinds = job.tasks.chunk_by(|a, b| {
                (&a.kind, a.memory_mb, a.vcores, a.gpus) == (&b.kind, b.memory_mb, b.vcores, b.gpus)
            });
            let tasks = kinds.map(|alike| {
                let task = &alike[0];
                let gpus = if task.gpus.0 > 0 {
                    format!(", {}", counted(task.gpus, "GPU"))
                } else {
                    String::new()
                };
                format!(
                    "{} {} ({} MB, {}{gpus})",
                    alike.len(),
                    task.kind,
                    task.memory_mb,
                    counted(task.vcores, "core")
                )
            });
            let submit = seconds(job.submit_ms);
            let deadline = or_dash(job.deadline_ms.map(seconds));
            let total = seconds(job.total_task_time_ms);
            let tasks = output::joined(tasks, "; ");
            [job.name.clone(), job.user.clone(), job.queue.clone(), submit, deadline, total, tasks]
        });
        let table = output::table(
            ["JOB", "USER", "QUEUE", "SUBMIT", "DEADLINE", "TASK TIME", "TASKS"],
            rows,
        );
        let (tasks, time) = workload
            .jobs
            .iter()
            .fold((0, 0), |all, job| (all.0 + job.tasks.len(), all.1 + job.total_task_time_ms));
        let counts = [
            (workload.jobs.len() as u64, "job"),
            (tasks as u64, "task"),
            (workload.nodes, "node"),
            (workload.racks, "rack"),
        ];
        let [jobs, tasks, nodes, racks] = counts.map(|(count, noun)| counted(count, noun));
        format!(
            "{table}\n\n{jobs} with {tasks} and {} of task time, for {nodes} in {racks}",
            seconds(time)
        )
    })
}

fn pack(args: &PackArgs) -> anyhow::Result<()> {
    let packing = Packing::read(&source(&args.nodes)?, &source(&args.pods)?)?;
    if packing.skipped.count() > 0 {
        output::note(&packing.skipped);
    }
    let progress = ProgressBar::new(
        packing.pods_per_seed() * u64::from(args.seeds) * args.placement.len() as u64,
    );
    let results = args.placement.iter().map(|&placement| {
        let figures = packing.run(placement, args.seeds, &|| progress.inc(1))?;
        Ok(Named { name: placement.to_string(), preset: None, placement, figures })
    });
    let results = results.collect::<Result<Vec<_>, UserError>>()?;
    progress.finish_and_clear();
    if let Some(first) = results.first().filter(|first| first.figures.too_large > 0) {
        output::note(format_args!(
            "no node could ever hold {}",
            counted(first.figures.too_large, "pod")
        ));
    }
    let rows = results.iter().map(|Named { name, figures, .. }| {
        [
            name.clone(),
            format!("{:.2}%", figures.allocated_at_100),
            format!("{:.2}%", figures.allocated_at_130),
        ]
    });
    print(args.format, &results, output::table(["PLACEMENT", "ALLOCATED AT 100%", "AT 130%"], rows))
}

fn duration(seconds: f64) -> String {
    if seconds < 10.0 {
        format!("{}s", (seconds * 1000.0).round() / 1000.0)
    } else {
        Seconds(seconds.round() as u64).to_string()
    }
}
