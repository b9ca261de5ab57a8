//! NVIDIA's GPUs.

pub(crate) mod devices;
pub(crate) mod image_requirement;
pub(crate) mod numa_memory;
pub(crate) mod nvml;
pub(crate) mod toolkit;
pub(crate) mod xid_listener;
