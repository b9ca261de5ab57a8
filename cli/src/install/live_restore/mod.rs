//! Turns on Docker's `live-restore`, so that a restart of Docker stops no job.
//!
//! Docker is only ever reloaded. A restart would stop the containers that run on the machine already.

mod daemon_json;
mod dockerd;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use anyhow::{bail, ensure};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use self::{
    daemon_json::Edit,
    dockerd::{Api, Process},
};
use crate::{local::paths::Paths, output};

const DEFAULT_CONFIG_FILE: &str = "/etc/docker/daemon.json";
const RELOAD_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Setup {
    socket: PathBuf,
    /// The file that dockerd reads unless it has `--config-file`.
    default_config_file: PathBuf,
    reload_timeout: Duration,
    /// Why Docker must not be changed, if the admin has ruled that out.
    reason_to_keep: Option<&'static str>,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    AlreadyOn,
    /// The file had the setting, but Docker had not read it yet.
    Reloaded(PathBuf),
    EditedAndReloaded(PathBuf),
}

/// Turns the setting on for the Docker at `socket`, and tells the admin what happened. A node works
/// without the setting, so a failure is only a warning.
pub async fn turn_on(paths: &Paths, socket: PathBuf, keep_docker_config: bool) {
    let reason_to_keep = if keep_docker_config {
        Some("--keep-docker-config was given")
    } else if paths.has_custom_root {
        Some("REMUDA_ROOT is set")
    } else {
        None
    };
    let setup = Setup {
        socket,
        default_config_file: DEFAULT_CONFIG_FILE.into(),
        reload_timeout: RELOAD_TIMEOUT,
        reason_to_keep,
    };
    output::note(match setup.run().await {
        Ok(Outcome::AlreadyOn) => "Docker's live-restore is on already".to_owned(),
        Ok(Outcome::Reloaded(file)) => format!(
            "reloaded Docker, which had not yet read `\"live-restore\": true` in {}; a restart of Docker now stops no job",
            file.display()
        ),
        Ok(Outcome::EditedAndReloaded(file)) => format!(
            "set `\"live-restore\": true` in {} and reloaded Docker; a restart of Docker now stops no job",
            file.display()
        ),
        Err(error) => format!(
            "Docker's live-restore is not turned on, so restarting or upgrading Docker stops every job: {error:#}"
        ),
    });
}

impl Setup {
    async fn run(&self) -> anyhow::Result<Outcome> {
        let api = Api::new(&self.socket)?;
        let info = api.info().await?;
        if info.live_restore_enabled {
            return Ok(Outcome::AlreadyOn);
        }
        if let Some(reason) = self.reason_to_keep {
            bail!("Docker is left alone because {reason}");
        }
        // A reload would accept the setting, and dockerd would then fail at its next start.
        ensure!(
            !info.is_in_swarm(),
            "Docker is left alone because it is in a Swarm, which cannot run with live-restore"
        );
        let process = Process::serving(&self.socket).await?;
        // dockerd refuses to start with a setting that is both a flag and in its file.
        if let Some(flag) = process.live_restore_flag() {
            bail!("Docker is left alone because dockerd runs with `{flag}`; remove that flag");
        }

        let file = process.config_file().unwrap_or_else(|| self.default_config_file.clone());
        let path = file.clone();
        let Some(edit) = spawn_blocking(move || Edit::apply(&path)).await?? else {
            self.reload(&api, &process).await?;
            return Ok(Outcome::Reloaded(file));
        };
        let Err(cause) = self.reload(&api, &process).await else {
            return Ok(Outcome::EditedAndReloaded(file));
        };
        let file = file.display();
        match spawn_blocking(move || edit.undo()).await? {
            Ok(()) => bail!("{cause:#}; the change to {file} is undone"),
            Err(error) => bail!("{cause:#}; the change to {file} could not be undone: {error:#}"),
        }
    }

    /// dockerd only logs a configuration that it refuses, so success is read from its API.
    async fn reload(&self, api: &Api, process: &Process) -> anyhow::Result<()> {
        process.reload()?;
        let deadline = Instant::now() + self.reload_timeout;
        loop {
            match api.info().await {
                Ok(info) if info.live_restore_enabled => return Ok(()),
                _ if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                Ok(_) => bail!(
                    "Docker did not take the setting when it was reloaded (`journalctl -u docker` has the cause)"
                ),
                Err(error) => return Err(error.context("Docker does not answer after a reload")),
            }
        }
    }
}
