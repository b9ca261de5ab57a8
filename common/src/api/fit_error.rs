//! Why a node does not take a task, as the scheduler itself found.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{BookingId, JobId, PoolName},
        text::counted,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    node::{cuda::CudaVersion, maintenance::Drain},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum FitError {
    Excluded,
    OutsidePool {
        pool: PoolName,
    },
    OutsideBooking {
        booking: BookingId,
    },
    LacksLabel {
        key: String,
        value: String,
    },
    LacksFeature {
        feature: String,
    },
    /// The job has an image and GPUs.
    LacksToolkit,
    CudaTooOld {
        #[schema(value_type = String)]
        wanted: CudaVersion,
        #[schema(value_type = Option<String>)]
        newest: Option<CudaVersion>,
    },
    /// The node is sound, and takes other jobs.
    UnfitForJob {
        detail: String,
    },
    GpuTooSmall {
        wanted_bytes: Bytes,
        largest_bytes: Bytes,
    },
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
    /// Now, or before the job would have ended.
    Drained {
        drain: Drain,
    },
    GpuDrained {
        gpu: u32,
        drain: Drain,
    },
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
    /// Processes that are no task's are on them.
    GpusWithheld {
        wanted: u32,
        left: u32,
        detail: String,
    },
    UsedOutside {
        cpus: Cpus,
        memory_bytes: Bytes,
    },
    GpusBusy {
        wanted: u32,
        free: u32,
    },
    /// A fraction must fit on one GPU.
    ShareBusy {
        wanted: Gpus,
        most_free: Gpus,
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
    /// The job's class takes whole machines.
    NotIdle {
        tasks: u32,
    },
    /// The job might not have left by the start.
    Booked {
        booking: BookingId,
        start: Timestamp,
        end: Timestamp,
    },
    /// What is free is reserved for a job that has waited, and this one might delay it.
    HeldFor {
        job: JobId,
        until: Option<Timestamp>,
    },
}

/// What it would take for a refusal to go away. Later ones are nearer to a start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    OtherHardware,
    Repair,
    Waiting,
}

impl FitError {
    /// The job was never meant for this node, whatever its size.
    pub fn rules_it_out(&self) -> bool {
        matches!(
            self,
            Self::Excluded
                | Self::OutsidePool { .. }
                | Self::OutsideBooking { .. }
                | Self::LacksLabel { .. }
                | Self::LacksFeature { .. }
                | Self::LacksToolkit
                | Self::CudaTooOld { .. }
        )
    }

    pub fn remedy(&self) -> Remedy {
        match self {
            Self::Excluded
            | Self::OutsidePool { .. }
            | Self::OutsideBooking { .. }
            | Self::LacksLabel { .. }
            | Self::LacksFeature { .. }
            | Self::LacksToolkit
            | Self::CudaTooOld { .. }
            | Self::NoSuchModel { .. }
            | Self::GpuTooSmall { .. }
            | Self::TooFewGpus { .. }
            | Self::TooFewCpus { .. }
            | Self::TooLittleMemory { .. } => Remedy::OtherHardware,
            Self::Silent
            | Self::NodeFault { .. }
            | Self::UnfitForJob { .. }
            | Self::Drained { .. }
            | Self::GpuDrained { .. }
            | Self::BackingOff { .. }
            | Self::GpusFaulty { .. } => Remedy::Repair,
            Self::GpusBusy { .. }
            | Self::CpusBusy { .. }
            | Self::GpusWithheld { .. }
            | Self::UsedOutside { .. }
            | Self::MemoryBusy { .. }
            | Self::TooManyTasks { .. }
            | Self::ShareBusy { .. }
            | Self::NotIdle { .. }
            | Self::Booked { .. }
            | Self::HeldFor { .. } => Remedy::Waiting,
        }
    }
}

/// Reads on from the node's name.
impl fmt::Display for FitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Excluded => f.write_str("is ruled out by the job's --hosts or --exclude"),
            Self::OutsidePool { pool } => write!(f, "is not in pool {pool}"),
            Self::OutsideBooking { booking } => write!(f, "is not in booking {booking}"),
            Self::NotIdle { tasks } => {
                write!(f, "runs {}, and the job takes whole machines", counted(tasks, "task"))
            }
            Self::Booked { booking, start, end } => {
                write!(f, "is in booking {booking} from {start:#} to {end:#}")
            }
            Self::ShareBusy { wanted, most_free: Gpus(0) } => {
                write!(f, "has no part of a GPU free, of {wanted} wanted")
            }
            Self::LacksFeature { feature } => write!(f, "has no label or GPU model {feature}"),
            Self::LacksLabel { key, value } => write!(f, "lacks the label {key}={value}"),
            Self::LacksToolkit => f.write_str(
                "has no working NVIDIA container toolkit, which an image needs for its GPUs",
            ),
            Self::CudaTooOld { wanted, newest: Some(newest) } => {
                write!(f, "has a driver for CUDA up to {newest}, and the job needs {wanted}")
            }
            Self::CudaTooOld { wanted, newest: None } => {
                write!(f, "has no driver that is known to support CUDA {wanted}")
            }
            Self::UnfitForJob { detail } => write!(f, "cannot start this job: {detail}"),
            Self::GpuTooSmall { wanted_bytes, largest_bytes } => {
                write!(f, "has GPUs of at most {largest_bytes}, of {wanted_bytes} wanted")
            }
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
            Self::Drained { drain } if drain.has_begun => write!(f, "is {drain}"),
            Self::Drained { drain } => {
                write!(f, "takes only jobs whose time limit ends first, since it is {drain}")
            }
            Self::GpuDrained { gpu, drain } => write!(
                f,
                "gives GPU {gpu} only to jobs whose time limit ends first, since it is {drain}"
            ),
            Self::NodeFault { detail } => write!(f, "cannot start jobs: {detail}"),
            Self::BackingOff { detail, .. } => write!(f, "rests after a failed start: {detail}"),
            Self::GpusFaulty { wanted, working, detail } => {
                write!(f, "has {} working, of {wanted} wanted: {detail}", counted(working, "GPU"))
            }
            Self::GpusWithheld { wanted, left, detail } => {
                write!(f, "has {} left, of {wanted} wanted: one is {detail}", counted(left, "GPU"))
            }
            Self::UsedOutside { cpus: Cpus(0), memory_bytes } => {
                write!(f, "has {memory_bytes} of memory in use outside remuda")
            }
            Self::UsedOutside { cpus, memory_bytes } => write!(
                f,
                "has {} and {memory_bytes} of memory in use outside remuda",
                counted(cpus, "CPU")
            ),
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
            Self::HeldFor { job, until: None } => write!(f, "is held for job {job}"),
            Self::HeldFor { job, until: Some(until) } => {
                write!(f, "is reserved for job {job} from {until:#}")
            }
            Self::ShareBusy { wanted, most_free } => {
                write!(f, "has at most {most_free} of a GPU free, of {wanted} wanted")
            }
        }
    }
}
