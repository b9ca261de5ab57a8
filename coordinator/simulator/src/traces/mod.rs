//! Workloads and the clusters that they run on, read from files or from a cluster's history.

pub(crate) mod formats;
pub(crate) mod model;
pub(crate) mod nodes;
pub(crate) mod sample;
pub(crate) mod source;
pub mod synth;
pub(crate) mod table;
