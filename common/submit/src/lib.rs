//! Builds a job from what people write: flags, job files, the portal's form and Slurm's batch scripts.
//!
//! Internal to remuda.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `text`, `values`: decoding a file, and reading single values such as `h100:2`.
//! - `builder`: the job while it is being put together.
//! - `settings`: the one table of job settings. **A new setting goes here.**
//! - `job_file`, `sbatch`, `script`: the readers of YAML or JSON, of `#SBATCH` lines, and of plain
//!   scripts.

pub mod builder;
pub mod job_file;
pub mod sbatch;
pub mod script;
pub mod settings;
pub mod text;
pub mod values;
