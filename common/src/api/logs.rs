//! Requests for a job's log.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

words!(
    /// The format of a log. `frames` keeps stdout and stderr apart, and `text` merges them.
    LogFormat {
        Frames = "frames",
        Text = "text",
    }
);

/// Selects a part of one attempt's log.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// The `id` of the task. The default is the job's first task.
    pub task: Option<u32>,
    /// The number of the attempt, counting from 1. The default is the latest attempt.
    pub attempt: Option<u32>,
    /// The number of bytes to skip at the start of the output.
    pub offset: u64,
    /// Start this many bytes before the current end of the output.
    pub tail: Option<u64>,
    /// If true, keep sending new output until the job ends.
    pub follow: bool,
    /// The format of the response. The default is `text`.
    #[param(inline)]
    pub format: Option<LogFormat>,
}
