//! The node's own network, which the tasks of a gang use. Everything here blocks.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket},
};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use remuda_client::bus::servers;
use remuda_common::{
    base::ids::NodeName,
    job::{ending::NextTry, network::Ports},
    protocol::agent::Network,
};

use crate::{Node, failure::Failure};

/// Set aside for documentation, so the route to it is the default one.
const ANYWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 9);

/// Connecting a UDP socket chooses a route, and sends nothing.
fn address_towards(other: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if other.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(other).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|address| !address.is_loopback())
}

/// That of the default route or, with none, of the first interface that is not Docker's.
pub fn likely_address() -> Option<IpAddr> {
    address_towards(ANYWHERE).or_else(|| {
        let interfaces = getifaddrs().ok()?;
        let real = interfaces.filter(|it| {
            !["docker", "br-"].iter().any(|start| it.interface_name.starts_with(start))
        });
        real.filter_map(|it| Some(IpAddr::from(it.address?.as_sockaddr_in()?.ip())))
            .find(|address| !address.is_loopback())
    })
}

/// The one that NATS sees or, where that runs on this machine, that of the default route.
pub(crate) fn own_address(node: &Node) -> Option<IpAddr> {
    node.config.address.or_else(|| {
        let nats = servers(&node.credential.borrow().welcome.as_ref()?.nats_urls).ok()?.pop()?;
        (nats.host(), nats.port())
            .to_socket_addrs()
            .ok()?
            .chain([ANYWHERE])
            .find_map(address_towards)
    })
}

/// The value of `NCCL_SOCKET_IFNAME` for a gang. Left alone, NCCL may choose the veth device of
/// another job's container, which no peer can reach.
pub(crate) fn nccl_interface(address: Option<IpAddr>) -> io::Result<String> {
    let has_the_address = |interface: &InterfaceAddress| {
        let Some(own) = interface.address else { return false };
        let v4 = own.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        let v6 = own.as_sockaddr_in6().map(|it| IpAddr::from(it.ip()));
        v4.or(v6).is_some_and(|own| Some(own) == address)
    };
    if address.is_some_and(|address| address.is_loopback()) {
        return Ok("=lo".to_owned());
    }
    Ok(match getifaddrs()?.find(has_the_address) {
        Some(interface) => format!("={}", interface.interface_name),
        // As behind NAT. Then only the devices of containers and virtual machines are ruled out.
        None => "^docker,lo,virbr,veth,br-".to_owned(),
    })
}

/// A variable would override the admin's choice in NCCL's own file.
pub(crate) fn is_nccl_interface_configured() -> bool {
    let settings = fs::read_to_string("/etc/nccl.conf").unwrap_or_default();
    settings.lines().any(|line| line.starts_with("NCCL_SOCKET_IFNAME="))
}

/// Any job on the node's network may have taken a port. The next attempt gets other ports.
pub(crate) fn require_free(Ports(first): Ports) -> Result<(), Failure> {
    for port in (first..).take(Ports::COUNT.into()) {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).map_err(|error| {
            Failure::Retry(format!("cannot give the task port {port}: {error}"), NextTry::Later)
        })?;
    }
    Ok(())
}

/// The node's own file often has its name on loopback, which frameworks would then tell their peers.
pub(crate) fn hosts_file(network: &Network, node: &NodeName) -> io::Result<String> {
    let of_node = crate::state_dir::if_present(fs::read("/etc/hosts"))?.unwrap_or_default();
    let of_node = String::from_utf8_lossy(&of_node);
    let others =
        of_node.lines().filter(|line| line.split_whitespace().all(|name| name != node.as_str()));
    Ok(format!("127.0.0.1 localhost\n{}{}\n", network.hosts, Vec::from_iter(others).join("\n")))
}
