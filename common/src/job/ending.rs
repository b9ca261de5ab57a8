//! How attempts and jobs end.
//!
//! Every user may read an ending, and the detail of a failed start quotes Docker, git or a web
//! server. So URLs are redacted wherever such a detail is read: from a node, or from storage.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{BookingId, NodeName, UserName},
        signal::signal_name,
        units::{Bytes, Seconds},
        url::deserialize_redacted,
    },
    job::{
        dependencies::{Condition, Dependency},
        state::JobState,
    },
    node::{cuda::CudaVersion, resources::Resource},
};

/// The code of a process that SIGKILL ended.
const KILLED: i32 = 137;

/// What became of one attempt, as its node saw it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Exit {
    /// The command ended, and remuda had not asked it to.
    Finished {
        code: i32,
        /// The signal that killed the command. The code is then 128 more than the signal.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signal: Option<u8>,
    },
    OutOfMemory {
        code: i32,
    },
    /// The agent stopped the attempt for taking more than its part of a GPU.
    OverGpuMemory {
        used: Bytes,
        limit: Bytes,
    },
    /// The agent stopped the attempt for taking too much of the node's disk.
    OverScratch {
        excess: ScratchExcess,
    },
    /// Something outside the container ended the attempt. Only the coordinator knows whether that was
    /// its own order to stop.
    Interrupted {
        code: Option<i32>,
    },
    ImageMissing {
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
    },
    /// The attempt never ran, and the node is sound.
    CannotStart {
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
        /// How the task might still start. `None` means that no other try would do better.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        next_try: Option<NextTry>,
    },
    /// The command succeeded, but the store did not take its outputs.
    OutputsLost {
        detail: String,
    },
    /// The attempt never ran, because its files could not be fetched.
    StagingFailed {
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
    },
    /// The attempt never ran, through the node's fault.
    NodeFault {
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
        lapse: StartFailureKind,
    },
    /// The job called `scontrol requeue`.
    AskedToRequeue,
    /// The coordinator gave up on hearing from the node.
    NodeLost,
}

/// How a task has taken too much of its node's disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ScratchExcess {
    /// The task used more than the scratch space that it had asked for.
    Limit { used_bytes: Bytes, limit_bytes: Bytes },
    /// The disk was nearly full, and this task was the furthest over its share.
    Space { used_bytes: Bytes, share_bytes: Bytes },
    /// The disk was nearly out of inodes, and this task was the furthest over its share of them.
    Files { files: u64, share: u64 },
}

/// The text continues a sentence such as "stopped for".
impl fmt::Display for ScratchExcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limit { used_bytes, limit_bytes } => {
                write!(f, "using {used_bytes} of scratch space, when it asked for {limit_bytes}")
            }
            Self::Space { used_bytes, share_bytes } => write!(
                f,
                "using {used_bytes} of scratch space on a nearly full disk, when its share is {share_bytes}"
            ),
            Self::Files { files, share } => write!(
                f,
                "having {files} files in scratch space on a disk with few inodes left, when its share is {share}"
            ),
        }
    }
}

/// How a node has failed a start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartFailureKind {
    Fault,
    RefusedConnection,
    TimedOut,
}

/// How a task that a sound node could not start may still start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NextTry {
    /// The cause may pass, as a registry's outage does.
    Later,
    /// The cause may pass, and another node could take the task meanwhile.
    LaterElsewhere,
    OnAnotherNode,
    /// On a node whose driver supports this version.
    WithCuda(CudaVersion),
    /// The node's inventory now shows the cause, so placement avoids the node while that lasts.
    ByInventory,
}

impl Exit {
    pub const SUCCESS: Self = Self::with_code(0);

    pub const fn with_code(code: i32) -> Self {
        Self::Finished { code, signal: None }
    }

    pub fn code(&self) -> Option<i32> {
        match *self {
            Self::Finished { code, .. } | Self::OutOfMemory { code } => Some(code),
            Self::Interrupted { code } => code,
            _ => None,
        }
    }
}

