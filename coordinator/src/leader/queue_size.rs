//! Limits the queue by the space that its jobs would take in a snapshot.

use std::collections::BTreeMap;

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::JobId,
        units::Bytes,
    },
    job::spec::Accepted,
};
use remuda_scheduler::Job;

/// The limit for all of the leader's jobs together. Three snapshots must fit their stream.
const QUEUE_LIMIT: Bytes = Bytes::mib(512);
/// About what a job's record adds to its spec, once it has run.
const JOB_OVERHEAD: usize = 1024;
const TASK_OVERHEAD: usize = 500;
const GPU_OVERHEAD: usize = 44;

/// Estimates the space that a job takes in a record or a snapshot, once all of its tasks have run.
pub(crate) fn stored_size(accepted: &Accepted) -> Bytes {
    // Validation refuses a job that cannot be encoded, with an error of its own.
    let mut size = serde_json::to_vec(accepted).map_or(0, |json| json.len()) + JOB_OVERHEAD;
    for role in &accepted.spec.roles {
        let per_task = TASK_OVERHEAD + GPU_OVERHEAD * role.demand().devices() as usize;
        size += role.replica_limit() as usize * per_task;
    }
    Bytes::of(size)
}

/// The stored size of the jobs that the leader holds.
#[derive(Default)]
pub(crate) struct QueueSize {
    /// The size that each job was counted with. The scheduler may have changed its spec since.
    of_job: BTreeMap<JobId, Bytes>,
    total: Bytes,
}

impl QueueSize {
    /// Counts a new job, or counts a changed job again.
    pub fn count(&mut self, job: &Job) {
        let size = stored_size(&job.accepted);
        self.total = self.total + size - self.of_job.insert(job.id, size).unwrap_or_default();
    }

    pub fn forget(&mut self, job: JobId) {
        self.total -= self.of_job.remove(&job).unwrap_or_default();
    }

    pub fn require_room(&self) -> Result<(), UserError> {
        if self.total < QUEUE_LIMIT {
            return Ok(());
        }
        Err(UserError::new(format!("the queue is full: its jobs take {QUEUE_LIMIT}"))
            .code(ErrorCode::QueueFull)
            .hint("wait for some to end, or cancel some"))
    }
}
