//! The node's own network, which gangs and jobs with `--network host` use. Everything here blocks.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, TcpListener},
};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use remuda_client::files::if_present;
use remuda_common::{
    base::ids::NodeName,
    job::{ending::NextTry, network::Ports},
    protocol::agent::Network,
};

use crate::failure::Failure;

fn address_of(interface: &InterfaceAddress) -> Option<IpAddr> {
    let address = interface.address?;
    match address.as_sockaddr_in() {
        Some(v4) => Some(v4.ip().into()),
        None => Some(address.as_sockaddr_in6()?.ip().into()),
    }
}

/// The value of `NCCL_SOCKET_IFNAME` for a gang, given the node's address. By default, NCCL may choose
/// the veth device of another job's container, which no peer can reach.
pub fn nccl_interface(address: Option<IpAddr>) -> io::Result<String> {
    if address.is_some_and(|address| address.is_loopback()) {
        return Ok("=lo".to_owned());
    }
    let has_address =
        |interface: &InterfaceAddress| address.is_some() && address_of(interface) == address;
    Ok(match getifaddrs()?.find(has_address) {
        Some(interface) => format!("={}", interface.interface_name),
        // Behind NAT no interface has the address. Only those of containers and virtual machines are
        // ruled out then.
        None => "^docker,lo,virbr,veth,br-".to_owned(),
    })
}

/// Whether the admin has chosen an interface in NCCL's own file, which a variable would override.
pub fn is_nccl_interface_configured() -> bool {
    let settings = fs::read_to_string("/etc/nccl.conf").unwrap_or_default();
    settings.lines().any(|line| line.starts_with("NCCL_SOCKET_IFNAME="))
}

/// Checks a task's ports, which any job on the node's network may have taken. After a failure, the next
/// attempt gets other ports.
pub fn require_free(Ports(first): Ports) -> Result<(), Failure> {
    for port in (first..).take(Ports::COUNT.into()) {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).map_err(|error| {
            Failure::Retry(format!("cannot give the task port {port}: {error}"), NextTry::Later)
        })?;
    }
    Ok(())
}

/// The /etc/hosts of a gang's task. It leaves out the node's own lines for its name, which often give a
/// loopback address that frameworks would then pass to their peers.
pub fn hosts_file(network: &Network, node: &NodeName) -> io::Result<String> {
    let of_node = if_present(fs::read("/etc/hosts"))?.unwrap_or_default();
    let of_node = String::from_utf8_lossy(&of_node);
    let names_node = |line: &str| line.split_whitespace().any(|name| name == node.as_str());
    let other_lines: Vec<_> = of_node.lines().filter(|line| !names_node(line)).collect();
    Ok(format!("127.0.0.1 localhost\n{}{}\n", network.hosts, other_lines.join("\n")))
}
