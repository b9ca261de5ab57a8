//! What the journal holds, and the state that it folds into.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use remuda_common::{
    ids::{ClusterId, IdempotencyKey, JobId, SecretName, UserName},
    time::Timestamp,
};
use remuda_scheduler::Event;
use serde::{Deserialize, Serialize};

use crate::{
    accounts::{AccountChange, Accounts},
    vault::Sealed,
};

const RECEIPTS_KEPT: usize = 100_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// A coordinator takes over. Moving the journal on is what fences the one before it.
    Epoch {
        cluster: ClusterId,
        incarnation: u32,
        coordinator: String,
    },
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
    /// A submission and its receipt are one change, so that neither is stored without the other.
    Decided {
        event: Event,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        receipt: Option<Receipt>,
    },
}

/// Lets a repeated submission be answered with the job that the first one made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub user: UserName,
    pub key: IdempotencyKey,
    /// Of the request, to catch a key that is used again for another job.
    pub checksum: u32,
    pub job: JobId,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(from = "Vec<Receipt>", into = "Vec<Receipt>")]
pub(crate) struct Receipts {
    by_key: BTreeMap<(UserName, IdempotencyKey), Arc<Receipt>>,
    oldest_first: VecDeque<Arc<Receipt>>,
}

impl Receipts {
    pub fn find(&self, user: &UserName, key: &IdempotencyKey) -> Option<&Receipt> {
        self.by_key.get(&(user.clone(), key.clone())).map(Arc::as_ref)
    }

    fn add(&mut self, receipt: Receipt) {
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

impl From<Vec<Receipt>> for Receipts {
    fn from(list: Vec<Receipt>) -> Self {
        let mut receipts = Self::default();
        list.into_iter().for_each(|receipt| receipts.add(receipt));
        receipts
    }
}

impl From<Receipts> for Vec<Receipt> {
    fn from(receipts: Receipts) -> Self {
        receipts.oldest_first.into_iter().map(Arc::unwrap_or_clone).collect()
    }
}

/// The journalled state that is not the scheduler's.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Registry {
    /// The cluster and its incarnation, from the first epoch on.
    pub identity: Option<(ClusterId, u32)>,
    pub accounts: Arc<Accounts>,
    pub receipts: Receipts,
    pub secrets: Arc<BTreeMap<UserName, BTreeMap<SecretName, Sealed>>>,
    /// Jobs whose files are no longer kept, each until they would have expired anyway.
    pub deleted_files: BTreeMap<JobId, Timestamp>,
    /// Jobs whose webhooks are still to be called.
    pub webhooks: BTreeSet<JobId>,
}

impl Registry {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Epoch { cluster, incarnation, .. } => {
                self.identity = Some((cluster.clone(), *incarnation));
            }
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
            Change::Decided { event, receipt } => {
                receipt.iter().for_each(|receipt| self.receipts.add(receipt.clone()));
                if let Event::JobSubmitted { job, accepted, .. } = event {
                    self.webhooks.extend(accepted.spec.webhook.as_ref().map(|_| *job));
                }
            }
        }
    }

    pub fn secret(&self, user: &UserName, name: &SecretName) -> Option<&Sealed> {
        self.secrets.get(user)?.get(name)
    }
}
