//! Decides from the head's name service whether an account still has access. No I/O.
//!
//! A name service that is down often answers "no such user". So nothing that is decided here
//! deletes anything: an account gets its access back as soon as the name service has it again,
//! unless its user was found to be gone for good.

use remuda_common::{
    auth::users::{AccessLoss, AccountKind, User},
    base::ids::UserName,
    job::spec::Identity,
    policy::Access,
};
use serde::{Deserialize, Serialize};

use super::nss::Sighting;

/// The uid of a viewer who has no account on the head.
pub(crate) const NOBODY: u32 = 65_534;

/// How a head's name service listed an account when the account last had access.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Listing {
    /// The head's host name. Another head may have other local accounts.
    head: String,
    /// The fingerprint of the account's entry. `None` if the name service had no such entry.
    fingerprint: Option<u32>,
    /// Who had the account's uid under another name.
    uid_owner: Option<UserName>,
    /// Whether the entry has since been missing for so long that any new one may be someone else's.
    is_gone_for_good: bool,
}

impl Listing {
    pub fn new(head: &str, sighting: &Sighting) -> Self {
        Self {
            head: head.to_owned(),
            fingerprint: sighting.person.as_ref().map(|person| person.fingerprint),
            uid_owner: sighting.uid_owner.clone(),
            is_gone_for_good: false,
        }
    }

    pub fn is_gone_for_good(&self) -> bool {
        self.is_gone_for_good
    }

    pub fn gone_for_good(&self) -> Self {
        Self { is_gone_for_good: true, ..self.clone() }
    }

    fn may_be_of_another_person(&self, fingerprint: u32) -> bool {
        self.is_gone_for_good || self.fingerprint.is_some_and(|old| old != fingerprint)
    }
}

/// The host name of this head.
pub(crate) fn this_head() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

/// An account, with what is on record about it.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub user: &'a User,
    pub listing: Option<&'a Listing>,
    /// The host name of the head whose name service is asked.
    pub head: &'a str,
}

/// What an account should be, given what the name service says.
pub(crate) struct Verdict {
    pub user: User,
    /// The account's new listing, if that has changed.
    pub listing: Option<Listing>,
}

