//! Why a node does not take a task, as the scheduler itself found.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    ids::{JobId, NodeName},
    mistake::counted,
    time::Timestamp,
    units::{Bytes, Cpus},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Refusal {
    NoSuchModel {
        wanted: String,
    },
    TooFewGpus {
        wanted: u32,
        total: u32,
    },
    TooFewCpus {
        wanted: Cpus,
        total: Cpus,
    },
    TooLittleMemory {
        wanted_bytes: Bytes,
        total_bytes: Bytes,
    },
    Silent,
    NodeFault {
        detail: String,
    },
    BackingOff {
        until: Timestamp,
        detail: String,
    },
    GpusFaulty {
        wanted: u32,
        working: u32,
        detail: String,
    },
    GpusBusy {
        wanted: u32,
        free: u32,
    },
    CpusBusy {
        wanted: Cpus,
        free: Cpus,
    },
    MemoryBusy {
        wanted_bytes: Bytes,
        free_bytes: Bytes,
    },
    TooManyTasks {
        most: usize,
    },
    /// An earlier job waits for this node.
    Behind {
        job: JobId,
    },
}

/// What it would take for a refusal to go away. Later ones are nearer to a start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    OtherHardware,
    Repair,
    Waiting,
}

impl Refusal {
    pub fn remedy(&self) -> Remedy {
        match self {
            Self::NoSuchModel { .. }
            | Self::TooFewGpus { .. }
            | Self::TooFewCpus { .. }
            | Self::TooLittleMemory { .. } => Remedy::OtherHardware,
            Self::Silent
            | Self::NodeFault { .. }
            | Self::BackingOff { .. }
            | Self::GpusFaulty { .. } => Remedy::Repair,
            Self::GpusBusy { .. }
            | Self::CpusBusy { .. }
            | Self::MemoryBusy { .. }
            | Self::TooManyTasks { .. }
            | Self::Behind { .. } => Remedy::Waiting,
        }
    }
}

/// Reads on from the node's name.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSuchModel { wanted } => write!(f, "has no {wanted} GPU"),
            Self::TooFewGpus { wanted, total } => {
                write!(f, "has {}, of {wanted} wanted", counted(total, "GPU"))
            }
            Self::TooFewCpus { wanted, total } => {
                write!(f, "has {}, of {wanted} wanted", counted(total, "CPU"))
            }
            Self::TooLittleMemory { wanted_bytes, total_bytes } => {
                write!(f, "has {total_bytes} of memory, of {wanted_bytes} wanted")
            }
            Self::Silent => f.write_str("is not answering"),
            Self::NodeFault { detail } => write!(f, "cannot start jobs: {detail}"),
            Self::BackingOff { detail, .. } => write!(f, "rests after a failed start: {detail}"),
            Self::GpusFaulty { wanted, working, detail } => {
                write!(f, "has {} working, of {wanted} wanted: {detail}", counted(working, "GPU"))
            }
            Self::GpusBusy { wanted, free } => {
                write!(f, "has {} free, of {wanted} wanted", counted(free, "GPU"))
            }
            Self::CpusBusy { wanted, free } => {
                write!(f, "has {} free, of {wanted} wanted", counted(free, "CPU"))
            }
            Self::MemoryBusy { wanted_bytes, free_bytes } => {
                write!(f, "has {free_bytes} of memory free, of {wanted_bytes} wanted")
            }
            Self::TooManyTasks { most } => write!(f, "already runs its limit of {most} tasks"),
            Self::Behind { job } => write!(f, "goes first to job {job}"),
        }
    }
}

/// Why a job waits: what the most promising node said.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Wait {
    pub node: NodeName,
    pub refusal: Refusal,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lead = match self.refusal.remedy() {
            Remedy::OtherHardware => "waiting for a node that can hold it",
            Remedy::Repair => "waiting for a node to recover",
            Remedy::Waiting => "waiting for room",
        };
        write!(f, "{lead}: {} {}", self.node, self.refusal)
    }
}
