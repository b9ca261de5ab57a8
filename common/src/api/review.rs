//! The review that follows a restore or a repair.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    auth::users::{AccessRole, TokenView, User},
    base::{
        ids::{GroupName, JobId, NodeName, UserName},
        time::Timestamp,
    },
    protocol::enrollment::MachineView,
};

/// What a restore or a repair has brought back. All of it is suspended until an admin confirms it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Review {
    /// The time that the cluster has gone back to. Null if that is not known.
    pub as_of: Option<Timestamp>,
    pub users: Vec<User>,
    /// The groups whose members get an account.
    pub groups: Vec<GroupAccess>,
    pub tokens: Vec<TokenView>,
    pub machines: Vec<MachineView>,
    /// The nodes that are not answering.
    pub silent_nodes: Vec<NodeName>,
    /// The jobs that are held because they may have run, or been cancelled, in the lost time.
    pub held_jobs: Vec<HeldJob>,
}

/// A group whose members get an account.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct GroupAccess {
    #[schema(value_type = String)]
    pub group: GroupName,
    pub role: AccessRole,
}

/// A job that a restore or a repair has held.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HeldJob {
    pub id: JobId,
    pub user: UserName,
    pub submitted_at: Timestamp,
}

/// A request to end the suspension that follows a restore or a repair.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ReviewConfirmation {
    /// If true, the held jobs are released too. Otherwise each stays held until its user releases it.
    pub release_jobs: bool,
}

/// The result of confirming a review.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct ReviewConfirmed {
    /// The number of jobs that were released.
    pub released_jobs: usize,
    /// The number of jobs that stay held for their users to release or cancel.
    pub held_jobs: usize,
    /// The number of jobs that stay held for an operator, because they may have finished.
    pub held_for_operators: usize,
}
