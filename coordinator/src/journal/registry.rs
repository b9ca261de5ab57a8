//! The journalled state that is not the scheduler's: accounts, secrets, heads and the like.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use remuda_common::{
    api::{audit::AuditEntry, keys::RecoveryKey},
    base::{
        ids::{AttemptId, ClusterId, JobId, SecretName, UserName},
        time::Timestamp,
    },
    protocol::{agent::Generation, heads::Roster},
};
use remuda_scheduler::{ClockStep, Event};
use serde::{Deserialize, Serialize};

use super::{
    idempotency::IdempotencyRecords,
    record::{Change, LateResults, Term},
};
use crate::{
    auth::{
        accounts::Accounts,
        rotation::{RotationChange, RotationRecord},
        vault::SealedSecret,
    },
    util::clock::ClockHistory,
};

const MAX_TERMS: usize = 256;
/// Further results of a user stay on their nodes while this many are stored and have not expired.
const MAX_LATE_RESULTS_PER_USER: usize = 5_000;

/// What the journal's changes fold into, apart from the scheduler's state.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Registry {
    /// The cluster's id and its incarnation, which rises with each restore and repair. It is `None`
    /// only before the first leader.
    pub identity: Option<(ClusterId, u32)>,
    /// The latest terms of this incarnation, oldest first.
    terms: VecDeque<Term>,
    pub roster: Arc<Roster>,
    /// The incarnation that began with the latest restore.
    pub restored_as: Option<u32>,
    /// When the cluster was last restored or repaired.
    pub went_back_at: Option<Timestamp>,
    #[serde(default)]
    pub clock: ClockHistory,
    /// The key from which the marks of superseded attempts are named. It never changes, because a
    /// running attempt knows only the name that it was given at its start.
    #[serde(default)]
    pub mark_key: Option<u64>,
    pub accounts: Arc<Accounts>,
    pub receipts: IdempotencyRecords,
    pub secrets: Arc<BTreeMap<UserName, BTreeMap<SecretName, SealedSecret>>>,
    /// The keys that backups are encrypted to.
    #[serde(default)]
    pub recovery_keys: Vec<RecoveryKey>,
    #[serde(default)]
    pub rotation: Arc<RotationRecord>,
    /// Jobs whose files are no longer kept, each until they would have expired anyway.
    pub deleted_files: BTreeMap<JobId, Timestamp>,
    /// What nodes have stored of attempts that had ended already.
    #[serde(default)]
    pub late_results: Arc<BTreeMap<AttemptId, LateResults>>,
    /// Jobs whose webhooks are still to be called.
    pub webhooks: BTreeSet<JobId>,
    /// Entries that are still to be copied to the audit log.
    pub audited: BTreeMap<JobId, AuditEntry>,
}

