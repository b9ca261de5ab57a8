//! `srun` and `scontrol` for batch scripts, and the init's side of those commands.
//!
//! `srun` reads its `options`, finds a `layout` that fits beside the steps in the `ledger`, starts
//! the `step`, and runs a `relay` and a `pmi` server for its tasks.

mod environment;
mod layout;
mod ledger;
mod options;
mod pmi;
mod relay;
mod step;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsString,
    io::{self, Write},
    net::TcpListener,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{self, Command},
    sync::Arc,
};

use remuda_wire::setup::STEP_KEY;

use self::environment::{bindable, host_names, required, step_addresses, variable};
use crate::{
    children::{Children, SpawnError, TASK_PROGRAM},
    sessions, system,
};

/// `scontrol requeue` sends this signal to the init, which then ends the attempt and has it queued
/// again. It is SIGSTKFLT, which nothing else uses.
pub const REQUEUE_SIGNAL: i32 = 16;

/// Starts to accept the connections of `srun` in the background.
pub fn listen_for_steps(children: &Arc<Children>) -> Result<(), String> {
    let addresses = step_addresses()?;
    let node: usize = required("SLURM_NODEID")?;
    let address = bindable(*addresses.get(node).ok_or("SLURM_NODEID has been changed")?);
    let prefix = format!("{STEP_KEY}=");
    let mut variables = children.extra_variables.iter();
    let key = variables.find_map(|pair| pair.as_bytes().strip_prefix(prefix.as_bytes()));
    let key = key.ok_or("it has no key for steps")?.to_vec();
    TcpListener::bind(address)
        .and_then(|listener| sessions::serve_steps(listener, key, children.clone()))
        .map_err(|error| format!("cannot take steps at {address}: {error}"))
}

/// If `program` is the name of a Slurm command, runs that command and returns its exit code.
pub fn run_as(program: &Path, arguments: &[OsString]) -> Option<i32> {
    let name = program.file_name()?.to_str()?;
    let outcome = match name {
        "srun" => step::run(arguments),
        "scontrol" => scontrol(arguments),
        TASK_PROGRAM => return become_task(arguments),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|message| {
        eprintln!("{name}: error: {message}");
        1
    }))
}

/// Replaces this process with the command. Returns an exit code only if that fails.
fn become_task(command: &[OsString]) -> Option<i32> {
    let (program, arguments) = command.split_first()?;
    let pid = process::id().to_string();
    let error = Command::new(program).args(arguments).env("SLURM_TASK_PID", pid).exec();
    let error = SpawnError::new(program, &error);
    eprintln!("remuda: {}", error.message);
    Some(error.code)
}

/// Whether `id` names this job, either by its own id or as a task of an array.
fn is_this_job(id: &str) -> bool {
    let text_of = |name| variable::<String>(name).unwrap_or_default();
    let array_task =
        format!("{}_{}", text_of("SLURM_ARRAY_JOB_ID"), text_of("SLURM_ARRAY_TASK_ID"));
    id == text_of("SLURM_JOB_ID") || id == array_task
}

fn scontrol(arguments: &[OsString]) -> Result<i32, String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let list = match words[..] {
        ["show", "hostname" | "hostnames"] => required("SLURM_JOB_NODELIST")?,
        ["show", "hostname" | "hostnames", list] => list.to_owned(),
        ["requeue", id] if is_this_job(id) => {
            system::send(1, REQUEUE_SIGNAL);
            return Ok(0);
        }
        _ => {
            return Err(format!(
                "remuda has only `scontrol show hostnames` and `scontrol requeue $SLURM_JOB_ID`, not `{}`",
                words.join(" ")
            ));
        }
    };
    let lines: String = host_names(&list)?.into_iter().map(|name| name + "\n").collect();
    match io::stdout().write_all(lines.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
        _ => Ok(0),
    }
}
