//! Commands that change the policy.

use std::collections::BTreeSet;

use remuda_common::{
    base::{error::UserError, ids::GroupName, time::Timestamp},
    policy::{Access, KeyLines, Member, Policy, PolicyEffect},
};
use remuda_scheduler::Scheduler;

use super::CommandError;
use crate::{auth::accounts::Accounts, leader::Handle};

/// A change to the policy.
pub(crate) enum PolicyChange {
    /// Replaces the policy. `lines` says which keys its file states, and where.
    Replace { policy: Box<Policy>, lines: KeyLines },
    /// Sets one key of the policy as it stands in that round, so that two changes at once both count.
    Set { key: String, value: String },
}

/// What a change to the policy has done, or would do.
pub(crate) struct PolicyOutcome {
    pub effect: PolicyEffect,
    /// The groups that the new policy names. The leader cannot look them up, since that blocks.
    pub groups: Vec<GroupName>,
    /// The new `[access]` table, if it differs from the old one.
    pub new_access: Option<Access>,
}

impl PolicyChange {
    /// Applies the change to the leader's scheduler or, for a dry run, to a copy of it.
    pub fn apply(
        self,
        scheduler: &mut Scheduler,
        accounts: &Accounts,
        now: Timestamp,
        may_start_jobs: bool,
    ) -> Result<PolicyOutcome, UserError> {
        let old_access = &scheduler.state().policy().access;
        let mut notes = Vec::new();
        let (policy, lines) = match self {
            Self::Replace { mut policy, lines } => {
                notes = policy.keep_unstated_access(old_access, &lines);
                (*policy, lines)
            }
            Self::Set { key, value } => {
                let mut policy = scheduler.state().policy().clone();
                policy.set(&key, &value)?;
                (policy, KeyLines::default())
            }
        };
        let groups: BTreeSet<_> =
            policy.groups_of_classes().chain(policy.access.groups()).cloned().collect();
        notes.extend(note_unknown_users(&policy, accounts));
        let new_access = (policy.access != *old_access).then(|| policy.access.clone());
        let mut effect = scheduler
            .set_policy(now, policy, may_start_jobs)
            .map_err(|error| lines.locate(error))?;
        effect.notes.extend(notes);
        Ok(PolicyOutcome { effect, groups: groups.into_iter().collect(), new_access })
    }
}

fn note_unknown_users(policy: &Policy, accounts: &Accounts) -> Option<String> {
    let mut named: BTreeSet<_> = policy.users.keys().collect();
    for member in policy.classes.values().flat_map(|class| class.users.iter().flatten()) {
        if let Member::User(user) = member {
            named.insert(user);
        }
    }
    named.retain(|user| accounts.user(user).is_none());
    if named.is_empty() {
        return None;
    }
    let names: Vec<_> = named.iter().map(|user| user.as_str()).collect();
    Some(format!("the policy names users who have not been added: {}", names.join(", ")))
}

impl Handle {
    pub async fn change_policy(&self, change: PolicyChange) -> Result<PolicyOutcome, CommandError> {
        let changed = self.change(|cluster, now| {
            let may_start_jobs = !cluster.is_settling(now);
            let accounts = cluster.registry().accounts.clone();
            cluster.decide(now, |scheduler| change.apply(scheduler, &accounts, now, may_start_jobs))
        });
        Ok(changed.await??)
    }

    /// Sets the policy that `remuda init` was given.
    pub async fn set_initial_policy(&self, policy: Policy) -> Result<(), CommandError> {
        let set = self.change(|cluster, now| {
            cluster.decide(now, |scheduler| scheduler.set_policy(now, policy, false))
        });
        set.await?.map_err(|error| error.error)?;
        Ok(())
    }
}