/// Why a job ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Ending {
    Exited {
        code: i32,
        /// The signal that killed the command. The code is then 128 more, as a shell gives it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signal: Option<u8>,
    },
    /// The kernel killed one of the job's processes for lack of memory, and the job then failed with
    /// this code.
    OutOfMemory {
        limit_bytes: Bytes,
        code: i32,
    },
    OverGpuMemory {
        used_bytes: Bytes,
        limit_bytes: Bytes,
    },
    /// One of the job's tasks took too much of its node's disk.
    OverScratch {
        node: NodeName,
        excess: ScratchExcess,
    },
    /// The job asked for `auto` memory and ran out, so it is requeued with more. No job ends with this.
    Outgrew {
        resource: Resource,
        had_bytes: Bytes,
        asks_bytes: Bytes,
    },
    /// The job's GPU was found faulty, and the job does not allow requeueing.
    GpuFault {
        node: NodeName,
        gpu: u32,
        detail: String,
    },
    /// An error corrupted the job's data, on a GPU that is still sound.
    GpuError {
        node: NodeName,
        gpu: u32,
        detail: String,
    },
    /// The job held GPUs without using them, while other jobs waited.
    Idle {
        idle_s: Seconds,
    },
    TimeLimit {
        limit_s: Seconds,
    },
    Cancelled {
        by: UserName,
    },
    ImageMissing {
        image: String,
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
    },
    CannotStart {
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
    },
    NodeFault {
        node: NodeName,
        attempts: u32,
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
    },
    Interrupted {
        node: NodeName,
    },
    NodeLost {
        node: NodeName,
    },
    /// Tasks of an array failed. If very many failed at once and none worked, the rest are `unstarted`.
    TasksFailed {
        failed: u32,
        tasks: u32,
        unstarted: u32,
        first_task: u32,
        #[schema(no_recursion)]
        first: Box<Ending>,
    },
    BookingEnded {
        booking: BookingId,
    },
    StagingFailed {
        #[serde(deserialize_with = "deserialize_redacted")]
        detail: String,
    },
    /// The job's command succeeded, but the store did not take its outputs.
    OutputsLost {
        detail: String,
    },
    /// A dependency can never be met, because the other job has ended in this state.
    DependencyFailed {
        dependency: Dependency,
        state: JobState,
    },
    /// The job was preempted, and does not allow requeueing.
    Preempted,
    /// The job called `scontrol requeue`, and does not allow requeueing.
    AskedToRequeue,
}

/// Who or what is responsible for a job's ending.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FaultDomain {
    Job,
    Node,
    Limit,
    Person,
}

impl Ending {
    pub const SUCCESS: Self = Self::Exited { code: 0, signal: None };

    /// The state of a job that has ended in this way.
    pub fn job_state(&self) -> JobState {
        match self {
            Self::Exited { code: 0, signal: None } => JobState::Succeeded,
            Self::Cancelled { .. } | Self::DependencyFailed { .. } => JobState::Cancelled,
            Self::Exited { .. }
            | Self::OutOfMemory { .. }
            | Self::OverGpuMemory { .. }
            | Self::OverScratch { .. }
            | Self::Outgrew { .. }
            | Self::GpuFault { .. }
            | Self::GpuError { .. }
            | Self::Idle { .. }
            | Self::TimeLimit { .. }
            | Self::ImageMissing { .. }
            | Self::CannotStart { .. }
            | Self::NodeFault { .. }
            | Self::Interrupted { .. }
            | Self::NodeLost { .. }
            | Self::TasksFailed { .. }
            | Self::BookingEnded { .. }
            | Self::StagingFailed { .. }
            | Self::OutputsLost { .. }
            | Self::Preempted
            | Self::AskedToRequeue => JobState::Failed,
        }
    }

