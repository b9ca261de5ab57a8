//! The machines that each run a coordinator, of which one leads.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{ids::NodeName, secrets::Secret};

/// How many heads keep a cluster going when one fails.
pub const REPLICAS: usize = 3;
/// On every answer of a cluster with several heads: their URLs, with commas between them.
pub const HEADS_HEADER: &str = "remuda-heads";
/// On the answer of a head that knows no leader. The request has had no effect.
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

/// A machine that is wiped comes back with another, since NATS must not take it for one that has voted.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HeadId(pub String);

impl HeadId {
    /// The founder's has no name, since it is made before that has one.
    pub fn new(name: Option<&NodeName>, unique: u32) -> Self {
        Self(name.map_or(format!("{unique:08x}"), |name| format!("{name}-{unique:08x}")))
    }

    pub fn is_founders(&self) -> bool {
        !self.0.contains('-')
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub id: HeadId,
    pub name: NodeName,
    pub hostname: String,
    pub url: String,
    /// The URL of its nats-server, unless the site has its own.
    pub nats: Option<String>,
}

/// Empty until a second head joins.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub revision: u64,
    /// Until it is replicated, the first has the only store.
    pub heads: Vec<Head>,
    /// Names the NATS cluster that they form, from when there are three.
    pub group: Option<String>,
    pub is_replicated: bool,
}

impl Roster {
    pub fn is_shared(&self) -> bool {
        self.heads.len() > 1
    }

    pub fn head(&self, id: &HeadId) -> Option<&Head> {
        self.heads.iter().find(|head| head.id == *id)
    }

    pub fn urls(&self) -> Vec<String> {
        self.heads.iter().map(|head| head.url.clone()).collect()
    }

    /// With commas between them.
    pub fn nats_urls(&self) -> Option<String> {
        let urls: Vec<_> = self.heads.iter().filter_map(|head| head.nats.as_deref()).collect();
        (!urls.is_empty()).then(|| urls.join(","))
    }

    pub fn is_ready_to_grow(&self) -> bool {
        self.group.is_some() && !self.is_replicated
    }
}

/// What a new head needs from the one that leads.
#[derive(Serialize, Deserialize)]
pub struct HeadFiles {
    pub config: String,
    pub keys: BTreeMap<String, Secret>,
}

/// What a head that does not lead tells the one that does, every second.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeadReport {
    pub id: HeadId,
    pub version: String,
    /// A checksum of the settings that all heads should share.
    pub settings: u32,
    /// Why it could not take over, if that is so.
    pub trouble: Option<String>,
    /// It cannot get past a damaged record, which the leader has no need of.
    pub wants_snapshot: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaderReply {
    pub leader: HeadId,
    pub roster: Roster,
}

words!(HeadState {
    Leading = "leading",
    /// It follows the journal, has a whole copy of every stream, and can take over.
    Standby = "standby",
    /// It answers, and cannot take over yet.
    Waiting = "waiting",
    Silent = "silent",
});

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HeadView {
    pub name: NodeName,
    pub url: String,
    pub state: HeadState,
    /// What keeps it from standing by, or else is amiss.
    pub reason: Option<String>,
    pub version: Option<String>,
}
