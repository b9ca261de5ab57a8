//! Tells a user who types one of Slurm's commands, as in `remuda sbatch`, what to use instead.

use remuda_common::base::error::UserError;

const COMMANDS: [(&str, &str); 9] = [
    ("sbatch", "`remuda submit`, which reads #SBATCH scripts"),
    ("srun", "`remuda run`"),
    ("salloc", "`remuda shell`"),
    ("squeue", "`remuda jobs --all`, and `remuda why` for one that waits"),
    ("scancel", "`remuda cancel`"),
    ("sinfo", "`remuda nodes` or `remuda gpus`"),
    ("sacct", "`remuda jobs --finished` or `remuda usage`"),
    ("sshare", "`remuda classes`"),
    ("scontrol", "`remuda show`, `update`, `hold`, `drain` or `reserve`"),
];

/// Fails with a hint if this process's first argument is a Slurm command.
pub fn check() -> Result<(), UserError> {
    let Some(subcommand) = std::env::args_os().nth(1) else { return Ok(()) };
    for (slurm, equivalent) in COMMANDS {
        if subcommand == slurm {
            let hint = format!("use {equivalent}; `remuda slurm link` installs Slurm's commands");
            return Err(UserError::new(format!("{slurm} is Slurm's")).hint(hint));
        }
    }
    Ok(())
}
