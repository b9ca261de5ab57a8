//! The submissions whose idempotency keys are remembered, so that a repeat creates no second job.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use remuda_common::base::ids::{IdempotencyKey, UserName};
use serde::{Deserialize, Serialize};

use super::record::IdempotencyRecord;

/// How many of the cluster's latest records are kept.
const MAX_LATEST: usize = 100_000;
/// How many records each user keeps beyond those, so that nobody can push out another user's keys.
const MAX_OLDER_PER_USER: usize = 100;

/// The remembered submissions. Each queue has its oldest record first.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(from = "Vec<IdempotencyRecord>", into = "Vec<IdempotencyRecord>")]
pub(crate) struct IdempotencyRecords {
    by_key: BTreeMap<(UserName, IdempotencyKey), Arc<IdempotencyRecord>>,
    latest: VecDeque<Arc<IdempotencyRecord>>,
    older: BTreeMap<UserName, VecDeque<Arc<IdempotencyRecord>>>,
}

impl IdempotencyRecords {
    pub fn find(&self, user: &UserName, key: &IdempotencyKey) -> Option<&IdempotencyRecord> {
        self.by_key.get(&(user.clone(), key.clone())).map(Arc::as_ref)
    }

    pub(super) fn add(&mut self, record: IdempotencyRecord) {
        let record = Arc::new(record);
        self.by_key.insert((record.user.clone(), record.key.clone()), record.clone());
        self.latest.push_back(record);
        if self.latest.len() > MAX_LATEST
            && let Some(oldest) = self.latest.pop_front()
        {
            self.add_older(oldest);
        }
    }

    fn add_older(&mut self, record: Arc<IdempotencyRecord>) {
        let of_user = self.older.entry(record.user.clone()).or_default();
        of_user.push_back(record);
        if of_user.len() > MAX_OLDER_PER_USER
            && let Some(oldest) = of_user.pop_front()
        {
            let key = (oldest.user.clone(), oldest.key.clone());
            // The next owner of a user's name may have used the same key since.
            if self.by_key.get(&key).is_some_and(|found| Arc::ptr_eq(found, &oldest)) {
                self.by_key.remove(&key);
            }
        }
    }
}

impl From<Vec<IdempotencyRecord>> for IdempotencyRecords {
    fn from(list: Vec<IdempotencyRecord>) -> Self {
        let mut records = Self::default();
        for record in list {
            records.add(record);
        }
        records
    }
}

/// The older records come first, so that adding the list in order gives the same queues.
impl From<IdempotencyRecords> for Vec<IdempotencyRecord> {
    fn from(records: IdempotencyRecords) -> Self {
        let older = records.older.into_values().flatten();
        older.chain(records.latest).map(Arc::unwrap_or_clone).collect()
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::base::ids::JobId;

    use super::*;

    fn record(user: &str, job: u64) -> IdempotencyRecord {
        let user = user.parse().unwrap();
        let key = format!("key-{job}").parse().unwrap();
        IdempotencyRecord { user, key, checksum: 0, job: JobId(job) }
    }

    #[test]
    fn a_flood_pushes_out_only_the_keys_of_its_own_user_even_across_a_snapshot() {
        let mut records = IdempotencyRecords::default();
        records.add(record("bo", 0));
        for job in 1..=100_150 {
            records.add(record("ann", job));
        }
        let reloaded = IdempotencyRecords::from(Vec::from(records.clone()));
        for records in [records, reloaded] {
            let is_known = |user, job| {
                let wanted = record(user, job);
                records.find(&wanted.user, &wanted.key).is_some()
            };
            assert!(is_known("bo", 0));
            assert!(!is_known("ann", 50));
            assert!(is_known("ann", 51));
        }
    }
}
