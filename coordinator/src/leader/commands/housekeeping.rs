//! Commands of the coordinator's own background tasks.

use remuda_common::{
    base::{ids::JobId, time::Timestamp},
    protocol::telemetry::Totals,
};

use crate::{
    journal::record::Change,
    leader::{Handle, UsageHistory},
    util::unavailable::Unavailable,
};

impl Handle {
    /// Writes a record, which fails if another coordinator has taken over. Call this before an
    /// action outside the journal, which the journal's sequence cannot fence.
    pub async fn confirm_leadership(&self) -> Result<(), Unavailable> {
        self.change(|cluster, _| cluster.force_write()).await
    }

    /// Asks for a snapshot, and does not wait for it.
    pub async fn request_snapshot(&self) -> Result<(), Unavailable> {
        self.enqueue(|cluster, _| cluster.request_snapshot()).await
    }

    /// Drops the finished jobs and attempts up to this ordinal, which history now holds. It does
    /// not wait for the round.
    pub async fn forget_finished(&self, ordinal: u64) -> Result<(), Unavailable> {
        self.enqueue(move |cluster, _| cluster.forget_finished(ordinal)).await
    }

    /// Records that the audit log has the submissions up to `job`. It does not wait for the round.
    pub async fn mark_audit_copied(&self, job: JobId) -> Result<(), Unavailable> {
        self.enqueue(move |cluster, _| cluster.record(Change::AuditCopied { job })).await
    }

    /// Records that a job's webhook has been called, or has been given up.
    pub async fn settle_webhook(&self, job: JobId) -> Result<(), Unavailable> {
        self.change(move |cluster, _| cluster.record(Change::WebhookSettled { job })).await
    }

    /// Puts the usage history of earlier leaders before this one's. It does not wait for the round.
    pub async fn restore_usage_history(&self, earlier: UsageHistory) -> Result<(), Unavailable> {
        self.enqueue(|cluster, _| cluster.restore_usage_history(earlier)).await
    }

    /// Adds a point to each pool's usage history, which is not journalled. Returns the cluster's
    /// totals at the same moment.
    pub async fn sample_pools(&self, time: Timestamp) -> Result<Totals, Unavailable> {
        self.after_write(move |cluster| {
            cluster.sample_pools(time);
            cluster.scheduler().totals()
        })
        .await
    }
}
