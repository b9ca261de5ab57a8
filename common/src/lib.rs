//! The vocabulary that remuda's parts share: ids, units, the job spec and messages. No I/O.
//!
//! Internal to remuda. Other programs rely on the CLI, REST and the NATS subjects instead.

#[macro_use]
mod macros;

pub mod access;
pub mod api;
pub mod array;
pub mod audit;
pub mod booking;
pub mod bundle;
pub mod cached;
pub mod checkup;
pub mod control;
pub mod cuda;
pub mod draft;
pub mod ending;
pub mod environment;
pub mod exposition;
pub mod files;
pub mod folders;
pub mod footprint;
pub mod heads;
pub mod health;
pub mod hostlist;
pub mod ids;
pub mod inventory;
pub mod job_file;
pub mod joining;
pub mod limits;
pub mod maintenance;
pub mod mistake;
pub mod monitoring;
pub mod network;
pub mod pipeline;
pub mod policy;
pub mod prediction;
pub mod process;
pub mod refusal;
pub mod resources;
pub mod restraint;
pub mod score;
pub mod secrets;
pub mod shares;
pub mod slurm;
pub mod spec;
pub mod subjects;
pub mod telemetry;
pub mod text;
pub mod time;
pub mod token;
pub mod units;
pub mod usage_table;
pub mod web;
pub mod why;

/// The version of this build, as heartbeats and `remuda status` show it.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
