//! Commands with which a new leader applies today's rules about access to what it finds stored.
//! That may come from an earlier release, from other limits, or from a round that was cut short.
//! Each command writes nothing if there is nothing to change.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    auth::users::{AccessRole, AccountKind},
    base::{
        ids::{JobId, UserName},
        time::Timestamp,
    },
    job::spec::Accepted,
};

use super::users::update_holds;
use crate::{
    auth::{
        accounts::{AccountChange, Accounts, IssuedToken},
        token_life::Expiry,
        variables,
        vault::Vault,
    },
    config::Limits,
    leader::{Cluster, Handle},
    util::unavailable::Unavailable,
};

/// Keeps each round short.
const JOBS_SEALED_PER_ROUND: usize = 256;

impl Handle {
    /// Limits the lives of people's tokens, revokes the tokens whose sponsors are gone, and holds
    /// the jobs of users who have no access. A token with no expiry starts its life `today`.
    pub async fn enforce_access_rules(
        &self,
        limits: Limits,
        today: Timestamp,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, now| {
            for change in token_changes(&cluster.registry().accounts, today, &limits) {
                cluster.change_accounts(change);
            }
            let jobs = cluster.scheduler().state().jobs_after(JobId::NONE);
            let users: BTreeSet<_> = jobs.map(|job| job.accepted.user.name.clone()).collect();
            for user in &users {
                update_holds(cluster, now, user);
            }
        })
        .await
    }

    /// Encrypts the variables of the unfinished jobs that have theirs in clear.
    pub async fn seal_stored_variables(&self, vault: &Arc<Vault>) -> anyhow::Result<()> {
        let mut next = Some(JobId::NONE);
        while let Some(after) = next {
            let vault = vault.clone();
            next =
                self.change(move |cluster, now| seal_some(cluster, now, &vault, after)).await??;
        }
        Ok(())
    }
}

/// Seals some of the jobs that come after `after`. Returns the last of them, unless there was none.
fn seal_some(
    cluster: &mut Cluster,
    now: Timestamp,
    vault: &Vault,
    after: JobId,
) -> anyhow::Result<Option<JobId>> {
    let jobs = cluster.scheduler().state().jobs_after(after);
    let jobs: Vec<_> = jobs
        .filter(|job| job.finish.is_none() && variables::are_in_clear(&job.accepted))
        .take(JOBS_SEALED_PER_ROUND)
        .map(|job| (job.id, Accepted::clone(&job.accepted)))
        .collect();
    let last = jobs.last().map(|(id, _)| *id);
    for (id, mut accepted) in jobs {
        variables::seal(vault, &mut accepted)?;
        cluster.amend(now, id, |scheduler| {
            scheduler.seal_variables(now, id, accepted);
            Ok(())
        })?;
    }
    Ok(last)
}

fn token_changes(accounts: &Accounts, now: Timestamp, limits: &Limits) -> Vec<AccountChange> {
    let mut tokens: Vec<_> = accounts.issued_tokens().collect();
    tokens.sort_by_key(|(_, token)| token.view.created_at);
    // The sponsors of each user's tokens so far. If a token does not record which token it was made
    // with, it may have been any that its maker had by then.
    let mut sponsors_of = BTreeMap::<UserName, BTreeSet<UserName>>::new();
    let mut changes = Vec::new();
    for (hash, stored) in tokens {
        // A head keeps this token in its state directory, for root.
        if stored.view.created_by == UserName::scheduler() {
            continue;
        }
        let mut token = stored.clone();
        if token.inherited_sponsors.is_none() {
            let of_maker = sponsors_of.get(&token.view.created_by);
            token.inherited_sponsors = Some(of_maker.cloned().unwrap_or_default());
        }
        if let Some(user) = &token.view.user {
            sponsors_of.entry(user.clone()).or_default().extend(token.sponsors().cloned());
        }
        let owner = token.view.user.as_ref().and_then(|name| accounts.user(name));
        if owner.is_some_and(|owner| owner.kind != AccountKind::Service) {
            let expiry = Expiry::of_stored(&token.view, now, limits);
            token.view.expires_at = expiry.expires_at;
            token.view.renewable_until = expiry.renewable_until;
        }
        if has_lost_a_sponsor_for_good(accounts, &token) {
            changes.push(AccountChange::TokenRevoked(hash.clone()));
        } else if token.view != stored.view || stored.inherited_sponsors.is_none() {
            changes.push(AccountChange::TokenChanged(hash.clone(), token));
        }
    }
    changes
}

/// Whether an admin has removed or demoted a sponsor. What the name service decides can be undone.
fn has_lost_a_sponsor_for_good(accounts: &Accounts, token: &IssuedToken) -> bool {
    token.sponsors().any(|name| match accounts.user(name) {
        Some(user) => user.kind != AccountKind::Member && user.role < AccessRole::Admin,
        None => accounts.was_removed(name),
    })
}

#[cfg(test)]
mod tests {
    use remuda_common::{
        auth::users::{TokenKind, TokenView, User},
        base::units::Seconds,
        job::spec::Identity,
    };

    use super::*;
    use crate::auth::accounts::TokenHash;

    #[test]
    fn tokens_from_an_earlier_release_get_an_expiry_and_follow_their_likely_sponsors() {
        let start = Timestamp::from_millis(0);
        let mut accounts = Accounts::default();
        for (name, role, kind) in [
            ("demoted", AccessRole::User, AccountKind::Person),
            ("ann", AccessRole::Admin, AccountKind::Person),
            ("ci", AccessRole::User, AccountKind::Service),
        ] {
            let identity = Identity { name: name.parse().unwrap(), uid: 1, gid: 1, home: None };
            accounts.apply(&AccountChange::UserSet(User::new(identity, role, kind)));
        }
        let made = [("ann", "ann"), ("ann", "ci"), ("demoted", "ann"), ("ann", "ann")];
        for ((maker, user), number) in made.into_iter().zip(0..) {
            let view = TokenView {
                id: number.to_string(),
                kind: TokenKind::User,
                user: user.parse().ok(),
                note: None,
                created_by: maker.parse().unwrap(),
                created_at: start + Seconds(number),
                expires_at: None,
                renewable_until: None,
            };
            let hash = TokenHash::of(&view.id);
            let token = IssuedToken { view, nats_key: None, inherited_sponsors: None };
            accounts.apply(&AccountChange::TokenIssued(hash, token));
        }

        let now = start + Seconds::days(1000);
        for change in token_changes(&accounts, now, &Limits::default()) {
            accounts.apply(&change);
        }
        let expiry = |id| accounts.token(&TokenHash::of(id)).map(|view| view.expires_at);
        let in_90_days = Some(now + Seconds::days(90));
        assert_eq!(["0", "1", "2", "3"].map(expiry), [Some(in_90_days), Some(None), None, None]);
        assert!(token_changes(&accounts, now, &Limits::default()).is_empty());
    }
}
