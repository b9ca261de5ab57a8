//! A user's secrets. No type here prints a value.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{error::UserError, ids::SecretName, time::Timestamp};

const DOCKER_HUB: &str = "docker.io";
pub const REGISTRY_PREFIX: &str = "registry:";

/// A secret's value. `Debug` hides it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// A secret as it is listed, without its value.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SecretView {
    pub name: SecretName,
    pub set_at: Timestamp,
    /// True if the secret was set before the cluster's keys were rotated. Whoever has the old keys
    /// may know its value.
    #[serde(default)]
    pub should_replace: bool,
}

/// The name of the secret that holds `USER:PASSWORD` for a registry.
pub fn of_registry(registry: &str) -> Result<SecretName, UserError> {
    let address = registry.split_once("://").map_or(registry, |(_, rest)| rest).to_lowercase();
    let host = address.split('/').next().unwrap_or_default();
    let host = if host.ends_with(".docker.io") { DOCKER_HUB } else { host };
    format!("{REGISTRY_PREFIX}{host}").parse()
}

/// An image's registry. As in Docker, the first part of the name is one only if it looks like a host.
pub fn registry_of(image: &str) -> &str {
    let first = image.split_once('/').map(|(first, _)| first);
    first.filter(|host| host.contains(['.', ':']) || *host == "localhost").unwrap_or(DOCKER_HUB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_for_its_registry_alone() {
        for (image, typed) in [
            ("ubuntu:24.04", "docker.io"),
            ("lab/model", "https://index.docker.io/v1/"),
            ("ghcr.io/lab/model:1", "GHCR.io"),
            ("localhost:5000/model", "localhost:5000"),
        ] {
            assert_eq!(of_registry(registry_of(image)), of_registry(typed), "{image}");
        }
        assert_ne!(of_registry(registry_of("ghcr.io.example/x")), of_registry("ghcr.io"));
    }
}
