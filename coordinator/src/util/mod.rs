//! Small helpers that know nothing of the cluster: the clock, retries, and the like.

pub(crate) mod clock;
pub(crate) mod clock_file;
pub(crate) mod disk;
pub(crate) mod http;
pub(crate) mod low_priority;
pub(crate) mod retry;
pub(crate) mod unavailable;
