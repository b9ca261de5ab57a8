//! Tells a trace's format from its content, and reads it.

pub(crate) mod alibaba;
mod helios;
mod history;
mod sacct;
mod swf;

use remuda_common::base::error::UserError;

pub use self::history::from_history;
use crate::{
    Sizing, Source, Trace,
    traces::{synth::Workload, table::Table},
};

/// `seed` replaces that of a SYNTH file, and is refused for any other.
pub fn read_trace(source: &Source, sizing: &Sizing, seed: Option<u64>) -> Result<Trace, UserError> {
    let first_line =
        source.text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with("//"));
    let mut trace = if first_line
        .is_some_and(|line| line.starts_with('{') || line.starts_with("/*"))
    {
        Workload::generate(source, seed)?.into_trace(sizing)
    } else if seed.is_some() {
        Err(UserError::new("only a SYNTH file has a seed").hint("leave out --seed"))
    } else if let Some(table) = Table::find(source, &["gpu_num"]) {
        helios::read(&table, sizing)
    } else if let Some(table) = Table::find(source, &["num_gpu"]) {
        alibaba::read(&table, sizing)
    } else if let Some(table) = sacct::find(source) {
        sacct::read(&table, sizing)
    } else if swf::is_one(source) {
        swf::read(source, sizing)
    } else {
        let fault =
            if first_line.is_none() { "is empty" } else { "is in no format that can be replayed" };
        Err(UserError::new(format!("{} {fault}", source.name)).hint(
            "those are SYNTH JSON, SWF, `sacct --parsable2` with its header, \
             a CSV with a `gpu_num` column, and Alibaba's pod list, with `num_gpu`",
        ))
    }?;
    trace.jobs.sort_by_key(|job| job.submit_ms);
    Ok(trace)
}
