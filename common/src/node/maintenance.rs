//! What operators ask of nodes.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    ids::{NodeName, UserName},
    time::Timestamp,
};

/// From its time on, no job starts. Before that, only those start that will have ended by then.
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
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DrainRequest {
    /// An index or a UUID. Without it, the whole node.
    pub gpu: Option<String>,
    /// By default, now.
    pub at: Option<Timestamp>,
    pub reason: Option<String>,
}

/// These override the labels in a node's own file. Null takes a label away.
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
    /// Without it, the coordinator.
    pub node: Option<NodeName>,
}
