//! Measurements of the node and its tasks: sampling them, summing them up for each attempt, and serving
//! them to Prometheus.

mod dcgm;
pub mod host;
pub mod meter;
pub mod metrics;
mod task_sampler;
pub mod usage;
