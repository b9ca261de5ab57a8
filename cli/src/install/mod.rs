//! Setting machines up: `init`, `join`, `restore`, `repair` and `doctor`.

pub mod backup;
pub mod doctor;
mod head;
pub mod init;
pub mod join;
mod join_head;
mod live_restore;
pub mod repair;
mod services;
mod settings;

use std::{env, path::PathBuf};

use remuda_client::SOCKET_SCHEME;
use remuda_common::{base::error::UserError, protocol::agent::ApiEndpoint};

/// Where an installation keeps its files. `REMUDA_ROOT` moves them all under one directory.
pub struct Places {
    is_moved: bool,
    pub etc: PathBuf,
    pub state: PathBuf,
    pub socket: PathBuf,
    pub coordinator_file: PathBuf,
    pub agent_file: PathBuf,
}

impl Places {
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

fn act_as_root(command: &str) -> Result<(), UserError> {
    if nix::unistd::geteuid().is_root() {
        // The services' own user must get through the directories that this makes.
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
        Ok(())
    } else {
        Err(UserError::new(format!("`remuda {command}` needs root"))
            .hint("run it with sudo; `remuda dev` needs none"))
    }
}

fn socket_link(socket: &std::path::Path) -> ApiEndpoint {
    ApiEndpoint::to(format!("{SOCKET_SCHEME}{}", socket.display()), None, None)
}
