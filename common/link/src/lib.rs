//! How remuda's parts reach the coordinator and NATS, and whom they trust there.
//!
//! Internal to remuda.

pub mod bus;
mod credential;
pub mod files;
mod heads;
mod http;
mod introduction;

pub use crate::{
    credential::Credential,
    http::{Endpoint, Error, SOCKET_SCHEME, root_cause},
    introduction::{introduce, meet},
};
