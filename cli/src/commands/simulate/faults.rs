//! `simulate faults`.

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
    /// Each has 8 GPUs
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(2..=10_000))]
    nodes: u32,
    /// How many of the nodes are faulty, rounded up
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = value_parser!(u32).range(0..=50))]
    faulty: u32,
    /// How many of their starts fail
    #[arg(long, value_name = "PERCENT", default_value_t = 50, value_parser = value_parser!(u32).range(0..=100))]
    failing: u32,
    /// The work that arrives, against what all the GPUs could do
    #[arg(long, value_name = "PERCENT", default_value_t = 85, value_parser = value_parser!(u32).range(1..=200))]
    load: u32,
    /// The jobs' mean run time
    #[arg(long, value_name = "DURATION", default_value = "30m")]
    mean_run: Seconds,
    /// When the faulty nodes are repaired
    #[arg(long, value_name = "DURATION", default_value = "1d")]
    repair_after: Seconds,
    /// A policy file, in place of the default policy
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Picks the jobs and the faulty nodes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Comparison {
    with_scores: FaultInjectionResult,
    without_scores: FaultInjectionResult,
    /// Null if no start failed without scores.
    failed_starts_cut_percent: Option<f64>,
}

fn row(scores: &str, result: &FaultInjectionResult) -> [String; 8] {
    [
        scores.to_owned(),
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
    let drill = FaultInjection {
        nodes: args.nodes,
        faulty_percent: args.faulty,
        failing_percent: args.failing,
        load_percent: args.load,
        mean_run: args.mean_run,
        repair_after: args.repair_after,
        seed: args.seed,
    };
    let mut learning = |learn| {
        policy.scores.learn = learn;
        drill.run(&policy)
    };
    let with_scores = learning(true)?;
    let without_scores = learning(false)?;
    let cut =
        100.0 - 100.0 * with_scores.failed_starts as f64 / without_scores.failed_starts as f64;
    let comparison = Comparison {
        with_scores,
        without_scores,
        failed_starts_cut_percent: cut.is_finite().then_some(cut),
    };
    args.format.print(&comparison, |all| {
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
        let table =
            output::table(header, [row("on", &all.with_scores), row("off", &all.without_scores)]);
        let cut = all
            .failed_starts_cut_percent
            .map(|cut| format!("scores cut failed starts by {cut:.1}%"));
        output::joined([table].into_iter().chain(cut), "\n\n")
    })
}
