//! The running Docker daemon: what its API reports, and the process behind its socket.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::Deserialize;
use tokio::{fs, net::UnixStream, process::Command};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The socket that `docker.socket` listens on for `docker.service`.
const SYSTEMD_SOCKET: &str = "/run/docker.sock";
const INIT_PID: i32 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Info {
    #[serde(default)]
    pub live_restore_enabled: bool,
    swarm: Option<Swarm>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Swarm {
    #[serde(default)]
    local_node_state: String,
}

impl Info {
    /// A Swarm that is pending, locked or in error counts too.
    pub fn is_in_swarm(&self) -> bool {
        self.swarm
            .as_ref()
            .is_some_and(|swarm| !matches!(swarm.local_node_state.as_str(), "" | "inactive"))
    }
}

pub struct Api {
    client: reqwest::Client,
}

impl Api {
    pub fn new(socket: &Path) -> anyhow::Result<Self> {
        let builder = reqwest::Client::builder().no_proxy().unix_socket(socket).tls_certs_only([]);
        Ok(Self { client: builder.timeout(REQUEST_TIMEOUT).build()? })
    }

    pub async fn info(&self) -> anyhow::Result<Info> {
        let request = async {
            let response = self.client.get("http://localhost/info").send().await?;
            response.error_for_status()?.json().await
        };
        request.await.context("cannot read Docker's settings")
    }
}

pub struct Process {
    pid: Pid,
    arguments: Vec<OsString>,
}

impl Process {
    /// Finds the dockerd by its socket and not by its name, since a machine may run several.
    pub async fn serving(socket: &Path) -> anyhow::Result<Self> {
        Self::find(socket).await.with_context(|| {
            format!(
                "Docker is left alone because the dockerd behind {} cannot be found",
                socket.display()
            )
        })
    }

    async fn find(socket: &Path) -> anyhow::Result<Self> {
        let listener = UnixStream::connect(socket).await?.peer_cred()?;
        // The kernel reports pid 0 for a process in another pid namespace.
        let mut pid = listener.pid().unwrap_or(0);
        if pid == INIT_PID && fs::canonicalize(socket).await? == Path::new(SYSTEMD_SOCKET) {
            pid = main_pid_of_docker_service().await?;
        }
        ensure!(pid > 0, "its process is not visible from here");
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).await?;
        ensure!(name.trim() == "dockerd", "the socket is served by `{}`", name.trim());
        let command_line = fs::read(format!("/proc/{pid}/cmdline")).await?;
        let arguments = command_line.split(|byte| *byte == 0).map(OsStr::from_bytes);
        Ok(Self { pid: Pid::from_raw(pid), arguments: arguments.map(OsStr::to_owned).collect() })
    }

    /// The `--live-restore` flag as it was given, with or without a value.
    pub fn live_restore_flag(&self) -> Option<&str> {
        let mut arguments = self.arguments.iter().filter_map(|argument| argument.to_str());
        arguments.find(|argument| argument.split('=').next() == Some("--live-restore"))
    }

    /// The file that `--config-file` names. The last such flag counts, as it does for dockerd.
    pub fn config_file(&self) -> Option<PathBuf> {
        let mut file = None;
        let mut arguments = self.arguments.iter();
        while let Some(argument) = arguments.next() {
            if argument == "--config-file" {
                file = arguments.next().map(OsString::as_os_str);
            } else if let Some(value) = argument.as_bytes().strip_prefix(b"--config-file=") {
                file = Some(OsStr::from_bytes(value));
            }
        }
        // A relative path starts at dockerd's working directory. An absolute one replaces that.
        Some(PathBuf::from(format!("/proc/{}/cwd", self.pid)).join(file?))
    }

    /// Sends SIGHUP, which is all that `systemctl reload docker` does, and needs no systemd.
    pub fn reload(&self) -> anyhow::Result<()> {
        kill(self.pid, Signal::SIGHUP).context("cannot tell dockerd to reload")
    }
}

/// With socket activation, the kernel names systemd as the socket's listener.
async fn main_pid_of_docker_service() -> anyhow::Result<i32> {
    let output = Command::new("systemctl")
        .args(["show", "--property=MainPID", "--value", "docker.service"])
        .output()
        .await
        .context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "systemctl failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let pid = String::from_utf8_lossy(&output.stdout).trim().parse();
    pid.context("systemd names no process of docker.service")
}
