//! The child processes that call the driver, each a hidden subcommand of the agent's own program.
//!
//! The agent never calls NVML itself. A hung driver can block its caller beyond even SIGKILL, and only
//! a new process notices a driver that has been installed or upgraded.

use std::{
    env,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, ensure};
use remuda_common::base::units::Seconds;
use serde::Serialize;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    sync::Mutex,
    time::timeout,
};

use super::{
    cuda_test,
    nvml::{self, MemoryLimit},
};
use crate::{base::shell::NOTIFY_SOCKET, gpu::Probe};

/// Prints one [`Probe`].
const PROBE_SUBCOMMAND: &str = "read-nvml";
/// Prints Xid events until its parent has gone.
const WATCH_SUBCOMMAND: &str = "watch-nvml";
/// Sets the limit in [`LIMIT_VARIABLE`].
const LIMIT_SUBCOMMAND: &str = "limit-gpu-memory";
/// Tests the first visible GPU, and prints the report. It runs inside a container.
pub const TEST_SUBCOMMAND: &str = "test-cuda";

/// Carries a [`MemoryLimit`], as JSON, to the child that sets it.
const LIMIT_VARIABLE: &str = "REMUDA_GPU_MEMORY_LIMIT";
const MAX_PROBE_BYTES: u64 = 16 << 20;

/// The child's side. Returns `None` unless the first argument is one of the subcommands. The second
/// argument, if there is one, is the path of NVML's library.
pub fn run_from_arguments() -> Option<anyhow::Result<()>> {
    let mut arguments = env::args_os().skip(1);
    let subcommand = arguments.next()?;
    let library = arguments.next().map(PathBuf::from);
    let library = library.as_deref();
    match subcommand.to_str()? {
        PROBE_SUBCOMMAND => Some(print_json(&nvml::read(library))),
        WATCH_SUBCOMMAND => Some(nvml::watch_xids(library, print_json)),
        LIMIT_SUBCOMMAND => Some(set_requested_limit(library)),
        TEST_SUBCOMMAND => Some(print_json(&cuda_test::run())),
        _ => None,
    }
}

fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    // The driver's library may have left a line of its own unfinished.
    Ok(writeln!(io::stdout(), "\n{}", serde_json::to_string(value)?)?)
}

fn set_requested_limit(library: Option<&Path>) -> anyhow::Result<()> {
    let request = env::var(LIMIT_VARIABLE).context("this is only for remuda's agent to run")?;
    nvml::set_memory_limit(library, &serde_json::from_str(&request)?)
}

/// The agent's side, which starts the children.
pub struct Helpers {
    nvml_library: Option<PathBuf>,
    timeout: Seconds,
    /// A probe that has timed out. No other probe starts until this child has died.
    stuck_probe: Mutex<Option<Child>>,
}

impl Helpers {
    pub fn new(nvml_library: Option<PathBuf>, timeout: Seconds) -> Self {
        Self { nvml_library, timeout, stuck_probe: Mutex::new(None) }
    }

    pub fn nvml_library(&self) -> Option<&Path> {
        self.nvml_library.as_deref()
    }

    fn command(&self, subcommand: &str) -> Command {
        // This path still leads to the running program after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("remuda")
            .arg(subcommand)
            .args(self.nvml_library())
            .env_remove(NOTIFY_SOCKET)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    pub fn spawn_xid_watcher(&self) -> io::Result<Child> {
        self.command(WATCH_SUBCOMMAND).spawn()
    }

    pub async fn set_memory_limit(&self, limit: &MemoryLimit) -> anyhow::Result<()> {
        let mut command = self.command(LIMIT_SUBCOMMAND);
        command.env(LIMIT_VARIABLE, serde_json::to_string(limit)?).stderr(Stdio::piped());
        let output = timeout(self.timeout.duration(), command.output()).await;
        let output =
            output.with_context(|| format!("NVML did not answer within {}", self.timeout))??;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", stderr.trim().trim_start_matches("error: "));
        Ok(())
    }

    pub async fn probe(&self) -> Probe {
        match self.run_probe().await {
            Ok(Some(probe)) => probe,
            Ok(None) => Probe::failed(&format!(
                "NVML did not answer within {}; the NVIDIA driver may be hung",
                self.timeout
            )),
            Err(error) => Probe::failed(&format!("the GPU probe failed: {error:#}")),
        }
    }

    /// Returns `None` if this probe has timed out, or an earlier one is still stuck.
    async fn run_probe(&self) -> anyhow::Result<Option<Probe>> {
        let mut stuck_probe = self.stuck_probe.lock().await;
        if let Some(stuck) = &mut *stuck_probe
            && stuck.try_wait()?.is_none()
        {
            return Ok(None);
        }
        let mut child = self.command(PROBE_SUBCOMMAND).spawn()?;
        let mut output = Vec::new();
        let finish = async {
            if let Some(stdout) = child.stdout.as_mut() {
                stdout.take(MAX_PROBE_BYTES).read_to_end(&mut output).await?;
            }
            child.wait().await
        };
        let Ok(status) = timeout(self.timeout.duration(), finish).await else {
            child.start_kill()?;
            *stuck_probe = Some(child);
            return Ok(None);
        };
        let status = status?;
        ensure!(status.success(), "it ended with {status}");
        // The driver's library may print notices of its own first.
        let last_line = output.trim_ascii_end().rsplit(|byte| *byte == b'\n').next();
        Ok(Some(serde_json::from_slice(last_line.unwrap_or_default())?))
    }
}
