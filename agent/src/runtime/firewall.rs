//! Closes a task's private network to incoming connections, before its command starts.
//!
//! The rules are the init's. They live in the container's own network namespace, so they outlive the
//! agent, and the node's firewall and the runtime's settings stay as they are. An agent that is root runs
//! the init in that namespace itself. Any other has the runtime do so, which takes a second container.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};
use remuda_common::{base::units::Seconds, job::environment::Environment};
use remuda_wire::setup::{FIREWALL, RUN};

use super::{
    ContainerEngine, ContainerName, ContainerStatus, Devices, Mount, RuntimeError, private_path,
    trial::{Trial, TrialNetwork},
};
use crate::{base::off_thread, state_dir::AttemptDirectory, user::path_of};

const HELPER_TIMEOUT: Seconds = Seconds(60);

/// Puts up the firewalls of this node's tasks.
pub struct Firewall {
    pub engine: Arc<dyn ContainerEngine>,
    pub init: PathBuf,
}

impl Firewall {
    /// If the init is waiting for its firewall, puts that up and releases the command. If that is
    /// impossible, the container is killed, and the attempt's directory says why.
    pub async fn protect(
        &self,
        container: &ContainerName,
        directory: &AttemptDirectory,
        init_pid: Option<u32>,
    ) -> io::Result<()> {
        let to_check = directory.clone();
        if !off_thread(move || to_check.awaits_firewall()).await? {
            return Ok(());
        }
        let run_directory = directory.scratch("run");
        let enter = move || {
            let pid = init_pid.ok_or_else(|| io::Error::other("its init has no process id"))?;
            Ok(setns(open_network(pid, &run_directory)?, CloneFlags::CLONE_NEWNET)?)
        };
        let directory = directory.clone();
        match self.install(enter, Some(container.clone())).await {
            Ok(()) => off_thread(move || directory.record_firewall_up()).await,
            Err(error @ RuntimeError::Unreachable(_)) => Err(io::Error::other(error)),
            Err(error) => {
                let message = format!("cannot put up the task's firewall: {error}");
                self.abort(container, directory, message.clone()).await?;
                Err(io::Error::other(message))
            }
        }
    }

    /// Puts up a firewall in an empty network, to find out whether this machine can.
    pub async fn check(&self) -> Result<(), RuntimeError> {
        self.install(|| Ok(unshare(CloneFlags::CLONE_NEWNET)?), None).await
    }

    /// `enter` moves the calling thread into the network. The helper container is for when that fails.
    async fn install(
        &self,
        enter: impl FnOnce() -> io::Result<()> + Send + 'static,
        container: Option<ContainerName>,
    ) -> Result<(), RuntimeError> {
        let init = self.init.clone();
        let Err(error) = off_thread(move || install_directly(enter, &init)).await else {
            return Ok(());
        };
        // This is a network that must not be closed, by a helper container either.
        if error.kind() == io::ErrorKind::InvalidInput {
            return Err(RuntimeError::Other(error.to_string()));
        }
        tracing::debug!("a firewall needs a helper container: {error}");
        let helper = Trial {
            command: vec![private_path("init").display().to_string(), FIREWALL.to_owned()],
            env: Environment::new(),
            mounts: vec![Mount::read_only(&self.init, private_path("init"))],
            devices: Devices::default(),
            memory_limit: None,
            network: TrialNetwork::ToConfigure { of: container },
            extra_group: None,
            timeout: HELPER_TIMEOUT,
        };
        let result = self.engine.run_trial(helper).await?;
        if result.code == 0 { Ok(()) } else { Err(RuntimeError::Other(result.output)) }
    }

    async fn abort(
        &self,
        container: &ContainerName,
        directory: AttemptDirectory,
        message: String,
    ) -> io::Result<()> {
        // A container that has ended meanwhile has no network any more, which is not the node's fault.
        let status = self.engine.inspect(container).await.map_err(io::Error::other)?;
        if !matches!(status, Some(ContainerStatus::Running { .. })) {
            return Ok(());
        }
        off_thread(move || directory.record_firewall_error(&message)).await?;
        self.engine.signal(container, "SIGKILL").await.map_err(io::Error::other)?;
        self.engine.wait(container).await.map_err(io::Error::other)
    }
}

fn is_same_file(one: &Path, other: &Path) -> io::Result<bool> {
    let one = fs::metadata(one)?;
    let other = fs::metadata(other)?;
    Ok(one.dev() == other.dev() && one.ino() == other.ino())
}

/// Opens the network namespace of an attempt's init. This blocks.
///
/// A firewall in the wrong namespace would cut off another container or the whole node. The process id
/// may have been reused, or be from another PID namespace, so the process must first show that it has
/// the attempt's own directory mounted.
fn open_network(pid: u32, run_directory: &Path) -> io::Result<File> {
    // This handle stays with the one process, whatever happens to its id.
    let handle = File::open(format!("/proc/{pid}"))?;
    let process = path_of(&handle);
    let mounted = process.join("root").join(RUN.trim_start_matches('/'));
    if !is_same_file(&mounted, run_directory)? {
        return Err(io::Error::other(format!("process {pid} is not the task's init")));
    }
    let network = process.join("ns/net");
    if is_same_file(&network, Path::new("/proc/self/ns/net"))? {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "the task is on the node's network",
        ));
    }
    File::open(network)
}

/// This blocks. The thread ends with the work, so that no other work runs in the task's network.
fn install_directly(enter: impl FnOnce() -> io::Result<()> + Send, init: &Path) -> io::Result<()> {
    let work = || {
        enter()?;
        Command::new(init).arg(FIREWALL).env_clear().stdin(Stdio::null()).output()
    };
    let output = thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other("the firewall's thread panicked"))?
    })?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}
