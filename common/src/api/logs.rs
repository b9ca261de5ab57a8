//! Requests for a job's log.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

words!(LogFormat {
    /// Frames, which keep stdout and stderr apart.
    Frames = "frames",
    /// Both streams, merged.
    Text = "text",
});

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// The task's `id`. By default, the job's first.
    pub task: Option<u32>,
    /// Counts from 1. By default, the latest.
    pub attempt: Option<u32>,
    /// Bytes of output to skip.
    pub offset: u64,
    /// Skip all but the last so many bytes that it has written by now.
    pub tail: Option<u64>,
    /// Keep sending until the job ends.
    pub follow: bool,
    /// `text` by default.
    #[param(inline)]
    pub format: Option<LogFormat>,
}
