//! How a machine joins a cluster, and the checks of its version and its clock.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    base::{
        error::{UserError, excerpt},
        ids::NodeName,
        secrets::Secret,
        time::Timestamp,
        units::Seconds,
    },
    job::bundle::Digest,
};

/// The version of the protocol between coordinators and agents. A release raises it by at most one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProtocolVersion(pub u32);

impl ProtocolVersion {
    pub const CURRENT: Self = Self(2);

    /// Whether the two versions can work together, which adjacent versions can.
    pub fn is_compatible_with(self, other: Self) -> bool {
        self.0.abs_diff(other.0) <= 1
    }
}

impl Default for ProtocolVersion {
    fn default() -> Self {
        Self::CURRENT
    }
}

/// The version of a remuda program. Every release can read these fields of an agent's message, even
/// if it cannot read the rest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    pub protocol: ProtocolVersion,
    pub version: String,
}

impl Release {
    /// The release of this program.
    pub fn current() -> Self {
        Self { protocol: ProtocolVersion::CURRENT, version: crate::VERSION.to_owned() }
    }

    /// Fails if a machine with this release cannot work with `coordinator`.
    pub fn check_against(&self, coordinator: &Self) -> Result<(), UserError> {
        if self.protocol.is_compatible_with(coordinator.protocol) {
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

/// The maximum difference between a machine's clock and the coordinator's.
pub const MAX_SKEW: Seconds = Seconds::minutes(5);
/// The hint for an error about clock skew.
pub const CLOCK_SKEW_HINT: &str = "set the one that is wrong, as with `timedatectl set-ntp true`";

/// Describes how `clock` differs from `reference`, such as `13h ahead of`. Returns `None` if the
/// difference is within [`MAX_SKEW`].
pub fn skew(clock: Timestamp, reference: Timestamp) -> Option<String> {
    let is_ahead = clock > reference;
    let gap = if is_ahead { clock.since(reference) } else { reference.since(clock) };
    if gap <= MAX_SKEW.duration() {
        return None;
    }
    // Rounding to the minute keeps the text from changing with each message's network delay.
    let rounded = Seconds::minutes((gap.as_secs() + 30) / 60);
    let direction = if is_ahead { "ahead of" } else { "behind" };
    Some(format!("{rounded} {direction}"))
}

/// What a coordinator reveals about itself without authentication.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerInfo {
    /// The PEM of the coordinator's certificate authority. `None` if the system's root certificates
    /// are enough.
    pub authority: Option<String>,
    /// The PEMs of the authorities that `authority` has replaced. Each has endorsed its successor, so
    /// a token that pins one still works.
    #[serde(default)]
    pub former_authorities: Vec<String>,
    /// The issuer in this cluster's tokens, in hexadecimal.
    pub issuer: String,
    /// The time on the coordinator's clock.
    pub time: Timestamp,
    #[serde(flatten)]
    pub release: Release,
}

impl ServerInfo {
    /// Fails if `now`, the time on this machine, is too far from the coordinator's time.
    pub fn check_clock(&self, now: Timestamp) -> Result<(), UserError> {
        let Some(skew) = skew(now, self.time) else { return Ok(()) };
        Err(UserError::new(format!("this machine's clock is {skew} the coordinator's"))
            .hint(CLOCK_SKEW_HINT))
    }
}

words!(
    /// What a machine joined as. A `node` runs jobs, and users submit jobs from a `login-host`.
    MachineKind {
        Node = "node",
        LoginHost = "login-host",
    }
);

/// A machine's request to join the cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    pub kind: MachineKind,
    pub name: NodeName,
    pub hostname: String,
    /// The public half of the machine's NATS key.
    pub key: String,
    /// The secret with which the machine will authenticate to the REST API after joining.
    pub token: Secret,
}

/// The credential and the settings that a machine gets by joining. The machine renews them well
/// before they expire, and may still renew them afterwards.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinResponse {
    /// The URLs of the NATS servers, separated by commas.
    pub nats_urls: String,
    /// The PEM of the cluster's own certificate authority, to trust for REST in place of any earlier
    /// one. `None` if the cluster has no authority of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    /// The PEM of the certificate authority to trust for NATS.
    pub nats_authority: Option<String>,
    /// The NATS credential. Only a node gets one.
    pub jwt: Option<String>,
    pub renew_every: Seconds,
    /// The URLs of the heads, if there are several.
    pub heads: Vec<String>,
    /// The revision of the roster that `heads` comes from.
    pub roster: u64,
    /// The shared directories that every job may use.
    pub shared: Vec<PathBuf>,
}

/// Says which certificate authority an agent or a relay trusts. It also shows that its release can
/// follow a rotation of the keys.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TrustReport {
    /// The authority's pin. `None` if the machine trusts the system's root certificates.
    pub authority: Option<Digest>,
}

/// In a request, this HTTP header has the pin of the authority that the client trusts. If that
/// authority has been replaced, the response has the current one's PEM here, as a JSON string.
pub const AUTHORITY_HEADER: &str = "remuda-authority";

/// Separates an attempt's token from the token of its node, where an agent sends both.
pub const NODE_TOKEN_SEPARATOR: char = '+';

/// A node or a login host that has joined the cluster.
#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct MachineView {
    pub name: NodeName,
    pub kind: MachineKind,
    pub hostname: String,
    /// The network address that the machine joined from.
    pub address: String,
}

/// A login host's request that a connection be served as one of its local users.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LocalUser {
    pub uid: u32,
    /// `None` if the login host's name service does not know the uid.
    pub name: Option<String>,
}

/// The HTTP `Upgrade` protocol of a relayed connection. A login host relays connections for its
/// users, and a head relays connections to the leader.
pub const RELAY_PROTOCOL: &str = "remuda-relay";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skew_is_described_by_size_and_direction() {
        let head = Timestamp::from_millis(1_900_000_000_000);
        assert_eq!(skew(head + Seconds(299), head), None);
        assert_eq!(skew(head + Seconds(13 * 3600 - 1), head).unwrap(), "13h ahead of");
        assert_eq!(skew(head - Seconds::days(730), head).unwrap(), "730d behind");
    }
}
