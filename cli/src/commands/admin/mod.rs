//! Commands with which admins manage nodes, heads, users, tokens, bookings and the policy.

pub mod audit;
pub mod bookings;
pub mod drain;
pub mod heads;
pub mod log_level;
mod node_test;
pub mod nodes;
pub mod policy;
pub mod recovery_keys;
pub mod review;
pub mod rotate;
mod targets;
pub mod tokens;
pub mod users;
