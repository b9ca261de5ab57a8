//! Requests for a job's log.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::base::time::Timestamp;

/// How many of a job's logs `remuda run` follows at once. Each takes a connection.
pub const TASKS_FOLLOWED_AT_ONCE: usize = 128;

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
    /// If true, each line of text starts with the time at which it was written, and each frame has
    /// its time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub timestamps: bool,
    /// If true, this is the reader that a job which was submitted as `attached` waits for.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub attached: bool,
}

/// Starts each line of a log with the time at which its first byte was written.
#[derive(Default)]
pub struct LineStamper {
    is_in_line: bool,
}

impl LineStamper {
    /// Adds the bytes of one write to `out`. `time` is in milliseconds since 1970. A write that has
    /// no time gets a dash.
    pub fn push(&mut self, time: Option<u64>, bytes: &[u8], out: &mut Vec<u8>) {
        let stamp = match time.and_then(|time| i64::try_from(time).ok()) {
            Some(time) => format!("{} ", Timestamp::from_millis(time)),
            None => "- ".to_owned(),
        };
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            if !self.is_in_line {
                out.extend(stamp.as_bytes());
            }
            out.extend(line);
            self.is_in_line = !line.ends_with(b"\n");
        }
    }
}

#[cfg(test)]
#[test]
fn a_line_gets_the_time_of_its_first_byte() {
    let mut stamper = LineStamper::default();
    let mut out = Vec::new();
    for (time, text) in [(Some(1500), "a\nb"), (Some(2000), "c\n"), (None, "d")] {
        stamper.push(time, text.as_bytes(), &mut out);
    }
    assert_eq!(out, b"1970-01-01T00:00:01.500Z a\n1970-01-01T00:00:01.500Z bc\n- d");
}
