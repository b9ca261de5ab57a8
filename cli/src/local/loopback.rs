//! Finds out which account is at the other end of a loopback connection.

use std::{fs, io, net::Ipv4Addr};

use anyhow::ensure;
use remuda_client::files::if_present;
use tokio::net::TcpStream;

/// Fails unless the connection comes from this process's own user. On a shared machine, every user can
/// reach a port on loopback.
pub async fn require_own_account(connection: &TcpStream) -> anyhow::Result<()> {
    let peer_port = connection.peer_addr()?.port();
    let local_port = connection.local_addr()?.port();
    let uid = tokio::task::spawn_blocking(move || socket_owner(peer_port, local_port)).await??;
    ensure!(
        uid == Some(nix::unistd::geteuid().as_raw()),
        "refused a connection that is not from your own account"
    );
    Ok(())
}

/// A loopback address as `/proc/net/tcp` writes it. In `tcp6`, a mapped address ends with the same text.
fn proc_address(port: u16) -> String {
    format!("{:08X}:{port:04X}", u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets()))
}

/// The uid of the socket that has connected from one loopback port to another. This blocks.
fn socket_owner(from_port: u16, to_port: u16) -> io::Result<Option<u32>> {
    let from = proc_address(from_port);
    let to = proc_address(to_port);
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let text = if_present(fs::read_to_string(table))?.unwrap_or_default();
        for line in text.lines() {
            let columns: Vec<&str> = line.split_whitespace().collect();
            let [_, local, remote, _, _, _, _, uid, _, inode, ..] = columns[..] else { continue };
            // A closed socket has inode 0, and is shown as root's whoever owned it.
            if local.ends_with(&from) && remote.ends_with(&to) && inode != "0" {
                return Ok(uid.parse().ok());
            }
        }
    }
    Ok(None)
}
