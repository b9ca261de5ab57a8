//! What the journal knows about the rotation of the keys. It never holds a key. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    auth::users::TokenView,
    base::{
        ids::{AttemptId, JobId, NodeName, SecretName, UserName},
        time::Timestamp,
    },
    job::bundle::Digest,
    protocol::{
        enrollment::MachineKind,
        heads::{Head, Roster},
    },
};
use serde::{Deserialize, Serialize};

use super::{accounts::Machine, keys::KeysId, vault::KeyNumber};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    #[default]
    Idle,
    /// An admin has asked for a rotation, and the leader is giving new keys to every head.
    Preparing,
    /// Every head has these keys, and is to restart with them.
    Switching(KeysId),
}

/// A Slurm job that ran during a rotation. Its tasks know each other by a key from before.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct OldStepKey {
    pub key: KeyNumber,
    /// Attempts with a higher number get the current key.
    pub last_attempt: u32,
}

/// The outcome of a rotation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Finished {
    pub at: Timestamp,
    pub heads: Vec<NodeName>,
    pub revoked_tokens: Vec<TokenView>,
    pub old_step_keys: BTreeMap<JobId, OldStepKey>,
}

/// A change to [`RotationRecord`], as the journal stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RotationChange {
    Requested,
    Switching(KeysId),
    Finished(Finished),
    MachineTrusts { kind: MachineKind, name: NodeName, authority: Option<Digest> },
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct RotationRecord {
    pub phase: Phase,
    pub last: Option<Finished>,
    /// Heads that have been removed, and whose disks have keys that are in use.
    pub removed_heads: Vec<Head>,
    /// The host names of all heads that were ever removed.
    pub former_head_hosts: BTreeSet<String>,
    /// The secrets that have not been set since the last rotation.
    pub exposed_secrets: BTreeMap<UserName, BTreeSet<SecretName>>,
    /// The pin of the authority that each machine last said it trusts.
    trust: BTreeMap<MachineKind, BTreeMap<NodeName, Option<Digest>>>,
}

impl RotationRecord {
    pub fn apply(&mut self, change: &RotationChange) {
        match change {
            RotationChange::Requested => self.phase = Phase::Preparing,
            RotationChange::Switching(keys) => {
                self.phase = Phase::Switching(*keys);
                // A head that is removed from here on has the new keys too.
                self.removed_heads.clear();
            }
            RotationChange::Finished(finished) => {
                self.phase = Phase::Idle;
                self.last = Some(finished.clone());
            }
            RotationChange::MachineTrusts { kind, name, authority } => {
                self.trust.entry(*kind).or_default().insert(name.clone(), *authority);
            }
        }
    }

    pub fn on_roster(&mut self, old: &Roster, new: &Roster) {
        for head in old.heads.iter().filter(|head| new.head(&head.id).is_none()) {
            self.former_head_hosts.insert(head.hostname.clone());
            self.removed_heads.push(head.clone());
        }
    }

    pub fn on_secret_set(&mut self, user: &UserName, name: &SecretName) {
        if let Some(names) = self.exposed_secrets.get_mut(user) {
            names.remove(name);
        }
    }

    pub fn is_exposed(&self, user: &UserName, name: &SecretName) -> bool {
        self.exposed_secrets.get(user).is_some_and(|names| names.contains(name))
    }

    /// Whether a machine has ever said whom it trusts, which an earlier release does not.
    pub fn has_reported(&self, machine: &Machine) -> bool {
        self.trust.get(&machine.kind).is_some_and(|names| names.contains_key(&machine.name))
    }

    pub fn trusts(&self, machine: &Machine, authority: Option<Digest>) -> bool {
        self.trust.get(&machine.kind).and_then(|names| names.get(&machine.name)) == Some(&authority)
    }

    /// The earlier key that an attempt shares with the running tasks of its job, if there is one.
    pub fn old_step_key(&self, attempt: AttemptId) -> Option<KeyNumber> {
        let old = self.last.as_ref()?.old_step_keys.get(&attempt.job)?;
        (attempt.number <= old.last_attempt).then_some(old.key)
    }
}
