//! How the coordinator reads an attempt's log from its agent.

use serde::{Deserialize, Serialize};

use crate::base::{ids::AttemptId, units::Seconds};

/// The coordinator's request about an attempt's log.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogRequest {
    /// Asks for some of the log's frames.
    Read(LogRead),
    /// Asks for the log's length. The reply is an empty frame at the log's current end.
    Measure { attempt: AttemptId },
    /// Lets the agent delete the part of a growing log that lies before `offset`. `is_followed`
    /// says whether `remuda run` still reads the log.
    Trim { attempt: AttemptId, offset: u64, is_followed: bool },
    /// Lets the agent delete the log, which is stored or no longer wanted.
    Release { attempt: AttemptId },
}

/// A request for the frames from `offset` on.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LogRead {
    pub attempt: AttemptId,
    pub offset: u64,
    /// Whether the agent holds the request until there are frames.
    pub wait: bool,
    /// For how long the agent holds the request at most. The default is [`LOG_WAIT`].
    #[serde(default)]
    pub max_wait: Option<Seconds>,
    /// Asks for a reply that is smaller than the agent's own limit. Its first frame is always whole.
    #[serde(default)]
    pub max_bytes: Option<usize>,
    /// Whether the coordinator can read frames that have a time.
    #[serde(default)]
    pub with_times: bool,
}

impl LogRead {
    /// A request that the agent answers at once.
    pub fn new(attempt: AttemptId, offset: u64) -> Self {
        Self { attempt, offset, wait: false, max_wait: None, max_bytes: None, with_times: true }
    }
}

/// The limit on the frames in one reply.
pub const MAX_LOG_REPLY: usize = 256 * 1024;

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
