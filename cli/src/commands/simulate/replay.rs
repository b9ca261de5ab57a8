//! `simulate replay`: replays a trace under one or more policies, and compares the results.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use clap::ValueEnum;
use indicatif::ProgressBar;
use remuda_client::routes;
use remuda_common::{
    api::{
        jobs::{HistoryQuery, PastJob},
        nodes::{GpuView, NodeView},
    },
    base::{
        error::UserError,
        hostlist,
        ids::NodeName,
        text::counted,
        units::{Bytes, Cpus, Seconds},
    },
    policy::{Placement, Policy},
};
use remuda_simulator::{
    Accuracy, Metrics, Nodes, PredictionErrors, ReplayOptions, Sizing, Trace, Waits,
};
use serde::Serialize;

use super::{Named, duration, print, source};
use crate::{
    client,
    local::files,
    output::{self, Format, or_dash},
};

/// How many queues or users a table of waits lists.
const GROUPS_SHOWN: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    /// The policy that a new cluster has
    Default,
    /// In order of arrival, with no backfill
    Fifo,
    /// Shortest first, knowing each run time, with no backfill
    Sjf,
    /// In order of arrival, with backfill around the first blocked job
    Easy,
}

impl From<Preset> for ReplayOptions {
    fn from(preset: Preset) -> Self {
        match preset {
            Preset::Default => Self::default(),
            Preset::Fifo => Self::fifo(),
            Preset::Sjf => Self::sjf(),
            Preset::Easy => Self::easy(),
        }
    }
}

fn name_of(value: impl ValueEnum) -> String {
    or_dash(value.to_possible_value().as_ref().map(clap::builder::PossibleValue::get_name))
}

#[derive(clap::Args)]
pub struct Args {
    /// The trace: SYNTH JSON, SWF, the output of `sacct --parsable2`, a Helios job CSV or Alibaba's pod list. It may be gzipped
    #[arg(required_unless_present = "history")]
    trace: Option<PathBuf>,
    /// Instead of a trace, replay this cluster's jobs from a recent period, such as `30d`
    #[arg(long, value_name = "DURATION", conflicts_with_all = ["trace", "seed"])]
    pub history: Option<Seconds>,
    /// A built-in policy. To compare several, separate them with commas
    #[arg(long, value_delimiter = ',')]
    preset: Vec<Preset>,
    /// A policy file. Each job gets the class that is named after its queue. Repeat the flag to compare several files, along with any presets
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// How often jobs save their work. Without this, a preempted job starts over
    #[arg(long, value_name = "DURATION")]
    checkpoint_every: Option<Seconds>,
    /// Override the policy's placement rule with `least-waste`, `best-fit`, `spread` or `fgd`. To compare several, separate them with commas
    #[arg(long, value_delimiter = ',')]
    placement: Vec<Placement>,
    /// The number of nodes, or a file that lists the nodes or the virtual clusters
    #[arg(long, value_name = "N|FILE")]
    nodes: Option<String>,
    /// The GPUs of each node
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<u64>,
    /// The CPUs of each node
    #[arg(long, value_name = "N")]
    cpus_per_node: Option<Cpus>,
    /// The memory of each node
    #[arg(long, value_name = "SIZE")]
    memory_per_node: Option<Bytes>,
    /// Add this many copies of the node with the most GPUs
    #[arg(long, value_name = "N")]
    add_nodes: Option<u32>,
    /// With --add-nodes, copy this node instead
    #[arg(long, value_name = "NODE", requires = "add_nodes")]
    like: Option<NodeName>,
    /// Leave these nodes out, such as `gpu[01-02]`
    #[arg(long, value_name = "NODES")]
    remove_nodes: Option<String>,
    /// Use this random seed instead of a SYNTH file's `rand_seed`
    #[arg(long)]
    seed: Option<u64>,
    /// Write charts of utilisation, queue length and waits to this SVG file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// A cluster's finished jobs, and the hardware to replay them on.
pub struct History {
    jobs: Vec<PastJob>,
    nodes: Vec<NodeView>,
    gpus: Vec<GpuView>,
}

/// Fetches the jobs that were submitted within a period before now.
pub async fn fetch_history(period: Seconds) -> anyhow::Result<History> {
    let client = client::from_login()?;
    let mut jobs: Vec<PastJob> = Vec::new();
    loop {
        let query = HistoryQuery { within_s: period, after: jobs.last().map(|job| job.id.0) };
        let page = client.call(routes::job_history(&query)).await?;
        if page.is_empty() {
            break;
        }
        jobs.extend(page);
    }
    let nodes = client.call(routes::list_nodes()).await?;
    let gpus = client.call(routes::list_gpus()).await?;
    Ok(History { jobs, nodes, gpus })
}

/// One policy to replay the trace under.
struct Variant {
    name: String,
    preset: Option<Preset>,
    options: ReplayOptions,
}

fn file_name(path: &Path) -> String {
    or_dash(path.file_name().map(std::ffi::OsStr::display))
}

impl Args {
    fn sizing(&self) -> Result<Sizing, UserError> {
        let nodes = match &self.nodes {
            None => None,
            Some(text) if let Ok(count) = text.parse() => Some(Nodes::Count(count)),
            Some(path) => {
                Some(Nodes::List(source(path.as_ref()).map_err(|error| error.at("--nodes"))?))
            }
        };
        Ok(Sizing {
            nodes,
            gpus_per_node: self.gpus_per_node,
            cpus_per_node: self.cpus_per_node,
            memory_per_node: self.memory_per_node,
            add_nodes: self.add_nodes.unwrap_or(0),
            like: self.like.clone(),
            remove_nodes: hostlist::expand(self.remove_nodes.as_deref().unwrap_or_default())?,
        })
    }

