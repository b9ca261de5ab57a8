//! Runs the real scheduler in virtual time, on recorded or generated workloads.
//!
//! Internal to remuda.

mod accuracy;
mod chart;
#[cfg(test)]
mod digests;
mod drill;
#[cfg(test)]
mod fuzz;
mod machines;
mod metrics;
mod pack;
mod readers;
mod replay;
mod sample;
pub mod synth;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod trace;
mod trial;

pub use crate::{
    accuracy::{Accuracy, Errors},
    chart::chart,
    drill::{Drill, DrillResult},
    machines::{Nodes, Sizing},
    metrics::{Metrics, Waits},
    pack::{Packing, PackingResult},
    readers::{from_history, read_trace},
    replay::{Replay, replay},
    text::Source,
    trace::{Skipped, Trace},
    trial::Trial,
};

/// Called once for each job or pod that has been dealt with.
pub type Tick<'a> = &'a (dyn Fn() + Sync);
