//! How a machine becomes part of a cluster, and what keeps it out.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::{
    error::{UserError, excerpt},
    ids::NodeName,
    secrets::Secret,
    time::Timestamp,
    units::Seconds,
};

/// Numbers what coordinators and agents say to each other. A release raises it by at most one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protocol(pub u32);

impl Protocol {
    pub const CURRENT: Self = Self(2);

    pub fn suits(self, other: Self) -> bool {
        self.0.abs_diff(other.0) <= 1
    }
}

impl Default for Protocol {
    fn default() -> Self {
        Self::CURRENT
    }
}

/// The part of an agent's message that every release can read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    pub protocol: Protocol,
    pub version: String,
}

impl Release {
    pub fn own() -> Self {
        Self { protocol: Protocol::CURRENT, version: crate::VERSION.to_owned() }
    }

    pub fn check_against(&self, coordinator: &Self) -> Result<(), UserError> {
        if self.protocol.suits(coordinator.protocol) {
            return Ok(());
        }
        let older =
            if self.protocol.0 < coordinator.protocol.0 { "this machine" } else { "the head" };
        Err(UserError::new(format!(
            "it runs {self} and the coordinator {coordinator}, which are more than one release apart"
        ))
        .hint(format!("upgrade remuda on {older}")))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "remuda {} (protocol {})", excerpt(&self.version, 40), self.protocol.0)
    }
}

pub const MAX_SKEW: Seconds = Seconds::minutes(5);
pub const SET_THE_CLOCK: &str = "set the one that is wrong, as with `timedatectl set-ntp true`";

/// Such as `13h ahead of`, if a clock is too far from another.
pub fn skew(own: Timestamp, other: Timestamp) -> Option<String> {
    let (gap, side) =
        if own > other { (own.since(other), "ahead of") } else { (other.since(own), "behind") };
    // To the minute, so that the words do not change with each delay on the way.
    (gap > MAX_SKEW.duration())
        .then(|| format!("{} {side}", Seconds::minutes((gap.as_secs() + 30) / 60)))
}

/// What a coordinator tells anyone.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerInfo {
    /// The PEM that vouches for it, unless every machine's own roots do.
    pub authority: Option<String>,
    /// As its tokens have it.
    pub issuer: String,
    pub time: Timestamp,
    #[serde(flatten)]
    pub release: Release,
}

impl ServerInfo {
    pub fn check_clock(&self, now: Timestamp) -> Result<(), UserError> {
        skew(now, self.time).map_or(Ok(()), |skew| {
            Err(UserError::new(format!("this machine's clock is {skew} the coordinator's"))
                .hint(SET_THE_CLOCK))
        })
    }
}

words!(MachineKind {
    Node = "node",
    LoginHost = "login-host",
});

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    pub kind: MachineKind,
    pub name: NodeName,
    pub hostname: String,
    /// The public half of its NATS key.
    pub key: String,
    /// What it will show to REST from now on.
    pub token: Secret,
}

/// A machine asks for a new one well before this runs out, and may still do so afterwards.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinResponse {
    /// With commas between them.
    pub nats_urls: String,
    pub nats_authority: Option<String>,
    /// Only a node has one.
    pub jwt: Option<String>,
    pub renew_every: Seconds,
    /// Their URLs, if there are several, and the revision of that list.
    pub heads: Vec<String>,
    pub roster: u64,
    pub shared: Vec<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct MachineView {
    pub name: NodeName,
    pub kind: MachineKind,
    pub hostname: String,
    /// Where it joined from.
    pub address: String,
}

/// A login host asks for a connection to be served as one of its users'.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LocalUser {
    pub uid: u32,
    /// None if its name service has no such uid.
    pub name: Option<String>,
}

/// The `Upgrade` of such a connection, and of one that a head passes on to the leader.
pub const RELAY_PROTOCOL: &str = "remuda-relay";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skew_is_named_with_its_size_and_side() {
        let head = Timestamp::from_millis(1_900_000_000_000);
        assert_eq!(skew(head + Seconds(299), head), None);
        assert_eq!(skew(head + Seconds(13 * 3600 - 1), head).unwrap(), "13h ahead of");
        assert_eq!(skew(head - Seconds::days(730), head).unwrap(), "730d behind");
    }
}
