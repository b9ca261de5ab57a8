//! What a job asks for, and how it runs and ends.

pub mod array;
pub mod bundle;
pub mod cache_keys;
pub mod dependencies;
pub mod directories;
pub mod ending;
pub mod environment;
pub mod files;
pub mod network;
pub mod process;
pub mod resource_usage;
pub mod retries;
pub mod slurm;
pub mod spec;
pub mod state;
