//! What stands before every route: connections, authentication, permissions and limits.

pub(crate) mod access;
pub(crate) mod auth_middleware;
pub(crate) mod connection_limit;
pub(crate) mod connections;
pub(crate) mod error;
pub(crate) mod identity;
pub(crate) mod permissions;
pub(crate) mod throttle;
