//! `simulate faults`: how much node scores help when some nodes fail their starts.

use std::path::PathBuf;

use clap::value_parser;
use remuda_common::{base::units::Seconds, policy::Policy};
use remuda_simulator::{FaultInjection, FaultInjectionResult};
use serde::Serialize;

use super::duration;
use crate::{
    local::files::read_policy,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes to simulate, each with 8 GPUs
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(2..=10_000))]
    nodes: u32,
    /// The percentage of nodes that are faulty, rounded up to whole nodes
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = value_parser!(u32).range(0..=50))]
    faulty: u32,
    /// The percentage of starts that fail on a faulty node
    #[arg(long, value_name = "PERCENT", default_value_t = 50, value_parser = value_parser!(u32).range(0..=100))]
    failing: u32,
    /// The work that arrives, as a percentage of what all the GPUs could do
    #[arg(long, value_name = "PERCENT", default_value_t = 85, value_parser = value_parser!(u32).range(1..=200))]
    load: u32,
    /// The jobs' mean run time
    #[arg(long, value_name = "DURATION", default_value = "30m")]
    mean_run: Seconds,
    /// How long until the faulty nodes are repaired
    #[arg(long, value_name = "DURATION", default_value = "1d")]
    repair_after: Seconds,
    /// Use this policy file instead of the default policy
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The random seed, which picks the jobs and the faulty nodes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    format: Format,
}

/// The same run with node scores and without them.
#[derive(Serialize)]
struct Comparison {
    with_scores: FaultInjectionResult,
    without_scores: FaultInjectionResult,
    /// Null if no start failed without scores.
    failed_starts_cut_percent: Option<f64>,
}

fn row(label: &str, result: &FaultInjectionResult) -> [String; 8] {
    [
        label.to_owned(),
        result.jobs_started.to_string(),
        result.failed_starts.to_string(),
        result.jobs_lost.to_string(),
        duration(result.mean_wait_s),
        result.back_in_full_use_s.map_or("not in 3h".to_owned(), |after| after.to_string()),
        result.jobs_that_exited_1.to_string(),
        result.lowest_score_of_a_sound_node.to_string(),
    ]
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut policy: Policy =
        args.policy.as_deref().map(read_policy).transpose()?.unwrap_or_default();
    let experiment = FaultInjection {
        nodes: args.nodes,
        faulty_percent: args.faulty,
        failing_percent: args.failing,
        load_percent: args.load,
        mean_run: args.mean_run,
        repair_after: args.repair_after,
        seed: args.seed,
    };
    let mut run_with_scores = |learn| {
        policy.scores.learn = learn;
        experiment.run(&policy)
    };
    let with_scores = run_with_scores(true)?;
    let without_scores = run_with_scores(false)?;
    let cut =
        100.0 - 100.0 * with_scores.failed_starts as f64 / without_scores.failed_starts as f64;
    let comparison = Comparison {
        with_scores,
        without_scores,
        failed_starts_cut_percent: cut.is_finite().then_some(cut),
    };
    args.format.print(&comparison, describe)
}

fn describe(comparison: &Comparison) -> String {
    let header = [
        "SCORES",
        "JOBS STARTED",
        "FAILED STARTS",
        "JOBS LOST",
        "MEAN WAIT",
        "BACK IN FULL USE",
        "EXITED 1",
        "LOWEST SOUND SCORE",
    ];
    let rows = [row("on", &comparison.with_scores), row("off", &comparison.without_scores)];
    let table = output::table(header, rows);
    match comparison.failed_starts_cut_percent {
        Some(cut) => format!("{table}\n\nscores cut failed starts by {cut:.1}%"),
        None => table,
    }
}
