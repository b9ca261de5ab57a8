//! The handlers of REST, with one file for each resource.

pub(crate) mod admin;
pub(crate) mod agents;
pub(crate) mod artifacts;
pub(crate) mod bookings;
pub(crate) mod cluster;
pub(crate) mod for_portal;
pub(crate) mod gpu_test;
pub(crate) mod heads;
pub(crate) mod jobs;
pub(crate) mod login_links;
pub(crate) mod machines;
pub(crate) mod monitoring;
pub(crate) mod policy;
pub(crate) mod secrets;
pub(crate) mod tokens;
pub(crate) mod users;
