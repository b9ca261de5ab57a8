//! What has finished: jobs, attempts, bookings, and the audit log.

pub(crate) mod accounting;
pub(crate) mod archive;
pub(crate) mod audit;
pub(crate) mod search;