    fn read_trace(&self, history: Option<History>) -> Result<Trace, UserError> {
        let sizing = self.sizing()?;
        if let Some(History { jobs, nodes, gpus }) = history {
            return remuda_simulator::from_history(jobs, &nodes, &gpus, &sizing);
        }
        let path = self.trace.clone().unwrap_or_default();
        remuda_simulator::read_trace(&source(&path)?, &sizing, self.seed)
    }

    /// The title of the report.
    fn title(&self) -> String {
        match &self.trace {
            Some(path) => file_name(path),
            None => format!("The last {}", or_dash(self.history)),
        }
    }

    /// Each preset and each policy file, with each placement rule if any are given.
    fn variants(&self) -> Result<Vec<Variant>, UserError> {
        let mut presets = self.preset.clone();
        if presets.is_empty() && self.policy.is_empty() {
            presets.push(Preset::Default);
        }
        let mut variants = Vec::new();
        for preset in presets {
            variants.push(Variant {
                name: name_of(preset),
                preset: Some(preset),
                options: preset.into(),
            });
        }
        for path in &self.policy {
            let options = files::read_policy(path)?.into();
            variants.push(Variant { name: file_name(path), preset: None, options });
        }
        for variant in &mut variants {
            variant.options.checkpoint_every = self.checkpoint_every;
        }
        if self.placement.is_empty() {
            return Ok(variants);
        }

        let mut with_placements = Vec::new();
        for Variant { name, preset, options } in &variants {
            for &placement in &self.placement {
                let policy = Policy { placement, ..options.policy.clone() };
                with_placements.push(Variant {
                    name: format!("{name}/{placement}"),
                    preset: *preset,
                    options: ReplayOptions { policy, ..*options },
                });
            }
        }
        Ok(with_placements)
    }
}

fn create_report(path: &Path) -> Result<File, UserError> {
    File::create(path)
        .map_err(|error| UserError::new(format!("cannot write {}: {error}", path.display())))
}

pub fn run(args: &Args, history: Option<History>) -> anyhow::Result<()> {
    let variants = args.variants()?;
    let trace = args.read_trace(history)?;
    // The report is created first, so that a wrong path does not waste a long replay.
    let report = args.report.as_deref().map(create_report).transpose()?;
    output::notes(&trace.notes);
    if trace.skipped.count() > 0 {
        output::note(&trace.skipped);
    }

    let progress = ProgressBar::new((trace.job_count() * variants.len()) as u64);
    let mut runs = Vec::new();
    let mut results = Vec::new();
    for Variant { name, preset, options } in variants {
        let run = remuda_simulator::replay(&trace, &options, &|| progress.inc(1))?;
        let placement = options.policy.placement;
        results.push(Named { name: name.clone(), preset, placement, figures: run.metrics(&trace) });
        runs.push((name, run));
    }
    progress.finish_and_clear();

    for Named { name, figures, .. } in &results {
        let prefix = if results.len() > 1 { format!("{name}: ") } else { String::new() };
        for remark in remarks(figures)? {
            output::note(format_args!("{prefix}{remark}"));
        }
    }
    let mut tables = vec![
        totals(&results),
        waits(&results, "QUEUE", |metrics| &metrics.by_queue),
        waits(&results, "USER", |metrics| &metrics.by_user),
    ];
    tables.extend(accuracy(&results));
    print(args.format, &results, tables.join("\n\n"))?;
    if let Some(mut file) = report {
        let chart = remuda_simulator::chart(&args.title(), &trace, &runs)?;
        file.write_all(chart.as_bytes()).context("cannot write the report")?;
    }
    Ok(())
}

/// What a reader must know to interpret one policy's figures. Fails if no job ran at all.
fn remarks(figures: &Metrics) -> Result<Vec<String>, UserError> {
    let first = or_dash(figures.first_too_large.as_ref());
    if figures.jobs == 0 {
        return Err(UserError::new(format!(
            "this cluster can hold none of the jobs; the first: {first}"
        )));
    }
    let mut remarks = Vec::new();
    if figures.too_large > 0 {
        let jobs = counted(figures.too_large, "job");
        remarks.push(format!(
            "left out {jobs} that the cluster cannot hold or the policy refuses; the first: {first}"
        ));
    }
    if figures.max_task_wait_s > figures.max_wait_s {
        let mean = duration(figures.mean_task_wait_s);
        let longest = duration(figures.max_task_wait_s);
        remarks.push(format!(
            "a job's wait ends when its first task starts; tasks waited {mean} on average, and {longest} at most"
        ));
    }
    if figures.cut_at_time_limit > 0 {
        remarks.push(format!(
            "cut {} short at the time limit",
            counted(figures.cut_at_time_limit, "job")
        ));
    }
    Ok(remarks)
}

fn totals(results: &[Named<Metrics>]) -> String {
    let rows = results.iter().map(|Named { name, figures, .. }| {
        [
            name.clone(),
            figures.jobs.to_string(),
            duration(figures.mean_completion_s),
            duration(figures.mean_wait_s),
            duration(figures.max_wait_s),
            format!("{:.2}", figures.mean_bounded_slowdown),
            format!("{:.1}%", figures.utilization * 100.0),
            figures.preemptions.to_string(),
            format!("{:.1}", figures.gpu_hours_lost),
            or_dash(
                (figures.deadlines > 0)
                    .then(|| format!("{}/{}", figures.deadlines_met, figures.deadlines)),
            ),
        ]
    });
    let header = [
        "POLICY",
        "JOBS",
        "MEAN COMPLETION",
        "MEAN WAIT",
        "LONGEST WAIT",
        "SLOWDOWN",
        "UTILISATION",
        "PREEMPTED",
        "GPU-HOURS LOST",
        "DEADLINES MET",
    ];
    output::table(header, rows)
}

/// A table of how well run times were predicted, or `None` if no policy predicted any.
fn accuracy(results: &[Named<Metrics>]) -> Option<String> {
    let describe = |errors: PredictionErrors| {
        format!("{}, x{:.2}", duration(errors.mean_absolute_s), errors.typical_factor)
    };
    let mut rows = Vec::new();
    for Named { name, figures, .. } in results {
        if let Some(Accuracy { jobs, predicted, mean_of_last_two }) = figures.run_times {
            rows.push([
                name.clone(),
                jobs.to_string(),
                describe(predicted),
                describe(mean_of_last_two),
            ]);
        }
    }
    let header =
        ["POLICY", "JOBS PREDICTED", "MEAN ERROR, TYPICAL FACTOR", "BY THE USER'S LAST TWO"];
    if rows.is_empty() { None } else { Some(output::table(header, rows)) }
}

/// A table of the queues or users with the most jobs, and their waits under each policy.
fn waits(
    results: &[Named<Metrics>],
    title: &str,
    groups: fn(&Metrics) -> &BTreeMap<String, Waits>,
) -> String {
    // The groups and their numbers of jobs come from the first policy.
    let mut by_size: Vec<(&String, &Waits)> =
        results.iter().take(1).flat_map(|first| groups(&first.figures)).collect();
    by_size.sort_by_key(|(_, waits)| std::cmp::Reverse(waits.jobs));

    let mut header = vec![title.to_owned(), "JOBS".to_owned()];
    header.extend(results.iter().map(|result| format!("{}: MEAN, LONGEST WAIT", result.name)));
    let describe =
        |waits: &Waits| format!("{}, {}", duration(waits.mean_wait_s), duration(waits.max_wait_s));
    let mut rows = vec![header];
    for &(name, first) in by_size.iter().take(GROUPS_SHOWN) {
        let mut row = vec![name.clone(), first.jobs.to_string()];
        for result in results {
            row.push(or_dash(groups(&result.figures).get(name).map(describe)));
        }
        rows.push(row);
    }
    let table = output::columns(rows);
    match by_size.len().saturating_sub(GROUPS_SHOWN) {
        0 => table,
        more => format!("{table}\nand {more} more, in --json"),
    }
}
