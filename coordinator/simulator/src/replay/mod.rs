//! Runs the real scheduler in virtual time.
//!
//! `simulation` and `timeline` stand in for the agents and the clock, here and in the experiments.
//! `player` uses them to replay a trace, and fills in a [`record::Replay`].

pub(crate) mod accuracy;
#[cfg(test)]
pub(crate) mod digest;
pub(crate) mod options;
pub(crate) mod player;
pub(crate) mod record;
pub(crate) mod simulation;
pub(crate) mod timeline;

/// Called once for each job or pod that is done with, to drive a progress bar.
pub type OnProgress<'a> = &'a (dyn Fn() + Sync);
