//! What survives when a process, a node, Docker, NATS or a disk fails.

pub mod after_restore;
pub mod backup;
pub mod corruption;
pub mod crashes;
pub mod dates;
pub mod docker_faults;
pub mod fencing;
pub mod full_head;
pub mod heads;
pub mod lost_nodes;
