//! Simulations that make their own workload: packing, and faulty nodes.

pub(crate) mod fault_injection;
pub(crate) mod packing;
