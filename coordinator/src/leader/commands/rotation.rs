//! Commands that take a rotation of the keys from one phase to the next.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    auth::users::TokenKind,
    base::{error::UserError, ids::JobId, text::joined},
    job::bundle::Digest,
    node::state::NodeState,
    protocol::{enrollment::MachineKind, heads::Roster},
};

use super::{CommandError, accounts::revoke_admin_tokens};
use crate::{
    auth::{
        accounts::{AccountChange, Machine},
        keys::KeysId,
        rotation::{Finished, OldStepKey, Phase, RotationChange, RotationRecord},
        vault::KeyNumber,
    },
    journal::record::Change,
    leader::{Cluster, Handle},
    util::unavailable::Unavailable,
};

impl Handle {
    pub async fn rotation(&self) -> Result<Arc<RotationRecord>, Unavailable> {
        self.read(|cluster| cluster.registry().rotation.clone()).await
    }

    /// Begins a rotation, unless one is under way.
    pub async fn request_rotation(&self) -> Result<(), CommandError> {
        self.change(|cluster, _| {
            if cluster.registry().rotation.phase == Phase::Idle {
                check_readiness(cluster).map_err(CommandError::Conflict)?;
                cluster.record(Change::Rotation(RotationChange::Requested));
            }
            Ok(())
        })
        .await?
    }

    /// Takes a rotation back to its start, because its keys are lost.
    pub async fn restart_rotation(&self) -> Result<(), Unavailable> {
        self.change(|cluster, _| cluster.record(Change::Rotation(RotationChange::Requested))).await
    }

    /// Decides on `keys`, which every head of `holders` has staged. Returns false, and decides nothing,
    /// if the heads have changed since.
    pub async fn switch_keys(
        &self,
        keys: KeysId,
        holders: Arc<Roster>,
    ) -> Result<bool, Unavailable> {
        self.change(move |cluster, _| {
            let is_current = cluster.registry().roster == holders;
            if is_current {
                cluster.record(Change::Rotation(RotationChange::Switching(keys)));
            }
            is_current
        })
        .await
    }

    /// Ends a rotation, and revokes every token of these `kinds` and the heads' admin tokens.
    /// `old_key` is the vault's key that has just been replaced.
    pub async fn finish_rotation(
        &self,
        kinds: &'static [TokenKind],
        old_key: KeyNumber,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, at| {
            revoke_admin_tokens(cluster, None);
            let accounts = cluster.registry().accounts.clone();
            let mut revoked_tokens = Vec::new();
            for (hash, view) in accounts.tokens() {
                if kinds.contains(&view.kind) && !view.has_expired(at) {
                    cluster.change_accounts(AccountChange::TokenRevoked(hash.clone()));
                    revoked_tokens.push(view.clone());
                }
            }
            let roster = Roster::clone(&cluster.registry().roster);
            let heads = roster.heads.iter().map(|head| head.name.clone()).collect();
            let old_step_keys = old_step_keys(cluster, old_key);
            // A new revision of the roster makes every agent renew its credential.
            cluster.set_roster(roster);
            let finished = Finished { at, heads, revoked_tokens, old_step_keys };
            cluster.record(Change::Rotation(RotationChange::Finished(finished)));
        })
        .await
    }

    /// Records which authority a machine trusts. It writes nothing if that is known.
    pub async fn set_trust(
        &self,
        machine: Machine,
        authority: Option<Digest>,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, _| {
            if !cluster.registry().rotation.trusts(&machine, authority) {
                let Machine { kind, name, .. } = machine;
                let change = RotationChange::MachineTrusts { kind, name, authority };
                cluster.record(Change::Rotation(change));
            }
        })
        .await
    }
}

fn check_readiness(cluster: &Cluster) -> Result<(), UserError> {
    let registry = cluster.registry();
    if registry.roster.is_ready_to_replicate() {
        return Err(UserError::new("the store has yet to move to three heads")
            .hint("`remuda head list` shows when that is done"));
    }
    // An agent of an earlier release could not save the outputs of the jobs that it runs.
    let mut outdated = Vec::new();
    for machine in registry.accounts.machines(MachineKind::Node) {
        if !registry.rotation.has_reported(machine)
            && let Some(node) = cluster.scheduler().node(&machine.name)
            && node.state != NodeState::Lost
        {
            outdated.push(node.name);
        }
    }
    if outdated.is_empty() {
        return Ok(());
    }
    let message = format!(
        "these nodes have not shown that they can follow a rotation: {}",
        joined(&outdated, ", ")
    );
    Err(UserError::new(message).hint("upgrade remuda there, and restart the agent"))
}

/// The Slurm jobs whose tasks take steps over the network, each with the key that they do it with.
fn old_step_keys(cluster: &Cluster, replaced: KeyNumber) -> BTreeMap<JobId, OldStepKey> {
    let mut keys = BTreeMap::new();
    for job in cluster.scheduler().state().jobs_after(JobId::NONE) {
        if job.accepted.spec.slurm.is_none() {
            continue;
        }
        let on_network = job.live_attempts().filter(|attempt| attempt.ports.is_some());
        if let Some(latest) = on_network.max_by_key(|attempt| attempt.id.number) {
            let key = cluster.registry().rotation.old_step_key(latest.id).unwrap_or(replaced);
            keys.insert(job.id, OldStepKey { key, last_attempt: latest.id.number });
        }
    }
    keys
}
