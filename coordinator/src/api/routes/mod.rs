//! The handlers of REST, with one file for each resource.
//!
//! A handler checks who may act, reads with `Handle::read`, and changes the cluster through a named
//! command of the leader. The doc comment of a handler with `#[utoipa::path]` is its text in the
//! OpenAPI document. A new route also needs a line in `api::router` and a rule in
//! `api::server::permissions`.

pub(crate) mod admin;
pub(crate) mod agents;
pub(crate) mod artifacts;
pub(crate) mod bookings;
pub(crate) mod cluster;
pub(crate) mod for_portal;
pub(crate) mod gpu_test;
pub(crate) mod heads;
pub(crate) mod jobs;
pub(crate) mod keys;
pub(crate) mod login_links;
pub(crate) mod machines;
pub(crate) mod monitoring;
pub(crate) mod nodes;
pub(crate) mod policy;
pub(crate) mod review;
pub(crate) mod secrets;
pub(crate) mod slurm;
pub(crate) mod tokens;
pub(crate) mod users;