impl Registry {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Epoch { cluster, incarnation, term, mark_key, clock_held_since } => {
                self.mark_key = mark_key.or(self.mark_key);
                self.clock.held_since = *clock_held_since;
                self.identity = Some((cluster.clone(), *incarnation));
                self.terms.push_back(term.clone());
                self.terms.drain(..self.terms.len().saturating_sub(MAX_TERMS));
            }
            Change::Repairing => {}
            Change::Heads(roster) => {
                Arc::make_mut(&mut self.rotation).on_roster(&self.roster, roster);
                self.roster = roster.clone();
            }
            Change::Account(change) => Arc::make_mut(&mut self.accounts).apply(change),
            Change::SecretSet { user, name, value } => {
                Arc::make_mut(&mut self.rotation).on_secret_set(user, name);
                let secrets = Arc::make_mut(&mut self.secrets).entry(user.clone()).or_default();
                match value {
                    Some(value) => secrets.insert(name.clone(), value.clone()),
                    None => secrets.remove(name),
                };
            }
            Change::RecoveryKeys(keys) => self.recovery_keys.clone_from(keys),
            Change::Rotation(change) => {
                let rotation = Arc::make_mut(&mut self.rotation);
                rotation.apply(change);
                if let RotationChange::Finished(_) = change {
                    let names = self.secrets.iter();
                    rotation.exposed_secrets = names
                        .map(|(user, secrets)| (user.clone(), secrets.keys().cloned().collect()))
                        .collect();
                }
            }
            Change::FilesDeleted { at, job, until } => {
                self.deleted_files.retain(|_, until| *until > *at);
                self.deleted_files.insert(*job, *until);
            }
            Change::ResultsStored { attempt, results } => self.add_late_results(*attempt, results),
            Change::WebhookSettled { job } => {
                self.webhooks.remove(job);
            }
            Change::Audited { job, entry } => {
                self.audited.insert(*job, entry.clone());
            }
            Change::AuditCopied { job } => self.audited.retain(|audited, _| audited > job),
            Change::Decided { event, receipt } => {
                if let Some(receipt) = receipt {
                    self.receipts.add(receipt.clone());
                }
                if let Event::ClockStepped { step } = event {
                    self.on_clock_step(*step);
                }
                if let Event::JobSubmitted { job, accepted, .. } = event
                    && accepted.spec.webhook.is_some()
                {
                    self.webhooks.insert(*job);
                }
            }
        }
    }

    fn add_late_results(&mut self, attempt: AttemptId, results: &LateResults) {
        let all = Arc::make_mut(&mut self.late_results);
        all.retain(|_, older| older.until > results.at);
        // A record outlasts its files. With twice the limit, the oldest one's have long expired.
        let of_user = || all.iter().filter(|(_, older)| older.user == results.user);
        if of_user().count() >= 2 * MAX_LATE_RESULTS_PER_USER
            && let Some((&oldest, _)) = of_user().min_by_key(|(_, older)| older.at)
        {
            all.remove(&oldest);
        }
        all.insert(attempt, results.clone());
    }

    /// Whether a user has reached the limit on late results that were stored after `cutoff`.
    pub fn is_full_of_late_results(&self, user: &UserName, cutoff: Timestamp) -> bool {
        let all = self.late_results.values();
        let unexpired = all.filter(|late| late.user == *user && late.at > cutoff);
        unexpired.count() >= MAX_LATE_RESULTS_PER_USER
    }

    fn on_clock_step(&mut self, step: ClockStep) {
        self.clock.on_step(step);
        Arc::make_mut(&mut self.accounts).on_clock_step(step);
        // A restore goes by the system's date, which may have been ahead.
        self.went_back_at = self.went_back_at.map(|at| at.min(step.to));
        // Files do not age in the time that is stepped over, so their records must last longer.
        let late_results = Arc::make_mut(&mut self.late_results).values_mut();
        for until in self.deleted_files.values_mut().chain(late_results.map(|late| &mut late.until))
        {
            *until = *until + step.to.since(step.from);
        }
    }

    /// The term of the latest leader.
    pub fn term(&self) -> Option<&Term> {
        self.terms.back()
    }

    /// Starts a new incarnation. A restored or repaired state needs one, because it goes on in a
    /// journal that does not lead to it.
    pub fn reincarnate(&mut self, now: Timestamp) {
        // The number comes from the clock, so that it rises even if the same backup is restored a second time.
        let by_clock = u32::try_from(now.millis() / 1000).unwrap_or(0);
        if let Some((_, incarnation)) = &mut self.identity {
            *incarnation = by_clock.max(incarnation.saturating_add(1));
        }
        self.terms.clear();
    }

    /// Notes that a restore or a repair has taken the registry back to how it was at `as_of`.
    pub fn go_back(&mut self, now: Timestamp, as_of: Option<Timestamp>) {
        self.went_back_at = Some(now);
        Arc::make_mut(&mut self.accounts).suspend(as_of);
    }

    /// Whether an agent's desired set was made from this journal, or from an earlier incarnation.
    /// `newest` is the journal's current position.
    pub fn has_led_to(&self, set: Generation, newest: Generation) -> bool {
        if set.incarnation != newest.incarnation {
            return set < newest;
        }
        match self.terms.iter().position(|term| term.id == set.term) {
            Some(position) => match self.terms.get(position + 1) {
                Some(next_term) => set.sequence < next_term.first,
                None => set.sequence <= newest.sequence,
            },
            // An unknown term is believed only if it is older than all that are still kept.
            None => self.terms.len() == MAX_TERMS && set.sequence < self.terms[0].first,
        }
    }

    pub fn secret(&self, user: &UserName, name: &SecretName) -> Option<&SealedSecret> {
        self.secrets.get(user)?.get(name)
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::base::units::Seconds;

    use super::*;

    fn stored(user: &str, second: u32) -> (AttemptId, LateResults) {
        let at = Timestamp::from_millis(0) + Seconds(second.into());
        let user = user.parse().unwrap();
        let until = at + Seconds::days(400);
        let results = LateResults { user, at, until, outputs: None, checkpoint: None };
        (AttemptId { job: JobId(1), task: second, number: 1 }, results)
    }

    #[test]
    fn one_users_late_results_are_bounded_and_push_out_nobody_elses() {
        let mut records = BTreeMap::from([stored("bo", 0)]);
        records.extend((1..=10_000).map(|second| stored("ann", second)));
        let mut registry = Registry { late_results: Arc::new(records), ..Registry::default() };
        let (attempt, results) = stored("ann", 10_001);
        registry.apply(&Change::ResultsStored { attempt, results });
        let tasks: Vec<_> = registry.late_results.keys().map(|attempt| attempt.task).collect();
        assert_eq!((tasks.len(), &tasks[..2]), (10_001, &[0, 2][..]));

        let is_full = |user, cutoff| {
            let (_, LateResults { user, at, .. }) = stored(user, cutoff);
            registry.is_full_of_late_results(&user, at)
        };
        assert!(is_full("ann", 5_001));
        assert!(!is_full("ann", 5_002));
        assert!(!is_full("bo", 0));
    }
}
