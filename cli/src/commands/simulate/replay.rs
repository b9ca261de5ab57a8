//! `simulate replay`.

use std::{collections::BTreeMap, fs::File, io::Write, path::PathBuf};

use anyhow::Context;
use clap::ValueEnum;
use indicatif::ProgressBar;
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
    client::Client,
    local::files,
    output::{self, Format, or_dash},
};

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
    /// SYNTH JSON, SWF, `sacct --parsable2`, a Helios job CSV or Alibaba's pod list; may be gzipped
    #[arg(required_unless_present = "history")]
    trace: Option<PathBuf>,
    /// In place of a trace, this cluster's jobs of the last so long, such as `30d`
    #[arg(long, value_name = "DURATION", conflicts_with_all = ["trace", "seed"])]
    pub history: Option<Seconds>,
    /// Several, with commas, are compared
    #[arg(long, value_delimiter = ',')]
    preset: Vec<Preset>,
    /// A policy file. A job is of the class that has its queue's name. Several are compared, with any presets
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// How often jobs save their work. By default, one that is preempted starts over
    #[arg(long, value_name = "DURATION")]
    checkpoint_every: Option<Seconds>,
    /// In place of the policy's: `least-waste`, `best-fit`, `spread` or `fgd`. Several, with commas, are compared
    #[arg(long, value_delimiter = ',')]
    placement: Vec<Placement>,
    /// How many nodes there are, or a file that lists them or the virtual clusters
    #[arg(long, value_name = "N|FILE")]
    nodes: Option<String>,
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<u64>,
    #[arg(long, value_name = "N")]
    cpus_per_node: Option<Cpus>,
    #[arg(long, value_name = "SIZE")]
    memory_per_node: Option<Bytes>,
    /// Add so many copies of the node with the most GPUs
    #[arg(long, value_name = "N")]
    add_nodes: Option<u32>,
    /// Copy this node instead
    #[arg(long, value_name = "NODE", requires = "add_nodes")]
    like: Option<NodeName>,
    /// Leave these nodes out, such as `gpu[01-02]`
    #[arg(long, value_name = "NODES")]
    remove_nodes: Option<String>,
    /// In place of a SYNTH file's `rand_seed`
    #[arg(long)]
    seed: Option<u64>,
    /// Write charts of utilisation, queue length and waits to this SVG file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub type History = (Vec<PastJob>, Vec<NodeView>, Vec<GpuView>);

pub async fn fetch_history(within_s: Seconds) -> anyhow::Result<History> {
    let client = Client::from_login()?;
    let mut jobs = Vec::<PastJob>::new();
    loop {
        let query = HistoryQuery { within_s, after: jobs.last().map(|job| job.id.0) };
        let page: Vec<PastJob> = client.call(client.get("history").query(&query)).await?;
        if page.is_empty() {
            return Ok((
                jobs,
                client.call(client.get("nodes")).await?,
                client.call(client.get("gpus")).await?,
            ));
        }
        jobs.extend(page);
    }
}

impl Args {
    /// With its title.
    fn trace(&self, history: Option<History>) -> Result<(String, Trace), UserError> {
        let nodes = |text: &String| {
            text.parse().map(Nodes::Count).or_else(|_| source(text.as_ref()).map(Nodes::List))
        };
        let sizing = Sizing {
            nodes: self
                .nodes
                .as_ref()
                .map(nodes)
                .transpose()
                .map_err(|error| error.at("--nodes"))?,
            gpus_per_node: self.gpus_per_node,
            cpus_per_node: self.cpus_per_node,
            memory_per_node: self.memory_per_node,
            add_nodes: self.add_nodes.unwrap_or(0),
            like: self.like.clone(),
            remove_nodes: hostlist::expand(self.remove_nodes.as_deref().unwrap_or_default())?,
        };
        if let Some((jobs, nodes, gpus)) = history {
            let title = format!("The last {}", or_dash(self.history));
            return Ok((title, remuda_simulator::from_history(jobs, &nodes, &gpus, &sizing)?));
        }
        let path = self.trace.clone().unwrap_or_default();
        let title = or_dash(path.file_name().map(std::ffi::OsStr::display));
        Ok((title, remuda_simulator::read_trace(&source(&path)?, &sizing, self.seed)?))
    }

    fn trials(&self) -> Result<Vec<(String, Option<Preset>, ReplayOptions)>, UserError> {
        let presets = if self.preset.is_empty() && self.policy.is_empty() {
            &[Preset::Default][..]
        } else {
            &self.preset
        };
        let mut trials: Vec<_> = presets
            .iter()
            .map(|&preset| (name_of(preset), Some(preset), ReplayOptions::from(preset)))
            .collect();
        for path in &self.policy {
            let policy = files::read_policy(path)?;
            trials.push((
                or_dash(path.file_name().map(std::ffi::OsStr::display)),
                None,
                policy.into(),
            ));
        }
        for (_, _, trial) in trials.iter_mut() {
            trial.checkpoint_every = self.checkpoint_every;
        }
        let with_each_placement = trials.iter().flat_map(|(name, preset, trial)| {
            self.placement.iter().map(move |&placement| {
                (
                    format!("{name}/{placement}"),
                    *preset,
                    ReplayOptions {
                        policy: Policy { placement, ..trial.policy.clone() },
                        ..*trial
                    },
                )
            })
        });
        Ok(if self.placement.is_empty() { trials } else { with_each_placement.collect() })
    }
}

