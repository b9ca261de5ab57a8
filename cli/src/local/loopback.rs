//! Finds out which account is at the other end of a loopback connection.

use std::{io, net::Ipv4Addr};

use anyhow::ensure;
use tokio::net::TcpStream;

/// Others on a login node can reach its loopback too.
pub async fn require_own_account(local: &TcpStream) -> anyhow::Result<()> {
    let theirs = local.peer_addr()?.port();
    let ours = local.local_addr()?.port();
    let uid = tokio::task::spawn_blocking(move || uid_of(theirs, ours)).await??;
    ensure!(
        uid == Some(nix::unistd::geteuid().as_raw()),
        "refused a connection that is not from your own account"
    );
    Ok(())
}

/// Of the socket that has connected from one loopback port to another. This blocks.
fn uid_of(from: u16, to: u16) -> io::Result<Option<u32>> {
    // A socket that has been closed is shown as root's, in no process's inode.
    let is_open = |inode: &str| inode != "0";
    let address =
        |port: u16| format!("{:08X}:{port:04X}", u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets()));
    for table in ["/proc/net/tcp", "/proc/net/tcp6"]
        .into_iter()
        .filter(|table| std::path::Path::new(table).exists())
    {
        for line in std::fs::read_to_string(table)?.lines() {
            if let [_, local, remote, _, _, _, _, uid, _, inode, ..] =
                line.split_whitespace().collect::<Vec<_>>()[..]
                && local.ends_with(&address(from))
                && remote.ends_with(&address(to))
                && is_open(inode)
            {
                return Ok(uid.parse().ok());
            }
        }
    }
    Ok(None)
}
