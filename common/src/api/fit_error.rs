//! Why a node cannot take a task. The scheduler's own check of the node produces these.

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

/// Why a node cannot take one of a job's tasks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum FitError {
    /// The job's `--hosts` or `--exclude` rules out the node.
    Excluded,
    /// The node is not in the job's pool.
    OutsidePool { pool: PoolName },
    /// The node is not in the job's booking.
    OutsideBooking { booking: BookingId },
    /// The node lacks a label that the job requires.
    LacksLabel { key: String, value: String },
    /// The node has no label or GPU model that matches a feature which the job requires.
    LacksFeature { feature: String },
    /// The job needs GPUs inside an image, and the node has no working NVIDIA container toolkit.
    LacksToolkit,
    /// The node's driver does not support the CUDA version that the job needs.
    CudaTooOld {
        #[schema(value_type = String)]
        wanted: CudaVersion,
        #[schema(value_type = Option<String>)]
        newest: Option<CudaVersion>,
    },
    /// The node cannot start this particular job. It is healthy, and takes other jobs.
    UnfitForJob { detail: String },
    /// None of the node's GPUs has enough memory.
    GpuTooSmall { wanted_bytes: Bytes, largest_bytes: Bytes },
    /// The node has no GPU of the model that the job asks for.
    NoSuchModel { wanted: String },
    /// The node has too few GPUs, even when it is idle.
    TooFewGpus { wanted: u32, total: u32 },
    /// The node has too few CPUs, even when it is idle.
    TooFewCpus { wanted: Cpus, total: Cpus },
    /// The node has too little memory, even when it is idle.
    TooLittleMemory { wanted_bytes: Bytes, total_bytes: Bytes },
    /// The node has too little disk space for jobs, even when it is idle.
    TooLittleScratch { wanted_bytes: Bytes, total_bytes: Bytes },
    /// The node's agent is not responding.
    Silent,
    /// The node is drained, or will be drained before the job would end.
    Drained { drain: Drain },
    /// One of the node's GPUs is drained, or will be drained before the job would end.
    GpuDrained {
        /// The index of the GPU on its node.
        gpu: u32,
        drain: Drain,
    },
    /// A fault keeps the node from starting any job.
    NodeFault { detail: String },
    /// The node takes no jobs for a while, because a start failed there.
    BackingOff { until: Timestamp, detail: String },
    /// Too few of the node's GPUs are working.
    GpusFaulty { wanted: u32, working: u32, detail: String },
    /// Too few GPUs are left, because some have processes on them that belong to no running task.
    GpusWithheld { wanted: u32, left: u32, detail: String },
    /// Processes outside remuda are using CPUs or memory that the task needs.
    UsedOutside { cpus: Cpus, memory_bytes: Bytes },
    /// Too few of the node's GPUs are free.
    GpusBusy { wanted: u32, free: u32 },
    /// No single GPU has enough free for the fraction of a GPU that the task asks for.
    ShareBusy {
        wanted: Gpus,
        /// The largest fraction that is free on one GPU.
        most_free: Gpus,
    },
    /// Too few of the node's CPUs are free.
    CpusBusy { wanted: Cpus, free: Cpus },
    /// Too little of the node's memory is free.
    MemoryBusy { wanted_bytes: Bytes, free_bytes: Bytes },
    /// The node keeps what is left of its CPUs or memory for its idle GPUs. Only a task that states
    /// its CPUs and memory, or that uses a GPU, may take it.
    KeptForGpus { cpus: Cpus, memory_bytes: Bytes },
    /// Other tasks have been given too much of the node's disk space.
    ScratchBusy { wanted_bytes: Bytes, free_bytes: Bytes },
    /// The node already runs its maximum number of tasks.
    TooManyTasks {
        /// The maximum number of tasks on the node.
        most: usize,
    },
    /// The job's class takes whole nodes, and this node is running other tasks.
    NotIdle { tasks: u32 },
    /// The node is booked, and the job might not have left by the start of the booking.
    Booked { booking: BookingId, start: Timestamp, end: Timestamp },
    /// The node's free resources are reserved for another waiting job, which this job might delay.
    HeldFor { job: JobId, until: Option<Timestamp> },
}

/// What it would take to clear a [`FitError`]. A greater value is closer to a start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    OtherHardware,
    Repair,
    Waiting,
}

impl FitError {
    /// Whether the node is ruled out for the job, however few resources the job asks for.
    pub fn rules_out_node(&self) -> bool {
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
            | Self::TooLittleScratch { .. }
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
            | Self::KeptForGpus { .. }
            | Self::ScratchBusy { .. }
            | Self::TooManyTasks { .. }
            | Self::ShareBusy { .. }
            | Self::NotIdle { .. }
            | Self::Booked { .. }
            | Self::HeldFor { .. } => Remedy::Waiting,
        }
    }
}

/// The text continues a sentence that begins with the node's name.
impl fmt::Display for FitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Excluded => f.write_str("is ruled out by the job's --hosts or --exclude"),
            Self::OutsidePool { pool } => write!(f, "is not in pool {pool}"),
            Self::OutsideBooking { booking } => write!(f, "is not in booking {booking}"),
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
            Self::TooLittleScratch { wanted_bytes, total_bytes } => {
                write!(f, "has {total_bytes} of scratch space, of {wanted_bytes} wanted")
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
            Self::ShareBusy { wanted, most_free: Gpus(0) } => {
                write!(f, "has no part of a GPU free, of {wanted} wanted")
            }
            Self::ShareBusy { wanted, most_free } => {
                write!(f, "has at most {most_free} of a GPU free, of {wanted} wanted")
            }
            Self::CpusBusy { wanted, free } => {
                write!(f, "has {} free, of {wanted} wanted", counted(free, "CPU"))
            }
            Self::MemoryBusy { wanted_bytes, free_bytes } => {
                write!(f, "has {free_bytes} of memory free, of {wanted_bytes} wanted")
            }
            Self::KeptForGpus { cpus, memory_bytes } => write!(
                f,
                "keeps {} and {memory_bytes} of memory for its idle GPUs, unless a job states --cpus and --memory",
                counted(cpus, "CPU")
            ),
            Self::ScratchBusy { wanted_bytes, free_bytes } => {
                write!(f, "has {free_bytes} of scratch space free, of {wanted_bytes} wanted")
            }
            Self::TooManyTasks { most } => write!(f, "already runs its limit of {most} tasks"),
            Self::NotIdle { tasks } => {
                write!(f, "runs {}, and the job takes whole machines", counted(tasks, "task"))
            }
            Self::Booked { booking, start, end } => {
                write!(f, "is in booking {booking} from {start:#} to {end:#}")
            }
            Self::HeldFor { job, until: None } => write!(f, "is held for job {job}"),
            Self::HeldFor { job, until: Some(until) } => {
                write!(f, "is reserved for job {job} from {until:#}")
            }
        }
    }
}
