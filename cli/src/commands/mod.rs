pub mod attach;
pub mod cluster;
pub mod daemons;
pub mod jobs;
pub mod probe;
pub mod submit;
pub mod users;
