//! Reports of bugs in the scheduler.

use remuda_common::base::ids::{AttemptId, JobId, NodeName};

/// Two of the scheduler's records disagree. No input can cause this: it is always a bug.
///
/// The scheduler skips the step that found the error, and carries on with other jobs. Its caller
/// collects these errors with `Scheduler::take_invariant_errors`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InvariantError {
    #[error("job {0} is in an index of the scheduler, but has no record")]
    MissingJob(JobId),
    #[error("attempt {0} is in an index of the scheduler, but is not live")]
    MissingAttempt(AttemptId),
    #[error("node {0} is in use, but the scheduler's records or node index lack it")]
    MissingNode(NodeName),
    #[error("job {0} is in the queue, but its shape class is not")]
    MissingShapeClass(JobId),
    #[error("job {0} holds resources, but is not charged for them")]
    MissingCharge(JobId),
    #[error("job {0} is in the queue, but has no task that waits")]
    NothingToPlace(JobId),
}

/// The result of a step that fails only if the scheduler has a bug.
pub(crate) type Checked<T> = Result<T, InvariantError>;
