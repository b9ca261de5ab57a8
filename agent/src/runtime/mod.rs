//! The container runtime.

pub(crate) mod docker;
