//! What the jobs in memory would take in a snapshot.

use std::collections::BTreeMap;

use remuda_common::{
    base::{error::UserError, ids::JobId, units::Bytes},
    job::spec::Accepted,
};
use remuda_scheduler::Job;

/// All unfinished jobs together. Three snapshots of them must fit their stream.
const QUEUE_LIMIT: Bytes = Bytes::mib(512);
/// About what a job's record adds to its spec, once it has run.
const JOB_OVERHEAD: usize = 1024;
const TASK_OVERHEAD: usize = 500;
const GPU_OVERHEAD: usize = 44;

pub(crate) fn stored_size(accepted: &Accepted) -> Bytes {
    let attempts = accepted.spec.roles.iter().map(|role| {
        role.most_replicas() as usize
            * (TASK_OVERHEAD + GPU_OVERHEAD * role.demand().devices() as usize)
    });
    Bytes::of(
        serde_json::to_vec(accepted).map_or(0, |json| json.len())
            + JOB_OVERHEAD
            + attempts.sum::<usize>(),
    )
}

#[derive(Default)]
pub(crate) struct QueueSize {
    /// As it was counted, since the scheduler may change a spec.
    of_job: BTreeMap<JobId, Bytes>,
    total: Bytes,
}

impl QueueSize {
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
            .hint("wait for some to end, or cancel some"))
    }
}
