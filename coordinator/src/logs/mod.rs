//! Logs that are kept outside the journal, in streams that drop their oldest records when full.
//!
//! - `store`: the output of jobs' tasks.
//! - `traces`: the decision traces of jobs.
//! - `events`: the events of jobs and nodes, which are also published to monitoring tools.

pub(crate) mod events;
pub(crate) mod store;
pub(crate) mod traces;
