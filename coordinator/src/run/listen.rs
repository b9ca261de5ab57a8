//! Opens the ports and the socket that remuda's services listen on.

use std::{fs, io, net::SocketAddr, os::unix::fs::PermissionsExt, path::Path};

use anyhow::Context;
use remuda_client::files;
use remuda_common::base::error::UserError;
use tokio::net::{TcpListener, UnixListener};

/// Listens on a TCP address, with a helpful error if its port is taken.
pub async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            let message = format!("port {} is already in use on {}", address.port(), address.ip());
            Err(UserError::new(message).hint("stop what holds it, or choose another port").into())
        }
        other => other.with_context(|| format!("cannot listen on {address}")),
    }
}

/// Listens on a Unix socket that any user may connect to. A stale socket file is replaced.
pub fn listen_locally(socket: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        anyhow::ensure!(
            std::os::unix::net::UnixStream::connect(socket).is_err(),
            "another of remuda's services has it"
        );
        fs::create_dir_all(files::directory_of(socket))?;
        files::if_present(fs::remove_file(socket))?;
        let listener = UnixListener::bind(socket)?;
        fs::set_permissions(socket, fs::Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", socket.display()))
}