impl Subject<'_> {
    fn listing_here(&self) -> Option<&Listing> {
        self.listing.filter(|listing| listing.head == self.head)
    }

    /// Whether the account depends on an entry in this head's name service.
    pub fn is_listed(&self) -> bool {
        self.user.kind == AccountKind::Member
            || self.listing_here().is_some_and(|listing| listing.fingerprint.is_some())
    }

    pub fn judge(&self, sighting: &Sighting, access: &Access) -> Verdict {
        let mut user = self.user.clone();
        user.lost_access = self.access_loss(sighting, access);
        if user.lost_access.is_some() {
            return Verdict { user, listing: None };
        }
        if let Some(person) = &sighting.person
            && user.kind == AccountKind::Member
        {
            user.identity = Identity { name: user.identity.name, ..person.identity.clone() };
            user.role = access.role_of(&person.groups).unwrap_or(user.role);
        }
        // A listing gives way only to an entry. It may be another head's, or older than an outage.
        let seen = Listing::new(self.head, sighting);
        let is_news = match self.listing {
            Some(listing) => sighting.person.is_some() && *listing != seen,
            None => true,
        };
        Verdict { user, listing: is_news.then_some(seen) }
    }

    fn access_loss(&self, sighting: &Sighting, access: &Access) -> Option<AccessLoss> {
        let Some(person) = &sighting.person else { return self.loss_without_entry(sighting) };
        // `useradd` often gives a name the uid that it had before.
        let was_gone =
            matches!(self.user.lost_access, Some(AccessLoss::Deleted | AccessLoss::Replaced));
        if was_gone
            && self.listing.is_some_and(|old| old.may_be_of_another_person(person.fingerprint))
        {
            return Some(AccessLoss::Replaced);
        }
        let is_member = self.user.kind == AccountKind::Member;
        (is_member && access.role_of(&person.groups).is_none()).then_some(AccessLoss::LeftGroup)
    }

    fn loss_without_entry(&self, sighting: &Sighting) -> Option<AccessLoss> {
        if self.is_listed() {
            let is_replaced = sighting.is_name_taken || sighting.uid_owner.is_some();
            return Some(if is_replaced { AccessLoss::Replaced } else { AccessLoss::Deleted });
        }
        // An admin may have given the account its uid. That holds until the uid passes to someone new.
        let known_owner = self.listing.and_then(|listing| listing.uid_owner.as_ref());
        let has_new_owner =
            sighting.uid_owner.as_ref().is_some_and(|owner| Some(owner) != known_owner);
        if self.listing_here().is_some() {
            return has_new_owner.then_some(AccessLoss::Replaced);
        }
        // The account comes from another head, or from a release that kept no listings.
        let is_own_uid = self.user.kind != AccountKind::Service && self.user.identity.uid != NOBODY;
        if has_new_owner && is_own_uid { Some(AccessLoss::Replaced) } else { self.user.lost_access }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use remuda_common::{auth::users::AccessRole, policy::Groups};

    use super::*;
    use crate::auth::nss::Person;

    fn ann() -> Identity {
        Identity { name: "ann".parse().unwrap(), uid: 1000, gid: 1000, home: None }
    }

    fn present(fingerprint: u32) -> Sighting {
        let person = Person { identity: ann(), groups: Groups::new(), fingerprint };
        Sighting { person: Some(Arc::new(person)), ..Sighting::default() }
    }

    fn uid_of(owner: &str) -> Sighting {
        Sighting { uid_owner: owner.parse().ok(), ..Sighting::default() }
    }

    /// The state of an account after each of these checks. An admin adds it at the first one.
    fn losses(checks: &[(&str, Sighting)]) -> Vec<Option<AccessLoss>> {
        let (head, sighting) = &checks[0];
        losses_from(Some(Listing::new(head, sighting)), checks)
    }

    fn losses_from(
        mut listing: Option<Listing>,
        checks: &[(&str, Sighting)],
    ) -> Vec<Option<AccessLoss>> {
        let mut user = User::new(ann(), AccessRole::User, AccountKind::Person);
        let mut losses = Vec::new();
        for (head, sighting) in checks {
            let subject = Subject { user: &user, listing: listing.as_ref(), head };
            let verdict = subject.judge(sighting, &Access::default());
            user = verdict.user;
            listing = verdict.listing.or(listing);
            losses.push(user.lost_access);
        }
        losses
    }

    #[test]
    fn an_account_follows_its_entry_and_comes_back_only_as_the_same_person() {
        let checks =
            [present(1), present(2), Sighting::default(), uid_of("bo"), present(3), present(2)];
        let [deleted, replaced] = [AccessLoss::Deleted, AccessLoss::Replaced].map(Some);
        assert_eq!(
            losses(&checks.map(|sighting| ("head", sighting))),
            [None, None, deleted, replaced, replaced, None]
        );
    }

    #[test]
    fn an_account_that_was_never_listed_works_until_its_uid_passes_on() {
        let checks = [uid_of("a.smith"), Sighting::default(), uid_of("a.smith"), uid_of("bo")];
        assert_eq!(
            losses(&checks.map(|sighting| ("head", sighting))),
            [None, None, None, Some(AccessLoss::Replaced)]
        );
    }

    #[test]
    fn a_head_that_never_had_the_entry_changes_nothing() {
        let absent = Sighting::default;
        let checks = [("a", present(1)), ("b", absent()), ("a", absent()), ("b", absent())];
        let deleted = Some(AccessLoss::Deleted);
        assert_eq!(losses(&checks), [None, None, deleted, deleted]);
    }

    #[test]
    fn a_uid_that_passed_on_before_an_upgrade_or_a_move_of_the_head_is_noticed() {
        let replaced = Some(AccessLoss::Replaced);
        assert_eq!(losses_from(None, &[("head", uid_of("bo"))]), [replaced]);
        assert_eq!(losses_from(None, &[("head", Sighting::default())]), [None]);
        assert_eq!(losses(&[("old", present(1)), ("new", uid_of("bo"))]), [None, replaced]);
        assert_eq!(losses(&[("old", uid_of("a.smith")), ("new", uid_of("a.smith"))]), [None, None]);
    }

    #[test]
    fn an_identical_entry_does_not_bring_back_a_user_who_is_gone_for_good() {
        let listing = Listing::new("head", &present(1)).gone_for_good();
        let checks = [("head", Sighting::default()), ("head", present(1))];
        let expected = [AccessLoss::Deleted, AccessLoss::Replaced].map(Some);
        assert_eq!(losses_from(Some(listing), &checks), expected);
    }
}
