pub mod admin;
pub mod cluster;
pub mod completions;
pub mod interactive;
pub mod jobs;
pub mod login;
pub mod simulate;