pub fn run(args: &Args, history: Option<History>) -> anyhow::Result<()> {
    let policies = args.trials()?;
    let (title, trace) = args.trace(history)?;
    let create = |path: &PathBuf| {
        File::create(path)
            .map_err(|error| UserError::new(format!("cannot write {}: {error}", path.display())))
    };
    let report = args.report.as_ref().map(create).transpose()?;
    trace.notes.iter().for_each(output::note);
    if trace.skipped.count() > 0 {
        output::note(&trace.skipped);
    }
    let progress = ProgressBar::new((trace.job_count() * policies.len()) as u64);
    let mut runs = Vec::new();
    let mut results = Vec::new();
    for (name, preset, trial) in policies {
        let run = remuda_simulator::replay(&trace, &trial, &|| progress.inc(1))?;
        results.push(Named {
            name: name.clone(),
            preset,
            placement: trial.policy.placement,
            figures: run.metrics(&trace),
        });
        runs.push((name, run));
    }
    progress.finish_and_clear();
    for Named { name, figures, .. } in &results {
        let whose = if results.len() > 1 { format!("{name}: ") } else { String::new() };
        for remark in remarks(figures)? {
            output::note(format_args!("{whose}{remark}"));
        }
    }
    let tables = [
        totals(&results),
        waits(&results, "QUEUE", |m| &m.by_queue),
        waits(&results, "USER", |m| &m.by_user),
    ];
    print(
        args.format,
        &results,
        output::joined(tables.into_iter().chain(accuracy(&results)), "\n\n"),
    )?;
    report.into_iter().try_for_each(|mut file| {
        file.write_all(remuda_simulator::chart(&title, &trace, &runs)?.as_bytes())
            .context("cannot write the report")
    })
}

fn remarks(figures: &Metrics) -> Result<Vec<String>, UserError> {
    let first = or_dash(figures.first_too_large.as_ref());
    if figures.jobs == 0 {
        return Err(UserError::new(format!(
            "this cluster can hold none of the jobs; the first: {first}"
        )));
    }
    let [mean, longest] = [figures.mean_task_wait_s, figures.max_task_wait_s].map(duration);
    let remarks = [
        (figures.too_large > 0).then(|| format!("left out {} that the cluster cannot hold or the policy refuses; the first: {first}", counted(figures.too_large, "job"))),
        (figures.max_task_wait_s > figures.max_wait_s).then(|| format!("a job's wait ends when its first task starts; tasks waited {mean} on average, and {longest} at most")),
        (figures.cut_at_time_limit > 0).then(|| format!("cut {} short at the time limit", counted(figures.cut_at_time_limit, "job"))),
    ];
    Ok(remarks.into_iter().flatten().collect())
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

fn accuracy(results: &[Named<Metrics>]) -> Option<String> {
    let errors = |errors: PredictionErrors| {
        format!("{}, x{:.2}", duration(errors.mean_absolute_s), errors.typical_factor)
    };
    let rows = results.iter().filter_map(|Named { name, figures, .. }| {
        let Accuracy { jobs, predicted, mean_of_last_two } = figures.run_times?;
        Some([name.clone(), jobs.to_string(), errors(predicted), errors(mean_of_last_two)])
    });
    let header =
        ["POLICY", "JOBS PREDICTED", "MEAN ERROR, TYPICAL FACTOR", "BY THE USER'S LAST TWO"];
    rows.clone().next().map(|_| output::table(header, rows))
}

/// The groups with the most jobs, and their waits under each policy.
fn waits(
    results: &[Named<Metrics>],
    title: &str,
    groups: fn(&Metrics) -> &BTreeMap<String, Waits>,
) -> String {
    let mut names: Vec<(&String, &Waits)> =
        results.iter().take(1).flat_map(|first| groups(&first.figures)).collect();
    names.sort_by_key(|(_, waits)| std::cmp::Reverse(waits.jobs));
    let policies = results.iter().map(|result| format!("{}: MEAN, LONGEST WAIT", result.name));
    let header = [title.to_owned(), "JOBS".to_owned()].into_iter().chain(policies).collect();
    let rows = names.iter().take(GROUPS_SHOWN).map(|(name, first)| {
        let each = results.iter().map(|result| {
            let waits = groups(&result.figures).get(*name);
            or_dash(waits.map(|waits| {
                format!("{}, {}", duration(waits.mean_wait_s), duration(waits.max_wait_s))
            }))
        });
        [(*name).clone(), first.jobs.to_string()].into_iter().chain(each).collect()
    });
    let table = output::columns([header].into_iter().chain(rows));
    match names.len().saturating_sub(GROUPS_SHOWN) {
        0 => table,
        more => format!("{table}\nand {more} more, in --json"),
    }
}
