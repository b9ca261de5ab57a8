//! Commands to the agent itself.

use serde::{Deserialize, Serialize};

use crate::{base::error::UserError, node::maintenance::LogLevel};

/// A command from the coordinator that is not about any attempt. The reply is empty on success, and
/// otherwise holds the error's text.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentCommand {
    SetLogLevel(LogLevel),
    /// Runs the GPU tests. On success, the reply is a JSON list of results.
    TestGpus,
    /// A warning for the agent to write to its log.
    Warn(UserError),
    /// Tells the agent whose [`AgentId::run`](crate::protocol::telemetry::AgentId::run) is `run` to
    /// exit, and to leave its containers running.
    #[serde(rename = "dismiss")]
    Exit {
        run: String,
        why: UserError,
    },
}
