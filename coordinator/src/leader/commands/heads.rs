//! Commands that change the roster of heads.

use std::sync::Arc;

use remuda_common::{
    base::error::UserError,
    protocol::heads::{Head, HeadId, REPLICAS, Roster},
};

use super::{CommandError, accounts::revoke_admin_tokens};
use crate::{auth::rotation::Phase, leader::Handle, util::unavailable::Unavailable};

impl Handle {
    /// Adds a head, and returns the roster. A lone head's roster is empty, so `first` describes
    /// that head in case it is not listed yet.
    pub async fn join_head(&self, first: Head, new: Head) -> Result<Roster, CommandError> {
        self.change(move |cluster, _| {
            let roster = &cluster.registry().roster;
            if !roster.heads.contains(&new) {
                // The new head would have only the old keys.
                if cluster.registry().rotation.phase != Phase::Idle {
                    let error = UserError::new("the keys are being rotated")
                        .hint("join with a new token when `remuda rotate` has finished");
                    return Err(CommandError::Conflict(error));
                }
                let roster = with_head(roster, first, new).map_err(CommandError::Conflict)?;
                cluster.set_roster(roster);
            }
            Ok(Roster::clone(&cluster.registry().roster))
        })
        .await?
    }

    /// Removes a head and revokes its admin token, unless the roster is no longer `expected`.
    pub async fn remove_head(&self, id: HeadId, expected: Arc<Roster>) -> Result<(), Unavailable> {
        self.change(move |cluster, _| {
            if cluster.registry().roster != expected {
                return Err(Unavailable("the heads have just changed".to_owned()));
            }
            let mut roster = Roster::clone(&expected);
            roster.heads.retain(|head| head.id != id);
            if !roster.is_replicated {
                roster.group = None;
            }
            cluster.set_roster(roster);
            revoke_admin_tokens(cluster, Some(&id));
            Ok(())
        })
        .await?
    }

    /// Makes this head the only one, as it is after a restore.
    pub async fn forget_other_heads(&self) -> Result<(), Unavailable> {
        self.change(|cluster, _| cluster.set_roster(Roster::default())).await
    }
}

fn with_head(roster: &Roster, first: Head, new: Head) -> Result<Roster, UserError> {
    let mut roster = roster.clone();
    if roster.heads.is_empty() {
        roster.heads.push(first);
    }
    let clashes = |old: &&Head| {
        old.id == new.id
            || old.name == new.name
            || old.url == new.url
            || (old.nats.is_some() && old.nats == new.nats)
    };
    if let Some(Head { name, url, .. }) = roster.heads.iter().find(clashes) {
        let hint = format!(
            "give another `--name` and `--address`; if this machine takes its place, first run `remuda head remove {name}`"
        );
        return Err(UserError::new(format!("the cluster has a head {name} at {url}")).hint(hint));
    }
    if roster.heads.len() >= REPLICAS {
        return Err(UserError::new("the cluster has its three heads")
            .hint("to replace one that is dead, first run `remuda head remove NAME`"));
    }
    let has_own_nats = new.nats.is_some();
    roster.heads.push(new);
    if has_own_nats && roster.heads.len() == REPLICAS && roster.group.is_none() {
        roster.group = Some(format!("heads-{:08x}", uuid::Uuid::new_v4().as_fields().0));
    }
    Ok(roster)
}
