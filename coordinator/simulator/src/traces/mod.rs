//! Workloads and the clusters that they run on, read from files or from a cluster's history.
//!
//! Every format becomes a [`model::Trace`]. To add a format, write its reader in `formats`, and
//! recognise it in `formats::read_trace`.

pub(crate) mod formats;
pub(crate) mod model;
pub(crate) mod nodes;
pub(crate) mod source;
pub mod synth;
pub(crate) mod table;
