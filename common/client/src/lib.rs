//! How remuda's programs reach the coordinator and NATS, and decide whom to trust there.
//!
//! To call REST, make a request with a function of [`routes`] and give it to a [`Client`], as in
//! `client.call(routes::list_nodes()).await`. The client fails over between a cluster's heads.
//!
//! Internal to remuda.

mod bootstrap_trust;
pub mod bus;
pub mod changing_trust;
mod credential;
mod error;
pub mod files;
mod heads;
mod http;
pub mod request;
pub mod retry;
pub mod routes;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use crate::{
    bootstrap_trust::{fetch_server_info, verify_server},
    credential::Credential,
    error::{Error, root_cause},
    http::{Client, ResponseBytes, ResponseLines, SOCKET_SCHEME},
};

/// Locks a mutex even if it is poisoned. Use it only for data that a panic cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
