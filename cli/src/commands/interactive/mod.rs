//! Commands that connect the user's terminal, standard input or ports to a running job: `run`, `shell`,
//! `attach`, `exec` and the ssh proxy.

pub mod attach;
mod console;
pub mod exec;
mod forward;
pub mod run;
pub mod ssh;
mod stdin;