    pub fn owner(&self) -> FaultDomain {
        match self {
            Self::Exited { .. }
            | Self::ImageMissing { .. }
            | Self::CannotStart { .. }
            | Self::StagingFailed { .. }
            | Self::DependencyFailed { .. }
            | Self::AskedToRequeue => FaultDomain::Job,
            Self::OutOfMemory { .. }
            | Self::TimeLimit { .. }
            | Self::BookingEnded { .. }
            | Self::OutputsLost { .. }
            | Self::OverGpuMemory { .. }
            | Self::OverScratch { .. }
            | Self::Outgrew { .. }
            | Self::Idle { .. }
            | Self::Preempted => FaultDomain::Limit,
            Self::TasksFailed { first, .. } => first.owner(),
            Self::Cancelled { .. } => FaultDomain::Person,
            Self::NodeFault { .. }
            | Self::Interrupted { .. }
            | Self::GpuFault { .. }
            | Self::GpuError { .. }
            | Self::NodeLost { .. } => FaultDomain::Node,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited { code, signal: None } => write!(f, "exited with code {code}"),
            Self::Exited { signal: Some(number), .. } => match signal_name(*number) {
                Some(name) => write!(f, "killed by signal {number} (SIG{name})"),
                None => write!(f, "killed by signal {number}"),
            },
            Self::OutOfMemory { limit_bytes, code: KILLED } => {
                write!(f, "out of memory (limit {limit_bytes})")
            }
            Self::OutOfMemory { limit_bytes, code } => write!(
                f,
                "exited with code {code}, after one of its processes ran out of memory (limit {limit_bytes})"
            ),
            Self::TimeLimit { limit_s } => write!(f, "reached its time limit of {limit_s}"),
            Self::OverGpuMemory { used_bytes, limit_bytes } => write!(
                f,
                "stopped for using {used_bytes} of GPU memory, when its share is {limit_bytes}"
            ),
            Self::OverScratch { node, excess } => write!(f, "stopped on {node} for {excess}"),
            Self::Outgrew { resource, had_bytes, asks_bytes } => {
                let what = if *resource == Resource::GpuMemory { "GPU memory" } else { "memory" };
                write!(f, "outgrew its {had_bytes} of {what}, and now asks for {asks_bytes}")
            }
            Self::GpuFault { node, gpu, detail } => {
                write!(f, "GPU {node}:{gpu} failed under it: {detail}")
            }
            Self::GpuError { node, gpu, detail } => {
                write!(f, "an error on GPU {node}:{gpu} spoilt its data: {detail}")
            }
            Self::Idle { idle_s } => {
                write!(f, "stopped, since its GPUs were idle for {idle_s} while other jobs waited")
            }
            Self::Cancelled { by } => write!(f, "cancelled by {by}"),
            Self::ImageMissing { image, detail } => {
                write!(f, "image missing: {image} could not be pulled: {detail}")
            }
            Self::CannotStart { detail } => write!(f, "could not start: {detail}"),
            Self::NodeFault { node, attempts, detail } => {
                write!(f, "nodes failed to start it {attempts} times, last {node}: {detail}")
            }
            Self::Interrupted { node } => write!(
                f,
                "stopped on {node} from outside remuda, as by a reboot or a restart of Docker"
            ),
            Self::TasksFailed { failed, tasks, unstarted, first_task, first } => {
                match unstarted {
                    0 => write!(f, "{failed} of its {tasks} tasks failed")?,
                    _ => write!(
                        f,
                        "its first {failed} failed at once, so {unstarted} of its {tasks} tasks never ran"
                    )?,
                }
                if *unstarted > 0 {
                    f.write_str(" (`--keep-going` runs them all)")?;
                }
                write!(f, "; task {first_task}: {first}")
            }
            Self::StagingFailed { detail } => write!(f, "could not get its files: {detail}"),
            Self::OutputsLost { detail } => write!(f, "its outputs could not be stored: {detail}"),
            Self::DependencyFailed { dependency, state } => {
                write!(f, "ended, since its dependency can never be met: it waited for ")?;
                match dependency.condition {
                    Condition::SameIndexOk => write!(
                        f,
                        "the same indexes of job {}, and none is known to have succeeded",
                        dependency.job
                    ),
                    _ if *state == JobState::Cancelled => {
                        write!(f, "{dependency}, and that was cancelled")
                    }
                    _ => write!(f, "{dependency}, and that has {state}"),
                }
            }
            Self::AskedToRequeue => f.write_str("it asked to be requeued"),
            Self::Preempted => f.write_str("preempted, and not to be requeued"),
            Self::BookingEnded { booking } => write!(f, "booking {booking} ended"),
            Self::NodeLost { node } => write!(f, "node lost: {node} stopped answering"),
        }
    }
}
