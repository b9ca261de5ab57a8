//! Reads the `#SBATCH` options of Slurm's batch scripts.

mod directives;
mod options;
mod resources;
#[cfg(test)]
mod tests;
mod values;

pub use self::options::{Export, SubmissionOptions, read};
