//! What the node offers, and whether it is healthy.

pub(crate) mod disks;
pub mod doctor;
pub(crate) mod external_load;
pub(crate) mod health_script;
pub(crate) mod image_gc;
pub(crate) mod status;
