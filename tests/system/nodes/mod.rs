//! Nodes and their GPUs: probing, limits, health and isolation.

pub mod blame;
pub mod colocated_tasks;
pub mod confinement;
pub mod disks;
pub mod external_processes;
pub mod gpus;
pub mod hard_limits;
pub mod health;
pub mod mounts;
pub mod networks;
pub mod node_test;
pub mod process_limits;
pub mod scratch;
pub mod usage;
