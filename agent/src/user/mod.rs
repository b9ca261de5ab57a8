//! File access with the permissions of a job's user.

pub(crate) mod account;
