//! The commands, with one file for each.

mod accounts;
mod sacct;
mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;

use std::ffi::OsString;

use crate::{
    failure::{Failure, to_stderr},
    frontend::Frontend,
};

/// The names under which the binary is one of Slurm's commands.
pub const COMMANDS: [&str; 9] =
    ["sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare"];

/// Runs one of [`COMMANDS`], and gives its exit code.
pub async fn run(frontend: &impl Frontend, command: &str, words: &[OsString]) -> u8 {
    let outcome = match command {
        "sacct" => sacct::run(frontend, words).await,
        "sacctmgr" => accounts::sacctmgr(frontend, words).await,
        "sbatch" => sbatch::run(frontend, words).await,
        "scancel" => scancel::run(frontend, words).await,
        "scontrol" => scontrol::run(frontend, words).await,
        "sinfo" => sinfo::run(frontend, words).await,
        "squeue" => squeue::run(frontend, words).await,
        "srun" => srun::run(frontend, words).await,
        "sshare" => accounts::sshare(frontend, words).await,
        _ => Err(Failure::error(command, "remuda does not have this command")),
    };
    let Err(Failure { message, code }) = outcome else { return 0 };
    if !message.is_empty() {
        to_stderr(message);
    }
    code
}
