//! What operators ask of nodes.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    ids::{NodeName, UserName},
    time::Timestamp,
};

/// An order to empty a node or a GPU. From `at` on, no job starts there. Before that time, a job starts
/// only if it will have ended by then.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Drain {
    pub at: Timestamp,
    pub has_begun: bool,
    pub reason: Option<String>,
    pub by: UserName,
}

impl fmt::Display for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_begun {
            write!(f, "drained by {}", self.by)?
        } else {
            write!(f, "to be drained at {:#} by {}", self.at, self.by)?
        }
        if let Some(reason) = &self.reason {
            write!(f, ": {reason}")?;
        }
        Ok(())
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DrainRequest {
    /// The index or UUID of the GPU to drain. If null, the whole node is drained.
    pub gpu: Option<String>,
    /// When the drain begins. By default, now.
    pub at: Option<Timestamp>,
    pub reason: Option<String>,
}

/// Labels that override those in a node's own configuration file. Null removes a label.
pub type LabelChanges = BTreeMap<String, Option<String>>;

words!(LogLevel {
    Error = "error",
    Warn = "warn",
    Info = "info",
    Debug = "debug",
    Trace = "trace",
});

/// Changes how much this process logs.
pub type SetLogLevel = fn(LogLevel) -> Result<(), String>;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LogLevelRequest {
    pub level: LogLevel,
    /// The node whose agent changes its level. If null, the coordinator changes its own.
    pub node: Option<NodeName>,
}
