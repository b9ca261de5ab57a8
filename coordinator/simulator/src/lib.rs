//! Runs the real scheduler in virtual time, on recorded or generated workloads.
//!
//! Internal to remuda.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `traces`: reads a workload, and the cluster that it runs on.
//! - `replay`: drives the scheduler in virtual time, and plays a trace against it.
//! - `experiments`, `report`: simulations that make their own workload; a replay's figures and charts.

mod experiments;
mod replay;
mod report;
#[cfg(test)]
mod tests;
mod traces;

pub use crate::{
    experiments::{
        fault_injection::{FaultInjection, FaultInjectionResult},
        packing::{Packing, PackingResult},
    },
    replay::{
        OnProgress,
        accuracy::{Accuracy, PredictionErrors},
        options::ReplayOptions,
        player::replay,
        record::Replay,
    },
    report::{
        chart::{ChartError, chart},
        metrics::{Metrics, Waits},
    },
    traces::{
        formats::{from_history, read_trace},
        model::{Skipped, Trace},
        nodes::{Nodes, Sizing},
        source::Source,
        synth,
    },
};
