//! The configuration of a nats-server for remuda: durable writes, TLS, and which credentials it
//! accepts.

use std::{net::SocketAddr, path::Path};

use anyhow::Context;
use remuda_client::bus::servers;
use remuda_common::{
    base::error::UserError,
    job::bundle::Digest,
    protocol::heads::{Head, HeadId},
};
use serde_json::{Value, json};

use crate::{auth::keys::Keys, config::Config};

/// The oldest nats-server that remuda accepts.
pub const MIN_VERSION: [u64; 3] = [2, 10, 23];
/// Whether remuda accepts a version such as `2.10.27` or `v2.11.0-beta`.
pub fn is_new_enough(version: &str) -> bool {
    is_at_least(version, MIN_VERSION)
}

pub(crate) fn is_at_least(version: &str, minimum: [u64; 3]) -> bool {
    let numbers = version.trim().trim_start_matches('v').split(['.', '-']);
    let numbers: Vec<u64> = numbers.map_while(|number| number.parse().ok()).collect();
    numbers[..] >= minimum[..]
}

/// The configuration of a single server, as JSON, which nats-server reads as well as its own
/// syntax. With port 0, the server picks a free port. The file `certificate` must also hold the
/// key.
pub fn render(
    listen: SocketAddr,
    store: &Path,
    keys: &Keys,
    certificate: Option<&Path>,
) -> anyhow::Result<Value> {
    // The server prefers a definition of an account that it has stored, even if an earlier operator signed it.
    let accounts = if keys.has_rotated_nats_keys() {
        format!("accounts-{}", hex::encode(&keys.id().0.0[..4]))
    } else {
        "accounts".to_owned()
    };
    let mut config = json!({
            "host": listen.ip(),
            "port": if listen.port() == 0 { -1 } else { i32::from(listen.port()) },
            "jetstream": {
                "store_dir": store.to_string_lossy(),
                // By default a write is acknowledged up to two minutes before it is on disk.
                "sync_interval": "always",
                // Each stream has its own limit. This only keeps their sum from being refused.
                "max_file_store": 1u64 << 44,
            },
            "resolver": { "type": "full", "dir": store.join(accounts).to_string_lossy(), "interval": "10s" },
    });
    for (key, value) in keys.trust()?.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    if let Some(file) = certificate.map(Path::to_string_lossy) {
        config["tls"] = json!({ "cert_file": file, "key_file": file, "timeout": 10 });
    }
    Ok(config)
}

/// The subdirectories that a single head's server keeps its data in.
pub const LONE_STORE: [&str; 2] = ["jetstream", "accounts"];

/// Where this head's server listens for clients.
pub fn client_address(config: &Config) -> Result<SocketAddr, UserError> {
    let port = servers(&config.nats)?.first().map_or(0, async_nats::ServerAddr::port);
    Ok(SocketAddr::new(config.listen.ip(), port))
}

/// Where this head's server listens for the other heads' servers: on the port after the clients'
/// port.
pub fn route_address(config: &Config) -> Result<SocketAddr, UserError> {
    let clients = client_address(config)?;
    Ok(SocketAddr::new(clients.ip(), clients.port().saturating_add(1)))
}

/// The id of a head's server in Raft, computed as nats-server does. A server knows a peer's name
/// only if it has heard from that peer since it started, so requests use this id.
pub(crate) fn peer_id(head: &HeadId) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let digit = |byte: &u8| char::from(DIGITS[usize::from(*byte) % DIGITS.len()]);
    Digest::of(head.0.as_bytes()).0[..8].iter().map(digit).collect()
}

/// Where the other servers reach a head's server, as `HOST:PORT`.
pub(crate) fn route_of(head: &Head) -> anyhow::Result<String> {
    let (host, port) = head
        .nats
        .as_deref()
        .and_then(|url| url.rsplit_once(':'))
        .context("it has no nats-server")?;
    Ok(format!("{}:{}", host.trim_start_matches("tls://"), port.parse::<u16>()?.saturating_add(1)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peer_id_is_the_one_that_the_server_logs() {
        assert_eq!(super::peer_id(&super::HeadId("head3-d4104089".to_owned())), "0kyNfsFV");
    }

    #[test]
    fn versions_compare_by_number() {
        for (version, is_accepted) in [
            ("2.9.25", false),
            ("2.10.9", false),
            ("v2.10.23\n", true),
            ("2.11.0-RC.1", true),
            ("", false),
        ] {
            assert_eq!(super::is_new_enough(version), is_accepted, "{version}");
        }
    }
}
