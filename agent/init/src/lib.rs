//! What the init inside a container leaves for the agent outside it: a log and a verdict.
//!
//! Internal to remuda.

pub mod frame;
pub mod reader;
pub mod verdict;
pub mod writer;

#[cfg(test)]
mod tests;
