//! Slurm's commands, such as `sbatch` and `squeue`. They are the `remuda` binary under other names.
//!
//! Internal to remuda. Programs match these commands' output, messages and exit codes, so those are
//! Slurm's. `tests/run --slurm` compares them with a real Slurm.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `failure`, `frontend`, `text`: how a command fails, what it needs of the binary, and Slurm's way
//!   of writing single values.
//! - `options`, `format`: reading a command line, and the engine for output formats.
//! - `jobs`, `nodes`: the rows that commands select, and print.
//! - `job_fields`: the fields of `squeue`, which `scontrol` shares.
//! - `commands`: one file for each command.

mod commands;
mod failure;
mod format;
mod frontend;
mod job_fields;
mod jobs;
mod nodes;
mod options;
mod text;

pub use self::{
    commands::{COMMANDS, run},
    frontend::{Frontend, Job},
};
