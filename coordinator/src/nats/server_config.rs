//! The configuration of a nats-server for remuda: durable writes, TLS, and whose credentials count.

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
/// Whether a version such as `2.10.27` or `v2.11.0-beta` will do.
pub fn is_new_enough(version: &str) -> bool {
    is_at_least(version, MIN_VERSION)
}

pub(crate) fn is_at_least(version: &str, least: [u64; 3]) -> bool {
    let numbers = version.trim().trim_start_matches('v').split(['.', '-']);
    numbers.map_while(|number| number.parse().ok()).collect::<Vec<u64>>()[..] >= least[..]
}

/// nats-server reads JSON as well as its own syntax. Port 0 has it pick a free one. `certificate`
/// holds its key too.
pub fn render(
    listen: SocketAddr,
    store: &Path,
    keys: &Keys,
    certificate: Option<&Path>,
) -> anyhow::Result<Value> {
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
            "resolver": { "type": "full", "dir": store.join("accounts").to_string_lossy(), "interval": "10s" },
    });
    for (key, value) in keys.trust()?.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    if let Some(file) = certificate.map(Path::to_string_lossy) {
        config["tls"] = json!({ "cert_file": file, "key_file": file, "timeout": 10 });
    }
    Ok(config)
}

/// What the server of a head that is alone keeps in its directory.
pub const LONE_STORE: [&str; 2] = ["jetstream", "accounts"];

pub fn client_address(config: &Config) -> Result<SocketAddr, UserError> {
    let port = servers(&config.nats)?.first().map_or(0, async_nats::ServerAddr::port);
    Ok(SocketAddr::new(config.listen.ip(), port))
}

/// The heads' servers reach each other on the port after their clients'.
pub fn route_address(config: &Config) -> Result<SocketAddr, UserError> {
    client_address(config).map(|own| SocketAddr::new(own.ip(), own.port().saturating_add(1)))
}

/// What Raft calls a head's server. Its name is known only to servers that have heard it since they started.
pub(crate) fn peer_id(head: &HeadId) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let digit = |byte: &u8| char::from(DIGITS[usize::from(*byte) % DIGITS.len()]);
    Digest::of(head.0.as_bytes()).0[..8].iter().map(digit).collect()
}

/// As `HOST:PORT`.
pub(crate) fn route_of(head: &Head) -> anyhow::Result<String> {
    let (start, port) = head
        .nats
        .as_deref()
        .and_then(|url| url.rsplit_once(':'))
        .context("it has no nats-server")?;
    Ok(format!("{}:{}", start.trim_start_matches("tls://"), port.parse::<u16>()?.saturating_add(1)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peer_id_is_the_one_that_the_server_logs() {
        assert_eq!(super::peer_id(&super::HeadId("head3-d4104089".to_owned())), "0kyNfsFV");
    }

    #[test]
    fn versions_compare_by_number() {
        for (version, will_do) in [
            ("2.9.25", false),
            ("2.10.9", false),
            ("v2.10.23\n", true),
            ("2.11.0-RC.1", true),
            ("", false),
        ] {
            assert_eq!(super::is_new_enough(version), will_do, "{version}");
        }
    }
}
