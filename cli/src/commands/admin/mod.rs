//! Commands with which admins manage nodes, heads, users, tokens and the policy.

pub mod audit;
pub mod bookings;
pub mod heads;
pub mod maintenance;
pub mod node_test;
pub mod policy;
pub mod tokens;
pub mod users;
