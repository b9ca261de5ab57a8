//! Scenarios of nodes that fail, recover, or are taken out of service.

mod gpu_health;
mod lost_nodes;
mod maintenance;
mod scores;
