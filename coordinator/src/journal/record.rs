//! What the journal holds, and the state that it folds into.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use remuda_common::{
    api::audit::AuditEntry,
    base::{
        ids::{ClusterId, IdempotencyKey, JobId, SecretName, UserName},
        time::Timestamp,
    },
    protocol::{
        agent::Generation,
        heads::{HeadId, Roster},
    },
};
use remuda_scheduler::Event;
use serde::{Deserialize, Serialize};

use crate::auth::{
    accounts::{AccountChange, Accounts},
    vault::Sealed,
};

const RECEIPTS_KEPT: usize = 100_000;
const TERMS_KEPT: usize = 256;

/// The time for which one coordinator leads.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Term {
    /// At random.
    pub id: u64,
    pub head: HeadId,
    /// The sequence of its first record.
    pub first: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// A coordinator takes over. Moving the journal on is what fences the one before it.
    Epoch {
        cluster: ClusterId,
        incarnation: u32,
        term: Term,
    },
    /// Nobody goes on from here but by the snapshot that the repair then saves.
    Repairing,
    Heads(Arc<Roster>),
    Account(AccountChange),
    /// With no value, it is removed.
    SecretSet {
        user: UserName,
        name: SecretName,
        value: Option<Sealed>,
    },
    /// `until` is when they would have expired.
    FilesDeleted {
        at: Timestamp,
        job: JobId,
        until: Timestamp,
    },
    /// It has been called, or given up.
    WebhookSettled {
        job: JobId,
    },
    /// The audit log's entry for a submission, which so costs no second sync.
    Audited {
        job: JobId,
        entry: AuditEntry,
    },
    /// The audit log has those of the jobs up to this one.
    AuditCopied {
        job: JobId,
    },
    /// A submission and its receipt are one change, so that neither is stored without the other.
    Decided {
        event: Event,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        receipt: Option<IdempotencyRecord>,
    },
}

/// Lets a repeated submission be answered with the job that the first one made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IdempotencyRecord {
    pub user: UserName,
    pub key: IdempotencyKey,
    /// Of the request, to catch a key that is used again for another job.
    pub checksum: u32,
    pub job: JobId,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(from = "Vec<IdempotencyRecord>", into = "Vec<IdempotencyRecord>")]
pub(crate) struct IdempotencyRecords {
    by_key: BTreeMap<(UserName, IdempotencyKey), Arc<IdempotencyRecord>>,
    oldest_first: VecDeque<Arc<IdempotencyRecord>>,
}

impl IdempotencyRecords {
    pub fn find(&self, user: &UserName, key: &IdempotencyKey) -> Option<&IdempotencyRecord> {
        self.by_key.get(&(user.clone(), key.clone())).map(Arc::as_ref)
    }

    fn add(&mut self, receipt: IdempotencyRecord) {
        let receipt = Arc::new(receipt);
        self.by_key.insert((receipt.user.clone(), receipt.key.clone()), receipt.clone());
        self.oldest_first.push_back(receipt);
        if self.oldest_first.len() > RECEIPTS_KEPT
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&(oldest.user.clone(), oldest.key.clone()));
        }
    }
}

impl From<Vec<IdempotencyRecord>> for IdempotencyRecords {
    fn from(list: Vec<IdempotencyRecord>) -> Self {
        let mut receipts = Self::default();
        for receipt in list {
            receipts.add(receipt);
        }
        receipts
    }
}

impl From<IdempotencyRecords> for Vec<IdempotencyRecord> {
    fn from(receipts: IdempotencyRecords) -> Self {
        receipts.oldest_first.into_iter().map(Arc::unwrap_or_clone).collect()
    }
}

/// The journalled state that is not the scheduler's.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Registry {
    /// The cluster and its incarnation, from the first epoch on.
    pub identity: Option<(ClusterId, u32)>,
    /// The latest of this incarnation.
    terms: VecDeque<Term>,
    pub roster: Arc<Roster>,
    /// The incarnation that began with the latest restore.
    pub restored_as: Option<u32>,
    /// When it was last restored or repaired.
    pub went_back_at: Option<Timestamp>,
    pub accounts: Arc<Accounts>,
    pub receipts: IdempotencyRecords,
    pub secrets: Arc<BTreeMap<UserName, BTreeMap<SecretName, Sealed>>>,
    /// Jobs whose files are no longer kept, each until they would have expired anyway.
    pub deleted_files: BTreeMap<JobId, Timestamp>,
    /// Jobs whose webhooks are still to be called.
    pub webhooks: BTreeSet<JobId>,
    /// Entries that are still to be copied to the audit log.
    pub audited: BTreeMap<JobId, AuditEntry>,
}

impl Registry {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Epoch { cluster, incarnation, term } => {
                self.identity = Some((cluster.clone(), *incarnation));
                self.terms.push_back(term.clone());
                self.terms.drain(..self.terms.len().saturating_sub(TERMS_KEPT));
            }
            Change::Repairing => {}
            Change::Heads(roster) => self.roster = roster.clone(),
            Change::Account(change) => Arc::make_mut(&mut self.accounts).apply(change),
            Change::SecretSet { user, name, value } => {
                let own = Arc::make_mut(&mut self.secrets).entry(user.clone()).or_default();
                own.remove(name);
                own.extend(value.clone().map(|value| (name.clone(), value)));
            }
            Change::FilesDeleted { at, job, until } => {
                self.deleted_files.retain(|_, until| *until > *at);
                self.deleted_files.insert(*job, *until);
            }
            Change::WebhookSettled { job } => drop(self.webhooks.remove(job)),
            Change::Audited { job, entry } => drop(self.audited.insert(*job, entry.clone())),
            Change::AuditCopied { job } => self.audited.retain(|own, _| own > job),
            Change::Decided { event, receipt } => {
                for receipt in receipt.iter() {
                    self.receipts.add(receipt.clone());
                }
                if let Event::JobSubmitted { job, accepted, .. } = event {
                    self.webhooks.extend(accepted.spec.webhook.as_ref().map(|_| *job));
                }
            }
        }
    }

    pub fn term(&self) -> Option<&Term> {
        self.terms.back()
    }

    /// For a state that goes on in a journal that does not lead to it.
    pub fn reincarnate(&mut self, now: Timestamp) {
        // By the clock, so that it rises even if the same backup is restored a second time.
        let by_clock = u32::try_from(now.millis() / 1000).unwrap_or(0);
        if let Some((_, own)) = &mut self.identity {
            *own = by_clock.max(own.saturating_add(1));
        }
        self.terms.clear();
    }

    /// Whether a set was made from this journal, or from one that it is known to replace.
    pub fn has_led_to(&self, set: Generation, newest: Generation) -> bool {
        if set.incarnation != newest.incarnation {
            return set < newest;
        }
        match self.terms.iter().position(|term| term.id == set.term) {
            Some(at) => {
                set.sequence < self.terms.get(at + 1).map_or(newest.sequence + 1, |next| next.first)
            }
            None => self.terms.len() == TERMS_KEPT && set.sequence < self.terms[0].first,
        }
    }

    pub fn secret(&self, user: &UserName, name: &SecretName) -> Option<&Sealed> {
        self.secrets.get(user)?.get(name)
    }
}
