//! The configuration of a nats-server for remuda: durable writes, TLS, and whose credentials count.

use std::{net::SocketAddr, path::Path};

use serde_json::{Value, json};

use crate::keys::Keys;

/// The oldest nats-server that remuda accepts.
pub const LEAST_VERSION: [u64; 3] = [2, 10, 23];
/// Whether a version such as `2.10.27` or `v2.11.0-beta` will do.
pub fn is_new_enough(version: &str) -> bool {
    let numbers = version.trim().trim_start_matches('v').split(['.', '-']);
    numbers.map_while(|number| number.parse().ok()).collect::<Vec<u64>>()[..] >= LEAST_VERSION[..]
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
            "resolver": { "type": "full", "dir": store.join("accounts").to_string_lossy() },
    });
    for (key, value) in keys.trust()?.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    if let Some(file) = certificate.map(Path::to_string_lossy) {
        config["tls"] = json!({ "cert_file": file, "key_file": file, "timeout": 10 });
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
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
