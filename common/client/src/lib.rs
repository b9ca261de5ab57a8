//! How remuda's parts reach the coordinator and NATS, and whom they trust there.
//!
//! Internal to remuda.

mod bootstrap_trust;
pub mod bus;
mod credential;
pub mod files;
mod heads;
mod http;
pub mod request;
pub mod routes;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use crate::{
    bootstrap_trust::{introduce, meet},
    credential::Credential,
    http::{Endpoint, Error, SOCKET_SCHEME, root_cause},
};

/// Nothing that is kept behind these is left half changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
