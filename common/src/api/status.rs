//! The summary of the cluster that `remuda status` prints.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    auth::users::AccessRole,
    base::ids::{ClusterId, UserName},
    protocol::telemetry::Totals,
};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub cluster: ClusterId,
    pub version: String,
    /// The caller.
    pub user: UserName,
    pub role: AccessRole,
    #[serde(flatten)]
    pub totals: Totals,
    /// Empty where there is only one.
    pub heads: Vec<crate::protocol::heads::HeadView>,
    /// What needs an admin's attention.
    pub problems: Vec<String>,
}
