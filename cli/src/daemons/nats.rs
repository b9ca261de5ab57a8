//! Runs a head's nats-server, alone or with the other heads', as its seat says from moment to moment.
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
    auth::tls,
    ha::{self, Membership},
    nats::server_config,
};
use tokio::{
    process::{Child, Command},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::local::{files, nats_server, paths::Paths, signals::Interrupts};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const STOPS_WITHIN: Duration = Duration::from_secs(10);

struct Server {
    child: Child,
    file: PathBuf,
    /// As it was when the server read it.
    certificate: Vec<u8>,
    /// Until it is known to take part in its cluster.
    is_mute: JoinSet<anyhow::Result<bool>>,
}

impl Server {
    async fn start(
        program: &Path,
        config: &Config,
        membership: &Membership,
        file: PathBuf,
    ) -> anyhow::Result<Self> {
        // A second server would open the first one's store before it found the port taken.
        drop(remuda_coordinator::listen(server_config::client_address(config)?).await?);
        let certificate = tokio::fs::read(tls::server_file(config)).await?;
        let mut command = Command::new(program);
        nats_server::end_with_this_thread(command.arg("--config").arg(&file), Signal::SIGKILL);
        let child = command.spawn().context("cannot start nats-server")?;
        let mut is_mute = JoinSet::new();
        if membership.group().is_some() {
            let head = membership.id.clone();
            let keys = Keys::open(&config.state_dir)?;
            let config = config.clone();
            is_mute.spawn(async move { ha::is_mute(&config, &keys, &head).await });
        }
        Ok(Self { child, file, certificate, is_mute })
    }

    fn has_proved_mute(&mut self) -> bool {
        match self.is_mute.try_join_next().map(|found| found?) {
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

    /// It hands on the streams that it leads, which spares the others an election.
    async fn stop(mut self) -> anyhow::Result<()> {
        self.signal(Signal::SIGINT)?;
        if timeout(STOPS_WITHIN, self.child.wait()).await.is_err() {
            self.child.kill().await?;
        }
        Ok(())
    }
}

pub async fn run(paths: &Paths) -> anyhow::Result<()> {
    let program = nats_server::require().await?;
    let directory = paths.state.join("nats");
    let config: Config = files::read_toml(&paths.coordinator_file)?;
    let keys = Keys::open(&config.state_dir)?;
    let mut interrupts = Interrupts::catch()?;
    let mut server = None::<Server>;
    let mut known = None;
    let alone = Membership::new(None);
    loop {
        let membership = Membership::load(&config.state_dir)?.unwrap_or_else(|| alone.clone());
        if known.as_ref() != Some(&membership) {
            let file = ha::write_server_files(&config, &keys, &membership, &directory)?;
            if let Some(old) = server.take_if(|running| Some(&running.file) != file.as_ref()) {
                old.stop().await?;
            }
            match file.filter(|_| server.is_none()) {
                Some(file) => {
                    server = Some(Server::start(&program, &config, &membership, file).await?)
                }
                None if server.is_none() => match membership.require_member() {
                    Ok(()) => {
                        tracing::info!("this head's server starts when a third head has joined")
                    }
                    Err(removal) => tracing::warn!("{removal}"),
                },
                None => {}
            }
            for old in server_config::LONE_STORE
                .map(|name| directory.join(name))
                .into_iter()
                .filter(|_| membership.has_left_its_lone_store())
            {
                if_present(tokio::fs::remove_dir_all(old).await)?;
            }
            known = Some(membership.clone());
        }
        let certificate = tokio::fs::read(tls::server_file(&config)).await?;
        if let Some(old) =
            server.take_if(|it| it.certificate != certificate || it.has_proved_mute())
        {
            server = Some(if membership.group().is_some() {
                let file = old.file.clone();
                old.stop().await?;
                Server::start(&program, &config, &membership, file).await?
            } else {
                old.signal(Signal::SIGHUP)?;
                Server { certificate, ..old }
            });
        }
        tokio::select! {
            () = sleep(LOOK_EVERY) => {}
            () = interrupts.next() => return match server { Some(server) => server.stop().await, None => Ok(()) },
        }
        if let Some(status) =
            server.as_mut().map(|server| server.child.try_wait()).transpose()?.flatten()
        {
            anyhow::bail!("nats-server has ended with {status}");
        }
    }
}
