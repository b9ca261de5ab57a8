//! Limits the queue by the space that its jobs would take in a snapshot, and gives each user a
//! share of that space. Every job has an overhead, so this limits the number of jobs too.

use std::collections::BTreeMap;

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::{JobId, UserName},
        units::Bytes,
    },
    job::spec::Accepted,
};
use remuda_scheduler::Job;

/// The limit for all of the leader's jobs together. Three snapshots must fit their stream.
const QUEUE_LIMIT: Bytes = Bytes::mib(512);
/// The end of the queue's space, which only light users may fill.
const KEPT_FOR_LIGHT_USERS: Bytes = Bytes::mib(64);
/// A user whose jobs take less than this is a light user.
const LIGHT_USE: Bytes = Bytes::mib(1);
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
    of_user: BTreeMap<UserName, Bytes>,
    total: Bytes,
}

impl QueueSize {
    /// Counts a new job, or counts a changed job again.
    pub fn count(&mut self, job: &Job) {
        let size = stored_size(&job.accepted);
        let before = self.of_job.insert(job.id, size).unwrap_or_default();
        self.replace(&job.accepted.user.name, before, size);
    }

    pub fn forget(&mut self, job: &Job) {
        let before = self.of_job.remove(&job.id).unwrap_or_default();
        self.replace(&job.accepted.user.name, before, Bytes(0));
    }

    fn replace(&mut self, user: &UserName, before: Bytes, after: Bytes) {
        self.total = self.total + after - before;
        let own = self.of_user.entry(user.clone()).or_default();
        *own = *own + after - before;
        if own.0 == 0 {
            self.of_user.remove(user);
        }
    }

    /// Checks that the user may add a job. A user's jobs may take as much space as is still free,
    /// so one user gets half of the queue, and each further user half of the rest.
    pub fn require_room(&self, user: &UserName) -> Result<(), UserError> {
        let free = QUEUE_LIMIT - self.total;
        let own = self.of_user.get(user).copied().unwrap_or_default();
        let is_within_share = own < LIGHT_USE || (own < free && free > KEPT_FOR_LIGHT_USERS);
        let message = if !is_within_share {
            format!(
                "{user}'s share of the queue is full: their unfinished jobs take {own} of the queue's \
                 {QUEUE_LIMIT}, and the last {free} is kept for other users"
            )
        } else if free.0 == 0 {
            format!("the queue is full: its jobs take {QUEUE_LIMIT}")
        } else {
            return Ok(());
        };
        Err(UserError::new(message)
            .code(ErrorCode::QueueFull)
            .hint("wait for some to end, or cancel some; an array counts as one job"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds jobs of half a MiB until the user is refused. Returns how many MiB the user has got.
    fn fill(queue: &mut QueueSize, user: &UserName) -> u64 {
        let mut jobs = 0;
        while queue.require_room(user).is_ok() {
            queue.replace(user, Bytes(0), Bytes::kib(512));
            jobs += 1;
        }
        jobs / 2
    }

    #[test]
    fn many_heavy_users_leave_room_for_others_and_get_theirs_back() {
        let mut queue = QueueSize::default();
        let users: Vec<UserName> =
            (0..60).map(|number| format!("user{number}").parse().unwrap()).collect();
        let shares: Vec<u64> = users.iter().map(|user| fill(&mut queue, user)).collect();
        assert_eq!(shares[..3], [256, 128, 64]);
        assert_eq!(shares[3..], [1; 57]);

        queue.replace(&users[0], Bytes::mib(256), Bytes(0));
        assert_eq!(fill(&mut queue, &users[0]), 131);
    }
}
