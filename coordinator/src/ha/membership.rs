//! A head's own record of who the heads are. The head's nats-server is set up from this record, so
//! the record cannot be in the journal alone.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::{
    base::{error::UserError, ids::NodeName},
    protocol::heads::{HeadId, Roster},
};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::error::RunError;

const FILE: &str = "heads.json";

/// This head's id, and the roster as this head last learned it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub id: HeadId,
    pub roster: Roster,
    /// Set on the first head while its store moves to all three.
    #[serde(rename = "growth")]
    pub(crate) migration: Option<MigrationStep>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MigrationStep {
    /// The new store is being filled. After a failure, the head goes back to the old store.
    Copying,
    /// The new store has been read back. From here on, any head may lead with it.
    Verified,
}

impl Membership {
    /// The record of a head with a new id. The first head has no name yet.
    pub fn new(name: Option<&NodeName>) -> Self {
        let id = HeadId::new(name, uuid::Uuid::new_v4().as_fields().0);
        Self { id, roster: Roster::default(), migration: None }
    }

    /// Reads the record. A head that has always been alone has none. This blocks.
    pub fn load(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        let path = state_dir.join(FILE);
        let read = || match if_present(fs::read(&path))? {
            Some(content) => anyhow::Ok(Some(serde_json::from_slice(&content)?)),
            None => Ok(None),
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Writes the record. This blocks.
    pub fn save(&self, state_dir: &Path) -> anyhow::Result<()> {
        Ok(files::replace(&state_dir.join(FILE), &serde_json::to_vec_pretty(self)?, PRIVATE)?)
    }

    fn is_member(&self) -> bool {
        self.roster.heads.is_empty() || self.roster.head(&self.id).is_some()
    }

    /// Fails if this head has been removed.
    pub fn require_member(&self) -> Result<(), UserError> {
        if self.is_member() {
            return Ok(());
        }
        Err(UserError::new("this head has been removed from its cluster").hint(
            "stop its services; to join it again, first delete its directories `coordinator` and `nats`",
        ))
    }

    /// Whether this is the head that has the store until the store is replicated.
    pub fn is_first(&self) -> bool {
        self.roster.heads.first().is_none_or(|first| first.id == self.id)
    }

    /// The NATS cluster that this head's server is to be in. The other two servers enter that
    /// cluster before the first head's server does.
    pub fn group(&self) -> Option<&str> {
        let has_moved = self.roster.is_replicated || !self.is_first();
        if self.is_member() && has_moved { self.roster.group.as_deref() } else { None }
    }

    /// Whether the move to three heads is complete, so that the first head's old store may go.
    pub fn has_left_its_lone_store(&self) -> bool {
        self.roster.is_replicated && self.migration.is_none()
    }
}

/// The [`Membership`] of a running coordinator, in memory and on disk.
#[derive(Clone)]
pub(crate) struct MembershipStore {
    state_dir: PathBuf,
    current: watch::Sender<Arc<Membership>>,
    /// Held through each update, so that no update is lost.
    saving: Arc<Mutex<()>>,
}

impl MembershipStore {
    /// This blocks.
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        let membership = Membership::load(state_dir)?.unwrap_or_else(|| Membership::new(None));
        Ok(Self {
            state_dir: state_dir.to_owned(),
            current: watch::Sender::new(membership.into()),
            saving: Arc::default(),
        })
    }

    pub fn get(&self) -> Arc<Membership> {
        self.current.borrow().clone()
    }

    /// Changes the record. The change is on disk before anything can act on it.
    pub async fn update(&self, change: impl FnOnce(&mut Membership)) -> anyhow::Result<()> {
        let _saving = self.saving.lock().await;
        let mut membership = Membership::clone(&self.get());
        change(&mut membership);
        let membership = Arc::new(membership);
        let to_save = membership.clone();
        let state_dir = self.state_dir.clone();
        tokio::task::spawn_blocking(move || to_save.save(&state_dir)).await??;
        self.current.send_replace(membership);
        Ok(())
    }

    /// Writes the record as it is.
    pub async fn save(&self) -> anyhow::Result<()> {
        self.update(|_| ()).await
    }

    /// Adopts a newer roster, from the journal or from the leader, whichever is the first to have
    /// it. Fails if that roster removes this head, or moves its server to another NATS cluster.
    pub async fn on_roster(&self, roster: &Roster) -> Result<(), RunError> {
        let before = self.get();
        if roster.revision <= before.roster.revision {
            return Ok(());
        }
        let adopt = |membership: &mut Membership| {
            if roster.revision > membership.roster.revision {
                membership.roster = roster.clone();
            }
        };
        self.update(adopt).await?;
        let after = self.get();
        after.require_member().map_err(RunError::NeedsAdmin)?;
        if before.group() != after.group() {
            return Err(RunError::Restart("its nats-server has a new store"));
        }
        Ok(())
    }
}
