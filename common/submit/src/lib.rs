//! Builds a job from what people write: flags, job files, the portal's form and Slurm's batch scripts.
//!
//! Internal to remuda.

pub mod builder;
pub mod job_file;
pub mod sbatch;
