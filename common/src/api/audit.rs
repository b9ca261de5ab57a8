//! The audit log: who changed what, and who was refused.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::time::Timestamp;

/// The maximum number of entries in one response.
pub const ENTRIES_PER_PAGE: usize = 10_000;

words!(
    /// The result of an audited request. `failed` means that the coordinator had an error, so the
    /// change may or may not have been made.
    AuditOutcome {
        Done = "done",
        Refused = "refused",
        Failed = "failed",
    }
);

/// One request in the audit log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub time: Timestamp,
    /// The user, machine or join token that made the request. Null if the caller was not
    /// identified.
    pub who: Option<String>,
    /// Where the request came from: a network address, the head's socket or a login host. The id of
    /// the token follows, if one was used.
    pub from: String,
    /// What the caller tried to do, in words.
    pub action: String,
    /// The request's HTTP method and path.
    pub request: String,
    pub outcome: AuditOutcome,
    /// What the request changed, or why it changed nothing.
    pub detail: Option<String>,
}

/// Selects entries of the audit log.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct AuditFilter {
    /// Return only the requests of this caller.
    pub who: Option<String>,
    /// If true, return only refused requests. If false, leave them out.
    pub refused: Option<bool>,
    /// Leave out entries from before this time.
    #[param(value_type = Option<String>)]
    pub since: Option<Timestamp>,
    /// Leave out entries from after this time.
    #[param(value_type = Option<String>)]
    pub until: Option<Timestamp>,
    /// How many of the latest entries to return. In a list, the default is 100 and the maximum is
    /// 10,000. An export has no default and no maximum.
    pub limit: Option<usize>,
}
