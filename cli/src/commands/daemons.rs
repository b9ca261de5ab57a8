//! `coordinator` and `agent`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use remuda_coordinator::Coordinator;
use tracing_subscriber::EnvFilter;

use super::follow::Interrupts;
use crate::{
    files,
    login::{self, Login},
};

/// Where a coordinator on the same machine usually keeps its secrets.
const USUAL_FOLDERS: [&str; 2] = ["/etc/remuda", "/var/lib/remuda"];

pub fn start_logging() {
    let filter = EnvFilter::try_from_env("REMUDA_LOG")
        .unwrap_or_else(|_| "warn,async_nats=off,remuda=info".into());
    let lines = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    lines.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();
}

pub async fn coordinator(file: &Path) -> anyhow::Result<()> {
    let config: remuda_coordinator::Config = files::read_toml(file)?;
    start_logging();
    let (login_file, founder) = (config.state_dir.join(login::FILE), login::own_identity()?);
    let listener = remuda_coordinator::listen(config.listen).await?;
    let mut coordinator = Coordinator::start(config, listener, founder).await?;
    let mut interrupts = Interrupts::catch()?;
    let login = Login::local(coordinator.address, &coordinator.admin_token);
    // On a full disk the coordinator must still come up, to look after the jobs that it has.
    if let Err(error) = files::write_private(&login_file, &toml::to_string(&login)?) {
        tracing::warn!("{error:#}");
    }
    tracing::info!("serving {}; an admin's login is in {}", login.url, login_file.display());
    tokio::select! {
        error = coordinator.failure() => Err(error),
        () = interrupts.next() => Ok(()),
    }
}

pub async fn agent(file: &Path) -> anyhow::Result<()> {
    let mut config: remuda_agent::Config = files::read_toml(file)?;
    config.hidden.extend(USUAL_FOLDERS.map(PathBuf::from).into_iter().chain([file.to_owned()]));
    start_logging();
    let mut interrupts = Interrupts::catch()?;
    tokio::select! {
        stopped = remuda_agent::run(config) => stopped,
        () = interrupts.next() => Ok(()),
    }
}
