//! The log of a service, which goes to standard error.

use std::{
    io::{self, IsTerminal},
    sync::OnceLock,
};

use remuda_common::node::maintenance::LogLevel;
use tracing_subscriber::{
    EnvFilter, Registry, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

/// Changes the log's filter while the service runs.
static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// Logs remuda's own crates at `level`, and libraries at no more than warnings.
fn filter(level: LogLevel) -> EnvFilter {
    let library_level = level.min(LogLevel::Warn);
    format!("{library_level},async_nats=off,remuda={level}").into()
}

/// Starts the log, with the filter in `REMUDA_LOG` if that is set. Call this once.
pub fn start_logging() {
    let initial = EnvFilter::try_from_env("REMUDA_LOG").unwrap_or_else(|_| filter(LogLevel::Info));
    let (filter, handle) = reload::Layer::new(initial);
    FILTER.get_or_init(|| handle);
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal());
    tracing_subscriber::registry().with(filter).with(lines).init();
}

/// Carries out `remuda log-level` in this process.
pub fn set_log_level(level: LogLevel) -> Result<(), String> {
    let handle = FILTER.get().ok_or("it has no log")?;
    handle.reload(filter(level)).map_err(|error| error.to_string())?;
    tracing::debug!("the log level is {level} from here on");
    Ok(())
}
