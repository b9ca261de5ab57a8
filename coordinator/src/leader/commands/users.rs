//! Commands that give users access and take it away. Each one brings the user's jobs and tokens
//! into line in the same round.

use remuda_common::{
    auth::users::{AccessRole, TokenKind, User, UserRemoved},
    base::{
        ids::{JobId, UserName},
        text::counted,
        time::Timestamp,
    },
};

use super::recovery_keys::remove_keys_of;
use crate::{
    auth::{
        accounts::{AccountChange, IssuedToken},
        listing::{Listing, Verdict},
    },
    journal::record::Change,
    leader::{Cluster, Handle},
    util::unavailable::Unavailable,
};

/// An admin's addition of a user, or change to one.
pub(crate) struct UserChange {
    pub user: User,
    /// `None` keeps the listing that the account has.
    pub listing: Option<Listing>,
    /// Whether a removed user returns. Otherwise their name passes to another person.
    pub is_same_person: bool,
}

/// What the name service means for one account.
pub(crate) struct AccountCheck {
    /// The account as it was judged. The verdict is dropped if the account has changed since.
    pub before: User,
    pub verdict: Verdict,
    /// Whether an outage of the name service would explain the verdict too.
    pub is_doubtful: bool,
}

impl Handle {
    /// Adds a user, or replaces the user of that name. Returns notes for the admin.
    pub async fn set_user(&self, change: UserChange) -> Result<Vec<String>, Unavailable> {
        self.change(|cluster, now| set_user(cluster, now, change)).await
    }

    /// Makes the account that a user gets by being in a group. It never brings back a removed user,
    /// or replaces an account. Returns whether it has made one.
    pub async fn add_member(&self, member: User) -> Result<bool, Unavailable> {
        self.change(move |cluster, _| {
            let accounts = &cluster.registry().accounts;
            let name = &member.identity.name;
            let is_new = accounts.user(name).is_none() && !accounts.was_removed(name);
            if is_new {
                cluster.change_accounts(AccountChange::UserSet(member));
            }
            is_new
        })
        .await
    }

    /// Applies verdicts of the name service. Returns each account that has changed.
    pub async fn apply_checks(&self, checks: Vec<AccountCheck>) -> Result<Vec<User>, Unavailable> {
        self.change(|cluster, now| {
            checks.into_iter().filter_map(|check| apply_check(cluster, now, check)).collect()
        })
        .await
    }

    /// Removes a user, revokes their tokens and holds their jobs. `by` is who removes them.
    pub async fn remove_user(
        &self,
        name: UserName,
        by: UserName,
    ) -> Result<UserRemoved, Unavailable> {
        self.change(move |cluster, now| remove_user(cluster, now, name, by)).await
    }
}

fn set_user(cluster: &mut Cluster, now: Timestamp, change: UserChange) -> Vec<String> {
    let UserChange { user, listing, is_same_person } = change;
    let name = user.identity.name.clone();
    let mut notes = Vec::new();
    if cluster.registry().accounts.was_removed(&name) && !is_same_person {
        pass_name_on(cluster, now, &name);
        notes.push(format!(
            "{name} starts with none of the secrets or jobs of the {name} who was removed"
        ));
    }
    if user.role < AccessRole::Admin {
        let revoked = revoke_sponsored(cluster, &name, |_| true);
        if revoked > 0 {
            notes
                .push(format!("revoked {} that {name} made for others", counted(revoked, "token")));
        }
        for id in remove_keys_of(cluster, &name) {
            notes.push(format!("removed recovery key {id}, which {name} had added"));
        }
    }
    if let Some(listing) = listing {
        cluster.change_accounts(AccountChange::ListingSet(name.clone(), listing));
    }
    cluster.change_accounts(AccountChange::UserSet(user));
    update_holds(cluster, now, &name);
    notes
}

