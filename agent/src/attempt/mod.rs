//! One attempt, from its preparation to the removal of its container.
//!
//! The [`supervisor`] makes every decision. It acts through a `ContainerRuntime` and an
//! [`host::AttemptHost`], so it also runs in the coordinator's fault simulation. On a real node the host
//! is `local_host`, which passes each step to `prepare`, `layout`, `diagnosis` or `finish`. The other
//! files each describe one part of a container.

pub(crate) mod container_spec;
pub(crate) mod cpusets;
pub(crate) mod diagnosis;
mod environment;
pub mod evidence;
pub(crate) mod fence;
pub(crate) mod finish;
pub(crate) mod handover;
pub mod host;
pub(crate) mod layout;
pub(crate) mod local_host;
mod mounts;
mod network;
pub mod order;
pub(crate) mod prepare;
pub(crate) mod prolog_epilog;
pub(crate) mod shared_memory;
mod slurm;
pub mod supervisor;
