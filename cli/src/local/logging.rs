//! The log of a service, which goes to standard error.

use std::{
    io::{self, IsTerminal},
    sync::OnceLock,
};

use remuda_common::node::maintenance::LogLevel;
use tracing_subscriber::{
    EnvFilter, Registry, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

fn filter(level: LogLevel) -> EnvFilter {
    format!("{},async_nats=off,remuda={level}", level.min(LogLevel::Warn)).into()
}

pub fn start_logging() {
    let (filter, handle) = reload::Layer::new(
        EnvFilter::try_from_env("REMUDA_LOG").unwrap_or_else(|_| filter(LogLevel::Info)),
    );
    FILTER.get_or_init(|| handle);
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal());
    tracing_subscriber::registry().with(filter).with(lines).init();
}

pub fn set_log_level(level: LogLevel) -> Result<(), String> {
    FILTER
        .get()
        .ok_or("it has no log")?
        .reload(filter(level))
        .map_err(|error| error.to_string())?;
    tracing::debug!("the log level is {level} from here on");
    Ok(())
}
