//! Supervises a head's nats-server, and runs it alone or in a cluster as the head's membership changes.
//!
//! A server in a cluster is never told to read its configuration again: after that, 2.10 may elect no leader
//! over a route that is made later. It is restarted instead. A new head needs neither, since it makes the routes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use remuda_client::files::if_present;
use remuda_coordinator::{
    Config, Keys,
    auth::{keys::NATS_KEY, tls},
    ha::{self, Membership},
    nats::server_config,
};
use tokio::{
    process::{Child, Command},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::local::{files, nats_server, paths::Paths, signals::Interrupts};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A running nats-server.
struct Server {
    child: Child,
    config_file: PathBuf,
    /// The certificate as it was when the server last read it.
    certificate: Vec<u8>,
    /// Finds out whether the server has failed to take part in its cluster's elections.
    watchdog: JoinSet<anyhow::Result<bool>>,
    /// Ends when the server has met a full disk, and the disk has room again.
    store_watchdog: JoinSet<anyhow::Result<()>>,
}

impl Server {
    async fn start(
        program: &Path,
        config: &Config,
        membership: &Membership,
        file: PathBuf,
        store: PathBuf,
    ) -> anyhow::Result<Self> {
        // A second server would open the first one's store before it found the port taken.
        drop(remuda_coordinator::listen(server_config::client_address(config)?).await?);
        let certificate = tokio::fs::read(tls::server_file(config)).await?;
        let mut command = Command::new(program);
        nats_server::end_with_this_thread(command.arg("--config").arg(&file), Signal::SIGKILL);
        let child = command.spawn().context("cannot start nats-server")?;
        let mut watchdog = JoinSet::new();
        if membership.group().is_some() {
            let head = membership.id.clone();
            let keys = Keys::open(&config.state_dir)?;
            let config = config.clone();
            watchdog.spawn(async move { ha::is_mute(&config, &keys, &head).await });
        }
        let mut store_watchdog = JoinSet::new();
        let keys = Keys::open(&config.state_dir)?;
        let config = config.clone();
        store_watchdog
            .spawn(async move { ha::until_store_can_resume(&config, &keys, &store).await });
        Ok(Self { child, config_file: file, certificate, watchdog, store_watchdog })
    }

    fn can_resume_storing(&mut self) -> bool {
        let Some(outcome) = self.store_watchdog.try_join_next() else { return false };
        match outcome.map_err(anyhow::Error::from).flatten() {
            Ok(()) => {
                tracing::warn!("nats-server's disk was full and has room now, so it starts again");
                true
            }
            Err(error) => {
                tracing::warn!("cannot watch nats-server's store: {error:#}");
                false
            }
        }
    }

    fn needs_restart(&mut self) -> bool {
        match self.watchdog.try_join_next().map(|found| found?) {
            Some(Ok(true)) => {
                tracing::warn!(
                    "nats-server has started without a voice in its cluster, so it starts again"
                );
                return true;
            }
            Some(Err(error)) => tracing::warn!("cannot listen to nats-server: {error:#}"),
            _ => {}
        }
        false
    }

    fn signal(&self, signal: Signal) -> nix::Result<()> {
        self.child.id().map_or(Ok(()), |id| kill(Pid::from_raw(id.cast_signed()), signal))
    }

    /// Stops the server gracefully. It hands over the streams that it leads, which spares the other
    /// servers an election.
    async fn stop(mut self) -> anyhow::Result<()> {
        self.signal(Signal::SIGINT)?;
        if timeout(STOP_TIMEOUT, self.child.wait()).await.is_err() {
            self.child.kill().await?;
        }
        Ok(())
    }
}

/// Keeps the server in line with the head's membership, keys and certificate.
struct Supervisor {
    program: PathBuf,
    directory: PathBuf,
    config: Config,
    keys: Keys,
    /// `None` while this head is not meant to run a server.
    server: Option<Server>,
}

impl Supervisor {
    /// Writes the server's configuration, and starts, restarts or stops the server to match.
    async fn apply_membership(&mut self, membership: &Membership) -> anyhow::Result<()> {
        let file = ha::write_server_files(&self.config, &self.keys, membership, &self.directory)?;
        if let Some(outdated) =
            self.server.take_if(|server| Some(&server.config_file) != file.as_ref())
        {
            outdated.stop().await?;
        }
        if self.server.is_none() {
            match (file, membership.require_member()) {
                (Some(file), _) => self.start(membership, file).await?,
                (None, Ok(())) => {
                    tracing::info!("this head's server starts when a third head has joined")
                }
                (None, Err(removal)) => tracing::warn!("{removal}"),
            }
        }
        if membership.has_left_its_lone_store() {
            for name in server_config::LONE_STORE {
                if_present(tokio::fs::remove_dir_all(self.directory.join(name)).await)?;
            }
        }
        Ok(())
    }

    async fn start(&mut self, membership: &Membership, file: PathBuf) -> anyhow::Result<()> {
        self.server = Some(
            Server::start(&self.program, &self.config, membership, file, self.directory.clone())
                .await?,
        );
        Ok(())
    }

    /// Reloads or restarts the server if its certificate has been renewed, if it has no vote, or after
    /// a full disk.
    async fn refresh(&mut self, membership: &Membership) -> anyhow::Result<()> {
        if let Some(server) = self.server.take_if(Server::can_resume_storing) {
            let file = server.config_file.clone();
            server.stop().await?;
            return self.start(membership, file).await;
        }
        let certificate = tokio::fs::read(tls::server_file(&self.config)).await?;
        let is_stale =
            |server: &mut Server| server.certificate != certificate || server.needs_restart();
        let Some(server) = self.server.take_if(is_stale) else { return Ok(()) };
        if membership.group().is_some() {
            let file = server.config_file.clone();
            server.stop().await?;
            return self.start(membership, file).await;
        }
        server.signal(Signal::SIGHUP)?;
        self.server = Some(Server { certificate, ..server });
        Ok(())
    }

    /// Reads the keys again, and stops the server, which takes a new operator only at its start.
    async fn reload_keys(&mut self) -> anyhow::Result<()> {
        self.keys = Keys::open(&self.config.state_dir)?;
        if let Some(server) = self.server.take() {
            tracing::info!("the keys have been rotated, so nats-server starts again");
            server.stop().await?;
        }
        Ok(())
    }

    fn require_alive(&mut self) -> anyhow::Result<()> {
        if let Some(server) = &mut self.server
            && let Some(status) = server.child.try_wait()?
        {
            anyhow::bail!("nats-server has ended with {status}");
        }
        Ok(())
    }

    async fn stop(self) -> anyhow::Result<()> {
        match self.server {
            Some(server) => server.stop().await,
            None => Ok(()),
        }
    }
}

pub async fn run(paths: &Paths) -> anyhow::Result<()> {
    let program = nats_server::require().await?;
    let config: Config = files::read_toml(&paths.coordinator_file)?;
    let keys = Keys::open(&config.state_dir)?;
    let state_dir = config.state_dir.clone();
    // This is empty at first, so that keys which change just now are not missed.
    let mut key_file = Vec::new();
    let directory = paths.state.join("nats");
    let mut supervisor = Supervisor { program, directory, config, keys, server: None };
    let mut interrupts = Interrupts::catch()?;
    // A new membership has a random id, so the one that stands in for a missing file is made only once.
    let only_head = Membership::new(None);
    let mut applied = None;
    loop {
        let latest_key_file = tokio::fs::read(state_dir.join(NATS_KEY)).await?;
        if latest_key_file != key_file {
            supervisor.reload_keys().await?;
            key_file = latest_key_file;
            applied = None;
        }
        let membership = Membership::load(&state_dir)?.unwrap_or_else(|| only_head.clone());
        if applied.as_ref() != Some(&membership) {
            supervisor.apply_membership(&membership).await?;
            applied = Some(membership.clone());
        }
        supervisor.refresh(&membership).await?;
        tokio::select! {
            () = sleep(POLL_INTERVAL) => supervisor.require_alive()?,
            () = interrupts.next() => return supervisor.stop().await,
        }
    }
}
