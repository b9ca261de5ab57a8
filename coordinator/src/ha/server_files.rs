//! Writes the configuration of an installed head's nats-server, from the head's membership.

use std::path::{Path, PathBuf};

use remuda_client::files::{self, PRIVATE};
use remuda_common::protocol::heads::{Head, Roster};
use serde_json::{Value, json};

use super::Membership;
use crate::{
    auth::{keys::Keys, tls},
    config::Config,
    nats::server_config::{client_address, render, route_address, route_of},
};

/// Writes the server's files under `directory`. Returns the configuration file, which lies in the
/// directory of the server's store, or `None` while this head is to have no server. This blocks.
pub fn write_server_files(
    config: &Config,
    keys: &Keys,
    membership: &Membership,
    directory: &Path,
) -> anyhow::Result<Option<PathBuf>> {
    let store = match membership.group() {
        // A server that joins a cluster deletes the streams that it had alone, so it gets a new store.
        Some(group) => directory.join(group),
        None if membership.is_first() => directory.to_owned(),
        None => return Ok(None),
    };
    files::private_directory(&store)?;
    let mut server =
        render(client_address(config)?, &store, keys, Some(&tls::server_file(config)))?;
    if let Some(group) = membership.group()
        && let Some(this_head) = membership.roster.head(&membership.id)
    {
        server["server_name"] = json!(membership.id);
        server["cluster"] = cluster_section(config, group, &membership.roster, this_head)?;
        server["cluster"]["tls"] = write_route_certificates(config, keys, &store)?;
        // A route that has gone silent is made again, and not left to TCP's growing backoff.
        server["ping_interval"] = "5s".into();
    }
    let file = store.join("server.conf");
    let text = format!("# `remuda nats` writes this afresh.\n{server:#}\n");
    files::replace(&file, text.as_bytes(), PRIVATE)?;
    Ok(Some(file))
}

fn cluster_section(
    config: &Config,
    group: &str,
    roster: &Roster,
    this_head: &Head,
) -> anyhow::Result<Value> {
    // The head's own route is listed too, since a new cluster expects as many servers as routes.
    let mut routes = Vec::new();
    for head in &roster.heads {
        routes.push(format!("nats-route://{}", route_of(head)?));
    }
    Ok(json!({
        "name": group,
        "listen": route_address(config)?,
        "advertise": route_of(this_head)?,
        "no_advertise": true,
        // With one connection to each server, no route is ever half up.
        "pool_size": -1,
        "routes": routes,
    }))
}

/// Returns the routes' TLS settings.
fn write_route_certificates(config: &Config, keys: &Keys, store: &Path) -> anyhow::Result<Value> {
    let [authority_pem, certificate_pem] = tls::for_routes(keys, &config.host()?)?;
    let authority = store.join("routes-authority.pem");
    let certificate = store.join("routes.pem");
    files::replace(&authority, authority_pem.as_bytes(), PRIVATE)?;
    files::replace(&certificate, certificate_pem.as_bytes(), PRIVATE)?;
    Ok(
        json!({ "ca_file": authority, "cert_file": certificate, "key_file": certificate, "timeout": 10 }),
    )
}
