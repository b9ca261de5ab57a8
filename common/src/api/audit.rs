//! The audit log: who changed what, and who was refused.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::time::Timestamp;

pub const ENTRIES_PER_PAGE: usize = 10_000;

words!(Outcome {
    Done = "done",
    Refused = "refused",
    /// The coordinator was in trouble, and the change may or may not have been made.
    Failed = "failed",
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub time: Timestamp,
    /// A user, a machine or a join token. Null for someone unknown.
    pub who: Option<String>,
    /// An address, the head's socket or a login host, and the token's id.
    pub from: String,
    pub action: String,
    /// Its method and path.
    pub request: String,
    pub outcome: Outcome,
    /// What changed, or why nothing did.
    pub detail: Option<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct AuditFilter {
    pub who: Option<String>,
    /// Only refusals, or none of them.
    pub refused: Option<bool>,
    #[param(value_type = Option<String>)]
    pub since: Option<Timestamp>,
    #[param(value_type = Option<String>)]
    pub until: Option<Timestamp>,
    /// The latest so many: 100 by default, and 10,000 at most.
    pub limit: Option<usize>,
}
