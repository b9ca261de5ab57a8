//! Decides whether a job, or a change to a job or to the policy, is accepted.
//!
//! `plan.rs` has the one path that every new job takes, whether it is submitted, tried in a dry
//! run, predicted or simulated. Nothing here changes the scheduler: each function returns a plan.

pub(crate) mod auto_size;
pub(crate) mod class_limits;
mod dependencies;
pub(crate) mod feasibility;
pub(crate) mod notes;
pub(crate) mod plan;
pub(crate) mod policy_change;
mod shared_outputs;
mod slurm_mapping;
pub(crate) mod update;

use remuda_common::base::error::{ErrorCode, UserError};

use crate::{nodes::ClusterView, placement::Placer, policy::user_groups::UserGroups};

/// What admission reads.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionView<'a> {
    pub cluster: ClusterView<'a>,
    pub placer: &'a Placer,
    pub user_groups: &'a UserGroups,
}

/// Why a new or updated job is refused. Each variant holds the message for the user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// The job or the update is malformed.
    #[error(transparent)]
    Invalid(UserError),
    /// The job's class or booking is not open to its user, or does not allow what the job asks for.
    #[error(transparent)]
    ClassLimit(UserError),
    #[error(transparent)]
    UnknownDependency(UserError),
    /// The known nodes could not hold the job even if they were idle.
    #[error(transparent)]
    NeverFits(UserError),
    /// The user has too many traced jobs.
    #[error(transparent)]
    TraceLimit(UserError),
    /// The job has ended, or the update does not fit where it runs or what others have been
    /// promised.
    #[error(transparent)]
    Conflict(UserError),
}

/// Gives the error the REST code of its kind of rejection, unless it has a more exact one.
impl From<Rejection> for UserError {
    fn from(rejection: Rejection) -> Self {
        let (mut error, code) = match rejection {
            Rejection::Invalid(error) => (error, ErrorCode::InvalidInput),
            Rejection::ClassLimit(error) => (error, ErrorCode::ClassForbids),
            Rejection::UnknownDependency(error) => (error, ErrorCode::NotFound),
            Rejection::NeverFits(error) => (error, ErrorCode::NeverFits),
            Rejection::TraceLimit(error) => (error, ErrorCode::QueueFull),
            Rejection::Conflict(error) => (error, ErrorCode::Conflict),
        };
        error.code.get_or_insert(code);
        error
    }
}
