//! The node's name, and the address at which other nodes reach it. Everything here blocks.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use nix::ifaddrs::getifaddrs;
use remuda_client::bus::servers;
use remuda_common::base::{error::UserError, ids::NodeName};

/// An address that is reserved for documentation, so the route to it is the default route.
const ANYWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 9);

/// The host name, without its domain.
pub fn default_node_name() -> Result<NodeName, UserError> {
    let hostname = gethostname::gethostname();
    hostname.to_string_lossy().split('.').next().unwrap_or_default().parse()
}

/// This node's address on the route to another, unless that is loopback. Connecting a UDP socket
/// chooses a route, and sends nothing.
fn address_towards(other: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if other.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(other).ok()?;
    let address = socket.local_addr().ok()?.ip();
    (!address.is_loopback()).then_some(address)
}

/// The address on the default route or, if there is no such route, that of the first interface that
/// is not a bridge for containers.
pub fn likely_address() -> Option<IpAddr> {
    if let Some(address) = address_towards(ANYWHERE) {
        return Some(address);
    }
    let is_bridge = |name: &str| name.starts_with("docker") || name.starts_with("br-");
    getifaddrs()
        .ok()?
        .filter(|interface| !is_bridge(&interface.interface_name))
        .filter_map(|interface| Some(IpAddr::from(interface.address?.as_sockaddr_in()?.ip())))
        .find(|address| !address.is_loopback())
}

/// The address that NATS sees or, if NATS runs on this machine, the address on the default route.
pub fn address_seen_by_nats(nats_urls: &str) -> Option<IpAddr> {
    let server = servers(nats_urls).ok()?.pop()?;
    let addresses = (server.host(), server.port()).to_socket_addrs().ok()?;
    addresses.chain([ANYWHERE]).find_map(address_towards)
}
