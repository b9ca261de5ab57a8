//! `simulate pack`: how much of a cluster's GPUs each placement rule can allocate.

use std::path::PathBuf;

use indicatif::ProgressBar;
use remuda_common::{base::text::counted, policy::Placement};
use remuda_simulator::Packing;

use super::{Named, print, source};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// The node list of Alibaba's GPU trace
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// The pod list of Alibaba's GPU trace
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// How many random orders of the pods to average over
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: u32,
    /// The placement rule: `least-waste`, `best-fit`, `spread` or `fgd`. To compare several, separate them with commas
    #[arg(long, value_delimiter = ',', default_value = "least-waste")]
    placement: Vec<Placement>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let packing = Packing::read(&source(&args.nodes)?, &source(&args.pods)?)?;
    if packing.skipped.count() > 0 {
        output::note(&packing.skipped);
    }
    let runs = u64::from(args.seeds) * args.placement.len() as u64;
    let progress = ProgressBar::new(packing.pods_per_seed() * runs);
    let mut results = Vec::new();
    for &placement in &args.placement {
        let figures = packing.run(placement, args.seeds, &|| progress.inc(1))?;
        results.push(Named { name: placement.to_string(), preset: None, placement, figures });
    }
    progress.finish_and_clear();

    if let Some(first) = results.first()
        && first.figures.too_large > 0
    {
        let pods = counted(first.figures.too_large, "pod");
        output::note(format_args!("no node could ever hold {pods}"));
    }
    let rows = results.iter().map(|Named { name, figures, .. }| {
        [
            name.clone(),
            format!("{:.2}%", figures.allocated_at_100),
            format!("{:.2}%", figures.allocated_at_130),
        ]
    });
    let table = output::table(["PLACEMENT", "ALLOCATED AT 100%", "AT 130%"], rows);
    print(args.format, &results, table)
}
