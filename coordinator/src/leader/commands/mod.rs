//! Every change that another task can ask of the leader, as a named method of [`Handle`].
//!
//! A rule that depends on the cluster's state is checked here, in the same round as the change, so
//! two requests cannot both pass it. Unless its comment says otherwise, a command returns once its
//! change is in the journal.
//!
//! [`Handle`]: super::Handle

mod accounts;
mod agents;
mod heads;
mod housekeeping;
mod jobs;
mod nodes;
mod policy;
mod recovery_keys;
mod review;
mod rotation;
#[cfg(test)]
mod simulation;
mod stored_state;
mod users;

use remuda_common::base::error::UserError;

pub(crate) use self::{
    policy::PolicyChange,
    review::nothing_to_review,
    users::{AccountCheck, UserChange},
};
use crate::util::unavailable::Unavailable;

/// Why a command has failed. Only after `Unavailable` may the change have been made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    /// The request breaks a rule.
    #[error(transparent)]
    Invalid(#[from] UserError),
    /// The request names something that does not exist.
    #[error(transparent)]
    NotFound(UserError),
    /// The request does not fit the current state of what it names.
    #[error(transparent)]
    Conflict(UserError),
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
}
