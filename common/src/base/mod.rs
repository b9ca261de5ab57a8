//! The plain values that every other layer uses: ids, units, time, limits and errors.

#[macro_use]
mod macros;

pub mod error;
pub mod hostlist;
pub mod ids;
pub mod limits;
pub mod metrics_page;
pub mod secrets;
pub mod signal;
pub mod text;
pub mod time;
pub mod units;
pub mod url;
pub mod wildcard;

/// The version of this build, as heartbeats and `remuda status` show it.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
