//! Everything that a request passes before it reaches its route.
//!
//! - `connections`, `connection_limit`: accepting connections, and forwarding them to the leader.
//! - `auth_middleware`: runs the next four for each request, and writes the audit log.
//! - `identity`: who is calling.
//! - `suspension`: who is refused until a restore has been reviewed.
//! - `permissions`: the table of who may call each route.
//! - `throttle`: each user's limits.
//! - `access`: the checks that a handler makes itself, such as who owns a job.
//! - `leavers`: takes access from those whom the name service no longer gives it.
//! - `error`: the responses for errors.

pub(crate) mod access;
pub(crate) mod auth_middleware;
pub(crate) mod connection_limit;
pub(crate) mod connections;
pub(crate) mod error;
pub(crate) mod identity;
pub(crate) mod leavers;
pub(crate) mod permissions;
mod suspension;
pub(crate) mod throttle;
