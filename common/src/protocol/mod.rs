//! The messages that pass between agents, coordinators and monitoring tools.

pub mod agent;
pub mod enrollment;
pub mod heads;
pub mod subjects;
pub mod telemetry;
