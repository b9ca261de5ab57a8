//! Plays a trace against the real scheduler in virtual time.

pub(crate) mod accuracy;
#[cfg(test)]
pub(crate) mod digest;
pub(crate) mod options;
pub(crate) mod player;
