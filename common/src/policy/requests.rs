//! The bodies of the REST requests and responses that read and change the policy.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::ids::JobId;

/// A request to replace the whole policy.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyFile {
    /// The new policy, as TOML. A key of `[access]` that it leaves out keeps its value. Any other
    /// key that it leaves out gets its default.
    pub text: String,
    /// If true, the response shows what would change, and nothing is changed.
    #[serde(default)]
    pub dry_run: bool,
}

/// A request to change one key of the policy.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicySetting {
    /// The dotted path of the key, such as `order` or `classes.vision.weight`.
    pub key: String,
    /// The new value, as plain text or as a TOML value.
    pub value: String,
    /// If true, the response shows what would change, and nothing is changed.
    #[serde(default)]
    pub dry_run: bool,
}

/// The current policy.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PolicyView {
    /// The policy as TOML, with every default filled in.
    pub text: String,
    /// The same keys and values as `text`, as a JSON object.
    #[schema(value_type = Object)]
    pub policy: serde_json::Value,
}

/// The immediate effects of a change to the policy.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PolicyEffect {
    /// One line for each key whose value changes, as `KEY: OLD -> NEW`.
    pub changes: Vec<String>,
    /// The jobs that start a task, either at once or when the jobs that they preempt have stopped.
    pub start: Vec<JobId>,
    /// The jobs that are preempted.
    pub preempt: Vec<JobId>,
    /// Notes about effects that the admin may not expect.
    pub notes: Vec<String>,
}
