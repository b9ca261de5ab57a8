//! The configuration of a nats-server for remuda: durable writes, and who may say and hear what.

use std::{net::SocketAddr, path::Path};

use remuda_common::{ids::NodeName, subjects};
use serde_json::{Value, json};

/// The oldest nats-server that remuda accepts.
pub const LEAST_VERSION: [u64; 3] = [2, 10, 23];
pub const COORDINATOR: &str = "coordinator";
pub const MONITOR: &str = "monitor";

pub fn node_user(node: &NodeName) -> String {
    format!("node.{node}")
}

/// Whether a version such as `2.10.27` or `v2.11.0-beta` will do.
pub fn is_new_enough(version: &str) -> bool {
    let numbers = version.trim().trim_start_matches('v').split(['.', '-']);
    numbers.map_while(|number| number.parse().ok()).collect::<Vec<u64>>()[..] >= LEAST_VERSION[..]
}

/// nats-server reads JSON as well as its own syntax. Port 0 has it pick a free one.
pub fn render(
    listen: SocketAddr,
    store: &Path,
    nodes: &[NodeName],
    password: impl Fn(&str) -> String,
) -> Value {
    let user = |name: &str, permissions: Value| json!({ "user": name, "password": password(name), "permissions": permissions });
    let mut users = vec![
        user(COORDINATOR, json!({ "publish": ">", "subscribe": ">" })),
        user(MONITOR, json!({ "publish": { "deny": ">" }, "subscribe": subjects::MONITORED })),
    ];
    users.extend(nodes.iter().map(|node| {
        let says = [subjects::HEARTBEAT, subjects::NODE_USAGE, subjects::REPORT, subjects::LAUNCH];
        let hears = [
            subjects::DESIRED.of(node),
            subjects::LOG.of(node),
            subjects::DIAL.of(node),
            subjects::ROLL_CALL.to_owned(),
            format!("{}.>", subjects::NODE_INBOX.of(node)),
        ];
        let says = says.map(|family| family.of(node));
        user(
            &node_user(node),
            json!({ "publish": says, "subscribe": hears, "allow_responses": true }),
        )
    }));
    json!({
        "host": listen.ip(),
        "port": if listen.port() == 0 { -1 } else { i32::from(listen.port()) },
        "jetstream": {
            "store_dir": store.to_string_lossy(),
            // By default a write is acknowledged up to two minutes before it is on disk.
            "sync_interval": "always",
            // Each stream has its own limit. This only keeps their sum from being refused.
            "max_file_store": 1u64 << 44,
        },
        "authorization": { "users": users },
    })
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
