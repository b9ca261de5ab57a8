//! What to type in place of Slurm's commands.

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

pub fn redirect() -> Option<anyhow::Result<u8>> {
    let verb = std::env::args_os().nth(1)?;
    let (theirs, ours) = COMMANDS.into_iter().find(|(theirs, _)| verb == *theirs)?;
    Some(Err(UserError::new(format!("{theirs} is Slurm's")).hint(format!("use {ours}")).into()))
}
