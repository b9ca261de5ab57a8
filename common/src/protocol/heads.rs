//! The heads, and the messages between them. A head is a machine that runs a coordinator. One head
//! leads, and the others stand by.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{ids::NodeName, secrets::Secret};

/// The number of heads that a cluster needs in order to survive the failure of one.
pub const REPLICAS: usize = 3;
/// The HTTP header that lists the heads' URLs, separated by commas. Every response from a cluster
/// with several heads has it.
pub const HEADS_HEADER: &str = "remuda-heads";
/// The HTTP header that marks a response from a head that knows no leader. The request had no
/// effect.
pub const NO_LEADER_HEADER: &str = "remuda-no-leader";

/// Where a connection that a standby head forwards came from: a network address, or else one of
/// that head's own users.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ConnectionSource {
    pub address: Option<IpAddr>,
    pub hostname: String,
    pub uid: u32,
    pub name: Option<String>,
}

/// Identifies one installation of a head. A machine that is wiped rejoins with a new id, so that
/// NATS does not mistake it for a server that has already voted.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HeadId(pub String);

impl HeadId {
    /// The first head passes no `name`, because its id is made before it has a name.
    pub fn new(name: Option<&NodeName>, unique: u32) -> Self {
        match name {
            Some(name) => Self(format!("{name}-{unique:08x}")),
            None => Self(format!("{unique:08x}")),
        }
    }

    /// Whether this is the id of the head that created the cluster.
    pub fn is_first_head(&self) -> bool {
        !self.0.contains('-')
    }
}

/// One head of a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub id: HeadId,
    pub name: NodeName,
    pub hostname: String,
    /// The URL of the head's REST API.
    pub url: String,
    /// The URL of the head's nats-server. `None` if the site runs its own NATS.
    pub nats: Option<String>,
}

/// The list of a cluster's heads. It is empty until a second head joins.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// Increases whenever the roster changes.
    pub revision: u64,
    /// Until `is_replicated` is set, the first head has the only copy of the NATS streams.
    pub heads: Vec<Head>,
    /// The name of the NATS cluster that the heads form. It is set once there are three heads.
    pub group: Option<String>,
    /// Whether the NATS streams are replicated across the heads.
    pub is_replicated: bool,
}

impl Roster {
    /// Whether the cluster has more than one head.
    pub fn is_shared(&self) -> bool {
        self.heads.len() > 1
    }

    pub fn head(&self, id: &HeadId) -> Option<&Head> {
        self.heads.iter().find(|head| head.id == *id)
    }

    pub fn urls(&self) -> Vec<String> {
        self.heads.iter().map(|head| head.url.clone()).collect()
    }

    /// The URLs of the heads' NATS servers, separated by commas. `None` if no head runs one.
    pub fn nats_urls(&self) -> Option<String> {
        let urls: Vec<_> = self.heads.iter().filter_map(|head| head.nats.as_deref()).collect();
        (!urls.is_empty()).then(|| urls.join(","))
    }

    /// Whether there are enough heads to replicate the streams, and that has not been done yet.
    pub fn is_ready_to_replicate(&self) -> bool {
        self.group.is_some() && !self.is_replicated
    }
}

/// The configuration and the keys that a joining head gets from the leader.
#[derive(Serialize, Deserialize)]
pub struct HeadFiles {
    pub config: String,
    pub keys: BTreeMap<String, Secret>,
}

/// The status that each of the other heads sends to the leader every second.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeadReport {
    pub id: HeadId,
    pub version: String,
    /// A checksum of the settings that all heads should share.
    pub settings: u32,
    /// Why this head could not take over, if something prevents that.
    pub trouble: Option<String>,
    /// The head is stuck at a damaged journal record that the leader has already applied. A new
    /// snapshot lets the head skip that record.
    pub wants_snapshot: bool,
}

/// The leader's reply to a [`HeadReport`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaderReply {
    pub leader: HeadId,
    pub roster: Roster,
    /// During a rotation: the next keys, encrypted so that only the reporting head can read them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_keys: Option<String>,
}

words!(
    /// The state of a head. A `standby` head can take over from the `leading` one. A `waiting` head
    /// responds but cannot take over yet. A `silent` head does not respond.
    HeadState {
        Leading = "leading",
        /// The head follows the journal, has a complete copy of every stream, and can take over.
        Standby = "standby",
        /// The head responds, but cannot take over yet.
        Waiting = "waiting",
        Silent = "silent",
    }
);

/// A head, which is a machine that runs a coordinator.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HeadView {
    pub name: NodeName,
    /// The URL of the head's REST API.
    pub url: String,
    pub state: HeadState,
    /// Why the head cannot take over, or what else is wrong with it. Null if nothing is wrong.
    pub reason: Option<String>,
    /// The version of remuda that the head runs, if known.
    pub version: Option<String>,
}
