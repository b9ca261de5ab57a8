//! Commands that change the keys that backups are encrypted to.

use remuda_common::{
    api::keys::RecoveryKey,
    base::{
        error::{ErrorCode, UserError, quoted},
        ids::UserName,
    },
};

use super::CommandError;
use crate::{
    auth::age_keys::PublicKey,
    journal::record::Change,
    leader::{Cluster, Handle},
    util::unavailable::Unavailable,
};

const MAX_RECOVERY_KEYS: usize = 16;

impl Handle {
    pub async fn recovery_keys(&self) -> Result<Vec<RecoveryKey>, Unavailable> {
        self.read(|cluster| cluster.registry().recovery_keys.clone()).await
    }

    /// Records that `by` has proved to hold the private half of `key`, and adds the key if it is new.
    pub async fn prove_recovery_key(
        &self,
        key: PublicKey,
        by: UserName,
    ) -> Result<RecoveryKey, CommandError> {
        self.change(move |cluster, now| {
            let mut keys = cluster.registry().recovery_keys.clone();
            let public_key = key.to_string();
            let proved = match keys.iter_mut().find(|known| known.public_key == public_key) {
                Some(known) => {
                    known.proved_at = now;
                    known.clone()
                }
                None => {
                    check_room(&keys, &key).map_err(CommandError::Conflict)?;
                    let id = key.id();
                    let new =
                        RecoveryKey { id, public_key, added_by: by, added_at: now, proved_at: now };
                    keys.push(new.clone());
                    new
                }
            };
            cluster.record(Change::RecoveryKeys(keys));
            Ok(proved)
        })
        .await?
    }

    pub async fn remove_recovery_key(&self, id: String) -> Result<(), CommandError> {
        self.change(move |cluster, _| {
            let mut keys = cluster.registry().recovery_keys.clone();
            let Some(position) = keys.iter().position(|key| key.id == id) else {
                let error = UserError::new(format!("there is no recovery key {}", quoted(&id)));
                return Err(CommandError::NotFound(
                    error.hint("`remuda recovery-key list` has them"),
                ));
            };
            keys.remove(position);
            cluster.record(Change::RecoveryKeys(keys));
            Ok(())
        })
        .await?
    }
}

/// Removes the keys that a former admin has added, which would open every later backup. Returns
/// their ids.
pub(super) fn remove_keys_of(cluster: &mut Cluster, admin: &UserName) -> Vec<String> {
    let mut keys = cluster.registry().recovery_keys.clone();
    let removed: Vec<_> =
        keys.extract_if(.., |key| key.added_by == *admin).map(|key| key.id).collect();
    if !removed.is_empty() {
        cluster.record(Change::RecoveryKeys(keys));
    }
    removed
}

/// Fails unless one backup can be encrypted to all of `keys` and to `new`.
fn check_room(keys: &[RecoveryKey], new: &PublicKey) -> Result<(), UserError> {
    if keys.len() >= MAX_RECOVERY_KEYS {
        return Err(UserError::new(format!("there are {MAX_RECOVERY_KEYS} recovery keys already"))
            .code(ErrorCode::StoreFull)
            .hint("`remuda recovery-key remove ID` frees a place"));
    }
    for key in keys {
        if key.public_key.parse::<PublicKey>()?.is_post_quantum() != new.is_post_quantum() {
            return Err(UserError::new("either every recovery key is post-quantum, or none is")
                .hint("to change the kind, first remove the keys that are set"));
        }
    }
    Ok(())
}
