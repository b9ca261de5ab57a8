//! Where remuda keeps its files on this machine.

use std::{
    env,
    path::{self, Path, PathBuf},
};

use remuda_client::SOCKET_SCHEME;
use remuda_common::protocol::agent::ApiEndpoint;

/// The paths of an installation. `REMUDA_ROOT` moves them all under one directory.
pub struct Paths {
    /// Whether `REMUDA_ROOT` is set. Such an installation leaves systemd and Docker's settings alone.
    pub has_custom_root: bool,
    pub etc: PathBuf,
    pub state: PathBuf,
    pub socket: PathBuf,
    pub coordinator_file: PathBuf,
    pub agent_file: PathBuf,
}

impl Paths {
    pub fn find() -> Self {
        let custom_root = env::var_os("REMUDA_ROOT").and_then(|root| path::absolute(root).ok());
        let root = custom_root.as_deref().unwrap_or(Path::new("/"));
        let etc = root.join("etc/remuda");
        Self {
            has_custom_root: custom_root.is_some(),
            state: root.join("var/lib/remuda"),
            socket: root.join("run/remuda/api.sock"),
            coordinator_file: etc.join("coordinator.toml"),
            agent_file: etc.join("agent.toml"),
            etc,
        }
    }

    /// The state directory of a login host. Its presence marks the machine as one.
    pub fn relay_state(&self) -> PathBuf {
        self.state.join("relay")
    }

    /// The coordinator, as this machine's own users reach it.
    pub fn socket_endpoint(&self) -> ApiEndpoint {
        socket_endpoint(&self.socket)
    }
}

/// A coordinator on a Unix socket, which knows the caller without a token.
pub fn socket_endpoint(socket: &Path) -> ApiEndpoint {
    ApiEndpoint::new(format!("{SOCKET_SCHEME}{}", socket.display()), None, None)
}

/// The coordinator's state directory, inside the directory of a `remuda dev`.
pub fn dev_coordinator_directory(dev_directory: &Path) -> PathBuf {
    dev_directory.join("state/coordinator")
}
