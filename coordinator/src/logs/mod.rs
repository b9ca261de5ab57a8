//! Logs that are kept outside the journal, in streams of limited size.
//!
//! - `store`: the output of jobs' tasks, on their nodes and in the stream.
//! - `piece`: the parts that a stored log consists of. `stored`: reads a stored log.
//! - `followers`: how far each `remuda run` has read.
//! - `traces`: the decision traces of jobs.
//! - `events`: the events of jobs and nodes, which are also published to monitoring tools.

pub(crate) mod events;
pub(crate) mod followers;
pub(crate) mod piece;
pub(crate) mod store;
pub(crate) mod stored;
pub(crate) mod traces;
