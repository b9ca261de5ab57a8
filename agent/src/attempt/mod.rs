//! One attempt, from its preparation to the removal of its container.

pub(crate) mod cpusets;
pub(crate) mod diagnosis;
pub(crate) mod handover;
pub(crate) mod layout;
pub(crate) mod mounts;
pub(crate) mod network;
pub mod order;
pub(crate) mod prepare;
pub(crate) mod prolog_epilog;
pub(crate) mod shared_memory;
pub(crate) mod slurm;
pub(crate) mod supervisor;
