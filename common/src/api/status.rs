//! The summary of the cluster that `remuda status` prints.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    auth::users::AccessRole,
    base::ids::{ClusterId, UserName},
    protocol::{heads::HeadView, telemetry::Totals},
};

/// A summary of the cluster, and of who the caller is.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub cluster: ClusterId,
    /// The version of remuda that the coordinator runs.
    pub version: String,
    /// The name of the caller.
    pub user: UserName,
    /// The caller's access role.
    pub role: AccessRole,
    #[serde(flatten)]
    pub totals: Totals,
    /// The cluster's heads. Empty if there is only one head.
    pub heads: Vec<HeadView>,
    /// Problems that need an admin's attention.
    pub problems: Vec<String>,
}
