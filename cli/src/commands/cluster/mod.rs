//! Commands that show the state and the use of the cluster.

pub mod events;
pub mod portal;
pub mod probe;
pub mod shares;
pub mod status;
pub mod top;
