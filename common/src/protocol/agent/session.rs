//! The request that opens an interactive session to an attempt.

use serde::{Deserialize, Serialize};

use super::ApiEndpoint;
use crate::base::ids::AttemptId;

/// Asks an agent to connect an attempt's init process to the coordinator. The reply is empty on
/// success, and otherwise holds the error's text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SessionRequest {
    pub attempt: AttemptId,
    #[serde(rename = "link")]
    pub endpoint: ApiEndpoint,
}

/// The HTTP `Upgrade` protocol of a connection to an attempt's init process.
pub const SESSION_PROTOCOL: &str = "remuda-session";
