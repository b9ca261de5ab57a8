//! What an agent says over HTTP about results that are stored before or after their attempt's end:
//! checkpoints of a running attempt, and results that a node has kept for lack of room in the store.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    base::{ids::IdempotencyKey, units::Bytes},
    job::bundle::{Bundle, CheckpointPart},
};

/// A checkpoint counts as complete once nothing has changed it for this long.
pub const CHECKPOINT_SETTLE_TIME: Duration = Duration::from_secs(10);

/// How a running attempt's checkpoint stands.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckpointReport {
    /// An upload that has finished or failed, and that the coordinator closes.
    pub upload: Option<IdempotencyKey>,
    pub status: CheckpointStatus,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointStatus {
    /// The store has the task's files, as they have been for this long.
    Stored { part: CheckpointPart, unchanged_for: Duration },
    /// The job changed the checkpoint while it was read.
    Changed,
    /// The checkpoint cannot be saved, for a reason that the job's user should read.
    Blocked(String),
}

/// What a node is to do with a workspace that it has kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeptVerdict {
    /// Upload the results, if they fit in this much room.
    Store { room: Bytes },
    /// The store has what the node has sent.
    Stored,
    /// Keep the workspace, and ask again.
    Wait,
    /// The user has deleted the job's files, or another attempt's results count.
    Discard,
}

/// The results from a kept workspace that are now in the store. Both are `None` after a failure.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptReport {
    /// The upload that has sent them, and that the coordinator closes.
    pub upload: IdempotencyKey,
    pub outputs: Option<Bundle>,
    pub checkpoint: Option<Bundle>,
}
