//! Starts a coordinator and wires its parts together.

pub(crate) mod term;
