//! The nats-server that `remuda dev` runs as its child.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use nix::{
    sys::signal::Signal,
    unistd::{getegid, geteuid},
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStderr, Command},
};

pub const OFFICIAL_IMAGE: &str = "nats:2.10.27";
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// How nats-server is run.
pub enum Program {
    Installed(PathBuf),
    Image { image: String, container: String },
}

impl Program {
    /// Chooses the image that was asked for, or else an installed server that is new enough, or else the
    /// official image.
    pub async fn find(image: Option<String>, container: String) -> Self {
        if let Some(image) = image {
            return Self::Image { image, container };
        }
        match crate::local::nats_server::require().await {
            Ok(path) => Self::Installed(path),
            Err(error) => {
                tracing::info!("{}; using {OFFICIAL_IMAGE}", error.message);
                Self::Image { image: OFFICIAL_IMAGE.to_owned(), container }
            }
        }
    }

    fn command(&self, directory: &Path) -> Command {
        let (image, container) = match self {
            Self::Installed(path) => return Command::new(path),
            Self::Image { image, container } => (image, container),
        };
        let mut command = Command::new("docker");
        let directory = directory.display();
        let user = format!("--user={}:{}", geteuid(), getegid());
        command.args(["run", "--rm", "--network=host", "--name", container, &user]);
        command.args([&format!("--volume={directory}:{directory}"), "--", image]);
        command
    }

    /// Removes the container of an earlier run. A container can outlive the `docker run`
    /// that started it, and two servers must never share one store.
    async fn remove_container(&self) -> anyhow::Result<()> {
        let Self::Image { container, .. } = self else { return Ok(()) };
        let docker = async |arguments: &[&str]| {
            let output = Command::new("docker").args(arguments).arg(container).output().await;
            output.context("cannot run `docker`, and no nats-server is installed")
        };
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        loop {
            // This does not wait for a removal that `--rm` has already begun.
            let stderr = docker(&["rm", "--force"]).await?.stderr;
            if !docker(&["container", "inspect"]).await?.status.success() {
                return Ok(());
            }
            if Instant::now() > deadline {
                bail!("cannot remove {container}: {}", String::from_utf8_lossy(&stderr).trim());
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// A running nats-server, and its log.
pub struct Server {
    pub address: SocketAddr,
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Server {
    /// Starts the server, and waits until it is ready. Call this from the main thread, because the
    /// server is signalled when the calling thread ends.
    pub async fn start(program: &Program, config: &Path) -> anyhow::Result<Self> {
        program.remove_container().await?;
        let mut command = program.command(config.parent().unwrap_or(config));
        command.arg("--config").arg(config).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(Stdio::piped());
        // `docker run` passes SIGTERM on, and could not pass SIGKILL.
        let signal = if matches!(program, Program::Image { .. }) {
            Signal::SIGTERM
        } else {
            Signal::SIGKILL
        };
        crate::local::nats_server::end_with_this_thread(&mut command, signal);
        let mut child = command.spawn().context("cannot start nats-server")?;
        let mut log = BufReader::new(child.stderr.take().context("no stderr")?).lines();

        let mut address = None;
        let mut error_lines = Vec::new();
        while let Some(line) = log.next_line().await? {
            if let Some((_, listening)) = line.split_once("Listening for client connections on ") {
                address = listening.trim().parse().ok();
            } else if line.contains("Server is ready")
                && let Some(address) = address
            {
                return Ok(Self { address, child, log });
            } else if !line.contains("[INF]") && error_lines.len() < 20 {
                error_lines.push(line);
            }
        }
        bail!("nats-server did not start:\n{}", error_lines.join("\n"))
    }

    /// Passes on the server's warnings, and restarts the server if it dies.
    pub async fn keep_running(&mut self, program: &Program, config: &Path) -> anyhow::Result<()> {
        loop {
            while let Some(line) = self.log.next_line().await? {
                if !line.contains("[INF]") {
                    tracing::warn!("nats-server: {line}");
                }
            }
            tracing::warn!(
                "nats-server ended with {}; starting it again",
                self.child.wait().await?
            );
            tokio::time::sleep(RETRY_PAUSE).await;
            *self = Self::start(program, config).await?;
        }
    }

    /// Kills the server. Every acknowledged write is already on disk, so there is nothing to wait for.
    pub async fn stop(mut self, program: &Program) -> anyhow::Result<()> {
        if self.child.try_wait()?.is_none() {
            self.child.kill().await?;
        }
        program.remove_container().await
    }
}
