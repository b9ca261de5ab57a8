//! What a record of the journal holds.

use std::sync::Arc;

use remuda_common::{
    api::{audit::AuditEntry, keys::RecoveryKey},
    base::{
        ids::{AttemptId, ClusterId, IdempotencyKey, JobId, SecretName, UserName},
        time::Timestamp,
    },
    job::bundle::Bundle,
    protocol::heads::{HeadId, Roster},
};
use remuda_scheduler::Event;
use serde::{Deserialize, Serialize};

use super::{JournalError, envelope};
use crate::auth::{accounts::AccountChange, rotation::RotationChange, vault::SealedSecret};

/// The key that the journal's records are stored under.
pub(super) const RECORD_KEY: &str = "record";

/// Results that were stored after their attempt had ended, and so are not in its record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LateResults {
    pub user: UserName,
    pub at: Timestamp,
    /// When this record may be dropped, which is long after the files have expired.
    pub until: Timestamp,
    pub outputs: Option<Bundle>,
    pub checkpoint: Option<Bundle>,
}

/// One record of the journal: the changes of a round, or a part of them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// The time of the round, by its leader's clock.
    pub at: Timestamp,
    pub changes: Vec<Change>,
}

impl Record {
    pub fn decode(sequence: u64, sealed: &[u8]) -> Result<Self, JournalError> {
        envelope::decode(&format!("record {sequence} of the journal"), sealed)
    }
}

/// The period in which one coordinator leads.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Term {
    /// A random number.
    pub id: u64,
    pub head: HeadId,
    /// The sequence of the term's first record.
    pub first: u64,
}

/// One change to the cluster's state. The names of variants and fields are the stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// A coordinator takes over. Its record makes the last leader's next append fail.
    Epoch {
        cluster: ClusterId,
        incarnation: u32,
        term: Term,
        /// The key from which the marks of superseded attempts are named. Each term repeats it.
        #[serde(default)]
        mark_key: Option<u64>,
        /// Set if the term begins with its clock held back.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        clock_held_since: Option<Timestamp>,
    },
    /// A repair has begun. Nobody may fold past this record; the repair saves a snapshot instead.
    Repairing,
    Heads(Arc<Roster>),
    Account(AccountChange),
    /// Sets a secret or, with no value, removes it.
    SecretSet {
        user: UserName,
        name: SecretName,
        value: Option<SealedSecret>,
    },
    /// Replaces the list of keys that backups are encrypted to.
    RecoveryKeys(Vec<RecoveryKey>),
    Rotation(RotationChange),
    /// A job's files are deleted. `until` is when they would have expired.
    FilesDeleted {
        at: Timestamp,
        job: JobId,
        until: Timestamp,
    },
    /// A node has stored the results that it had kept of an attempt.
    ResultsStored {
        attempt: AttemptId,
        results: LateResults,
    },
    /// A job's webhook has been called, or has been given up.
    WebhookSettled {
        job: JobId,
    },
    /// The audit log's entry for a submission. In the journal, it costs no second sync to disk.
    Audited {
        job: JobId,
        entry: AuditEntry,
    },
    /// The audit log has the `Audited` entries of all jobs up to this one.
    AuditCopied {
        job: JobId,
    },
    /// A decision of the scheduler. A submission and its idempotency record are one change, so that
    /// neither is stored without the other.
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
    /// The checksum of the request, to catch a key that is used again for another job.
    pub checksum: u32,
    pub job: JobId,
}
