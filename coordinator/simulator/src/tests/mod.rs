//! Tests that span the simulator's layers, and the helpers that they share.

mod digests;
mod fault_injection;
mod formats;
mod fuzz;
mod public_traces;
mod replay;
mod synth;

use std::{env, fs::File, io::Write, path::Path};

use remuda_common::base::error::UserError;

use crate::{Metrics, Nodes, ReplayOptions, Sizing, Source, Trace, read_trace};

/// A small trace in the format of Helios.
const JOBS: &str = "\
job_id,user,vc,gpu_num,submit_time,duration
1,ann,a,8,2020-09-13 00:00:00,1000
2,bo,a,12,2020-09-13 00:01:40,100
3,bo,b,1,2020-09-13 13:00:00,2500.5
";

/// Reads one of the public traces, which docs/reference/simulator.md lists. They are not in the
/// repository. A missing trace fails the test in CI, and elsewhere gives `None` and a warning.
fn public_trace(name: &str) -> Option<Source> {
    let default_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let path = env::var_os("REMUDA_TRACES").map_or(default_directory, Into::into).join(name);
    if !path.exists() {
        let problem = format!("there is no {}", path.display());
        assert!(env::var_os("CI").is_none(), "{problem}; set REMUDA_TRACES to the traces");
        // The test runner would hide what `eprintln!` prints.
        writeln!(std::io::stderr(), "SKIPPED: {problem}").unwrap();
        return None;
    }
    Some(Source::read(name, File::open(path).unwrap()).unwrap())
}

fn source(text: impl AsRef<[u8]>) -> Source {
    Source::read("trace", text.as_ref()).unwrap()
}

fn node_count(count: u32) -> Sizing {
    Sizing { nodes: Some(Nodes::Count(count)), ..Sizing::default() }
}

fn read(text: impl AsRef<[u8]>, sizing: &Sizing) -> Result<Trace, UserError> {
    read_trace(&source(text), sizing, None)
}

fn metrics(trace: &Trace, options: ReplayOptions) -> Metrics {
    crate::replay(trace, &options, &|| {}).unwrap().metrics(trace)
}

#[track_caller]
fn assert_within(actual: f64, expected: f64, tolerance: f64) {
    let difference = (actual - expected).abs();
    assert!(difference <= tolerance, "{actual} is not within {tolerance} of {expected}");
}
