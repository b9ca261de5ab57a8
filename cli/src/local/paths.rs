//! Where remuda keeps its files on this machine.

use std::{env, path::PathBuf};

use remuda_client::SOCKET_SCHEME;
use remuda_common::protocol::agent::ApiEndpoint;

/// Where an installation keeps its files. `REMUDA_ROOT` moves them all under one directory.
pub struct Paths {
    pub is_moved: bool,
    pub etc: PathBuf,
    pub state: PathBuf,
    pub socket: PathBuf,
    pub coordinator_file: PathBuf,
    pub agent_file: PathBuf,
}

impl Paths {
    pub fn find() -> Self {
        let moved = env::var_os("REMUDA_ROOT").and_then(|root| std::path::absolute(root).ok());
        let root = moved.clone().unwrap_or_else(|| "/".into());
        let etc = root.join("etc/remuda");
        Self {
            is_moved: moved.is_some(),
            state: root.join("var/lib/remuda"),
            socket: root.join("run/remuda/api.sock"),
            coordinator_file: etc.join("coordinator.toml"),
            agent_file: etc.join("agent.toml"),
            etc,
        }
    }

    pub fn relay_state(&self) -> PathBuf {
        self.state.join("relay")
    }

    pub fn local_link(&self) -> ApiEndpoint {
        socket_link(&self.socket)
    }
}

pub fn socket_link(socket: &std::path::Path) -> ApiEndpoint {
    ApiEndpoint::to(format!("{SOCKET_SCHEME}{}", socket.display()), None, None)
}

pub fn coordinator_directory(root: &std::path::Path) -> PathBuf {
    root.join("state/coordinator")
}
