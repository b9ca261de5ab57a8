//! How the coordinator reads an attempt's log from its agent.

use serde::{Deserialize, Serialize};

use crate::base::{ids::AttemptId, units::Seconds};

/// The coordinator's request about an attempt's log.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogRequest {
    /// Asks for the frames from `offset` on. With `wait`, the agent holds the request until there
    /// are some, for at most [`LOG_WAIT`].
    Read { attempt: AttemptId, offset: u64, wait: bool },
    /// Asks for the log's length. The reply is an empty frame at the log's current end.
    Measure { attempt: AttemptId },
    /// Lets the agent delete the log, which is stored or no longer wanted.
    Release { attempt: AttemptId },
}

/// How long an agent holds a request for more of a log.
pub const LOG_WAIT: Seconds = Seconds(5);

/// The first byte of the reply to a [`LogRequest`]. Frames follow this byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum LogStatus {
    /// The log has more frames than fit in one reply.
    More,
    /// The frames reach the current end of the log.
    CaughtUp,
    /// The node does not have this log.
    Absent,
    /// An error's text follows in place of frames.
    Failed,
}

impl LogStatus {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::More, Self::CaughtUp, Self::Absent, Self::Failed]
            .into_iter()
            .find(|status| *status as u8 == byte)
    }
}
