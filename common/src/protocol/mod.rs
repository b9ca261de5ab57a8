//! The messages that pass between agents, coordinators and monitoring tools.
//!
//! - `agent`: between the coordinator and agents.
//! - `enrollment`: how a machine joins the cluster.
//! - `heads`: between the coordinators of a cluster with several heads.
//! - `subjects`: the NATS subjects that carry messages.
//! - `telemetry`: what monitoring tools may subscribe to.

pub mod agent;
pub mod enrollment;
pub mod heads;
pub mod subjects;
pub mod telemetry;
