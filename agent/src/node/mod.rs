//! The node itself: what it offers, whether it is healthy, and the room on its disks. `doctor` checks
//! a machine without a running agent.

pub(crate) mod address;
pub(crate) mod disks;
pub mod doctor;
pub(crate) mod external_load;
pub(crate) mod health_script;
pub(crate) mod image_gc;
pub(crate) mod images;
pub(crate) mod inventory;
pub(crate) mod process_limit;
pub(crate) mod status;
pub mod uninstall;
