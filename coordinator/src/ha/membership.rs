//! A head's own record of who the heads are. Its nats-server is set up from this, so it cannot wait
//! for the journal. Everything here blocks.

use std::{fs, path::Path};

use anyhow::Context;
use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::{
    base::{error::UserError, ids::NodeName},
    protocol::heads::{HeadId, Roster},
};
use serde::{Deserialize, Serialize};

const FILE: &str = "heads.json";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub id: HeadId,
    pub roster: Roster,
    /// On the first head, while its store moves to all three.
    pub(crate) growth: Option<Growth>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Growth {
    /// The old store is still the one to go back to.
    Copying,
    /// Any head may lead with the new one from here on.
    Verified,
}

impl Seat {
    pub fn new(name: Option<&NodeName>) -> Self {
        let id = HeadId::new(name, uuid::Uuid::new_v4().as_fields().0);
        Self { id, roster: Roster::default(), growth: None }
    }

    /// A head that has always been alone has none.
    pub fn load(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        let path = state_dir.join(FILE);
        let read = || {
            anyhow::Ok(
                if_present(fs::read(&path))?
                    .map(|content| serde_json::from_slice(&content))
                    .transpose()?,
            )
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn save(&self, state_dir: &Path) -> anyhow::Result<()> {
        Ok(files::replace(&state_dir.join(FILE), &serde_json::to_vec_pretty(self)?, PRIVATE)?)
    }

    pub fn require_member(&self) -> Result<(), UserError> {
        if self.roster.heads.is_empty() || self.roster.head(&self.id).is_some() {
            return Ok(());
        }
        Err(UserError::new("this head has been removed from its cluster").hint(
            "stop its services; to join it again, first delete its folders `coordinator` and `nats`",
        ))
    }

    /// Whether it has the store while there is only one.
    pub fn is_first(&self) -> bool {
        self.roster.heads.first().is_none_or(|first| first.id == self.id)
    }

    /// The NATS cluster that its server is to be in. The other two enter it before the first head moves.
    pub fn group(&self) -> Option<&str> {
        let group = self.roster.group.as_deref().filter(|_| self.require_member().is_ok());
        group.filter(|_| self.roster.is_replicated || !self.is_first())
    }

    pub fn has_left_its_lone_store(&self) -> bool {
        self.roster.is_replicated && self.growth.is_none()
    }
}
