//! The logs and decision traces of jobs.

pub(crate) mod events;
pub(crate) mod store;
pub(crate) mod traces;