/// Separates a name from all that its last holder has left. Their jobs stay, for operators alone.
fn pass_name_on(cluster: &mut Cluster, now: Timestamp, name: &UserName) {
    let secrets = cluster.registry().secrets.get(name).into_iter().flatten();
    let secrets: Vec<_> = secrets.map(|(secret, _)| secret.clone()).collect();
    for secret in secrets {
        cluster.record(Change::SecretSet { user: name.clone(), name: secret, value: None });
    }
    let bookings = cluster.scheduler().state().bookings().filter(|booking| booking.user == *name);
    let bookings: Vec<_> = bookings.map(|booking| booking.id).collect();
    for id in bookings {
        if let Err(error) = cluster.decide(now, |scheduler| scheduler.cancel_booking(now, id)) {
            tracing::warn!("booking {id} of the earlier {name} stays: {}", error.message);
        }
    }
    let first_job = cluster.scheduler().state().next_job_id();
    cluster.change_accounts(AccountChange::NameReused { name: name.clone(), first_job });
}

fn apply_check(cluster: &mut Cluster, now: Timestamp, check: AccountCheck) -> Option<User> {
    let AccountCheck { before, verdict: Verdict { user, listing }, is_doubtful } = check;
    let name = &before.identity.name;
    if cluster.registry().accounts.user(name) != Some(&before) {
        return None;
    }
    if let Some(listing) = listing {
        cluster.change_accounts(AccountChange::ListingSet(name.clone(), listing));
    }
    // The coordinator checks a token's sponsors at each use. A monitor's credential and a recovery
    // key can only be taken away for good, and so never in doubt.
    if !user.has_role(AccessRole::Admin) && !is_doubtful {
        revoke_sponsored(cluster, name, |token| token.view.kind == TokenKind::Monitor);
        remove_keys_of(cluster, name);
    }
    if user == before {
        return None;
    }
    cluster.change_accounts(AccountChange::UserSet(user.clone()));
    update_holds(cluster, now, name);
    Some(user)
}

fn remove_user(cluster: &mut Cluster, now: Timestamp, name: UserName, by: UserName) -> UserRemoved {
    // Users who remove themselves could otherwise release jobs that are held in their own name.
    let held_by = if name == by { UserName::scheduler() } else { by };
    let mut held_jobs = Vec::new();
    for job in jobs_of(cluster, &name) {
        // The scheduler refuses to hold a job that has ended.
        if cluster.decide(now, |scheduler| scheduler.hold(now, job, held_by.clone())).is_ok() {
            held_jobs.push(job);
        }
    }
    let tokens_before = cluster.registry().accounts.tokens().count();
    cluster.change_accounts(AccountChange::UserRemoved(name.clone()));
    let revoked_tokens = tokens_before - cluster.registry().accounts.tokens().count();
    update_holds(cluster, now, &name);
    let removed_recovery_keys = remove_keys_of(cluster, &name);
    UserRemoved { revoked_tokens, held_jobs, removed_recovery_keys }
}

fn jobs_of(cluster: &Cluster, name: &UserName) -> Vec<JobId> {
    cluster.scheduler().state().jobs_of(name, JobId::NONE).map(|job| job.id).collect()
}

/// Holds each of a user's jobs that may no longer run, and lifts that hold from those that may.
pub(super) fn update_holds(cluster: &mut Cluster, now: Timestamp, name: &UserName) {
    for job in jobs_of(cluster, name) {
        let has_access = cluster.registry().accounts.may_run(name, job);
        cluster.decide(now, |scheduler| scheduler.set_owner_access(now, job, has_access));
    }
}

/// Revokes those of the tokens that a user sponsors which `is_chosen`, and returns their number.
fn revoke_sponsored(
    cluster: &mut Cluster,
    sponsor: &UserName,
    is_chosen: impl Fn(&IssuedToken) -> bool,
) -> usize {
    let mut hashes = Vec::new();
    for (hash, token) in cluster.registry().accounts.issued_tokens() {
        if is_chosen(token) && token.sponsors().any(|name| name == sponsor) {
            hashes.push(hash.clone());
        }
    }
    for hash in &hashes {
        cluster.change_accounts(AccountChange::TokenRevoked(hash.clone()));
    }
    hashes.len()
}
