//! Commands that connect the user's terminal, standard input or ports to a running job.

pub(crate) mod forward;
pub mod run;
pub mod shell;
pub mod ssh;
pub mod stdin;
