//! What a node has to offer, and what can go wrong with it.

pub mod cuda;
pub mod doctor;
pub mod gpu_fault;
pub mod gpu_test;
pub mod inventory;
pub mod maintenance;
pub mod resources;
pub mod score;
pub mod state;
