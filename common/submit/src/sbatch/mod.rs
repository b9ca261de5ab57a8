//! Reads the `#SBATCH` options of Slurm's batch scripts.

mod directives;
mod moment;
mod options;
mod resources;
#[cfg(test)]
mod tests;
mod values;

pub use self::{
    directives::{Directive, Source},
    moment::{Direction, moment},
    options::{
        Export, SubmissionOptions, check_clusters, priority_of_nice, read, read_before_flags,
        read_with,
    },
    values::time as time_limit,
};
