//! One reader for each format of trace. `read_trace` picks the reader by the file's content.

pub(crate) mod alibaba;
mod helios;
mod history;
mod sacct;
mod swf;

use remuda_common::base::error::UserError;

pub use self::history::from_history;
use crate::traces::{model::Trace, nodes::Sizing, source::Source, synth::Workload, table::Table};

/// Reads a trace in any format. `seed` replaces the seed of a SYNTH file, and is refused for
/// the other formats.
pub fn read_trace(source: &Source, sizing: &Sizing, seed: Option<u64>) -> Result<Trace, UserError> {
    let mut lines = source.text.lines().map(str::trim);
    let first_line = lines.find(|line| !line.is_empty() && !line.starts_with("//"));
    let is_json = first_line.is_some_and(|line| line.starts_with('{') || line.starts_with("/*"));

    let mut trace = if is_json {
        Workload::generate(source, seed)?.into_trace(sizing)?
    } else if seed.is_some() {
        return Err(UserError::new("only a SYNTH file has a seed").hint("leave out --seed"));
    } else if let Some(table) = Table::find(source, &["gpu_num"]) {
        helios::read(&table, sizing)?
    } else if let Some(table) = Table::find(source, &["num_gpu"]) {
        alibaba::read(&table, sizing)?
    } else if let Some(table) = sacct::find(source) {
        sacct::read(&table, sizing)?
    } else if swf::matches(source) {
        swf::read(source, sizing)?
    } else {
        let problem =
            if first_line.is_none() { "is empty" } else { "is in no format that can be replayed" };
        return Err(UserError::new(format!("{} {problem}", source.name)).hint(
            "those are SYNTH JSON, SWF, `sacct --parsable2` with its header, \
             a CSV with a `gpu_num` column, and Alibaba's pod list, with `num_gpu`",
        ));
    };
    trace.jobs.sort_by_key(|job| job.submit_ms);
    Ok(trace)
}
