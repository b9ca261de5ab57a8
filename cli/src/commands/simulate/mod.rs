//! `simulate`, which runs the real scheduler in virtual time, and `load`, which plays a workload on a
//! real cluster.

mod faults;
mod generate;
pub mod load;
mod pack;
mod replay;

use std::{fs::File, path::Path};

use remuda_common::{
    base::{error::UserError, units::Seconds},
    policy::Placement,
};
use remuda_simulator::Source;
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::output::Format;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replay a trace, or this cluster's history, through the scheduler
    Replay(Box<replay::Args>),
    /// Fill nodes with pods that never end, and show what share of the GPUs is allocated
    Pack(pack::Args),
    /// Make some nodes fail their starts, and compare the outcome with node scores and without them
    Faults(faults::Args),
    /// Print the jobs that a Hadoop SLS SYNTH file describes
    Generate(generate::Args),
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

/// Prints the text, or JSON: an object for one policy, and an array for a comparison.
fn print<T: Serialize>(format: Format, results: &[Named<T>], text: String) -> anyhow::Result<()> {
    match results {
        [only] => format.print(only, |_| text),
        _ => format.print(&results, |_| text),
    }
}

/// Reads a trace or another input of the simulator. This blocks.
fn source(path: &Path) -> Result<Source, UserError> {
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
        Command::Pack(args) => pack::run(&args),
        Command::Faults(args) => faults::run(&args),
        Command::Generate(args) => generate::run(&args),
    };
    spawn_blocking(work).await?
}

/// A duration for a table: to the millisecond if it is short, and otherwise to the second.
fn duration(seconds: f64) -> String {
    if seconds < 10.0 {
        format!("{}s", (seconds * 1000.0).round() / 1000.0)
    } else {
        Seconds(seconds.round() as u64).to_string()
    }
}
