//! The init, which is PID 1 of every container. It runs the command, forwards signals, reaps
//! orphans, writes the log, and serves sessions. When it is called as `srun` or `scontrol`, it
//! acts as that command of Slurm. The agent also runs it with privileges, outside the job's container,
//! to put up a task's firewall and to make mounts read-only.
//!
//! `agent/build.rs` compiles it as a static program with no dependencies, so it runs in any image.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `cgroup`, `system`, `threads`: the kernel, the C library, and helpers for threads.
//! - `firewall`: the rules for a private network.
//! - `children`, `output`, `peer`, `stopping`: processes, the log, connections, and stop signals.
//! - `fence`: freezes or ends the task when another attempt may be taking its place.
//! - `console`, `stdin`: the command's terminal or standard input.
//! - `process_limit`: tells a job that it has run out of processes.
//! - `sessions`: serves `exec`, shells, forwarded ports and steps.
//! - `slurm`: `srun` and `scontrol`.
//! - `supervisor`: handles signals until the command has ended.
//! - `task`: sets all of this up, and records the outcome.

mod cgroup;
mod children;
mod console;
mod fence;
mod firewall;
mod output;
mod peer;
mod process_limit;
mod sessions;
mod slurm;
mod stdin;
mod stopping;
mod supervisor;
mod system;
mod task;
mod threads;

use std::{env, ffi::OsString, io, path::Path, process};

use remuda_wire::{
    exit_marker,
    setup::{CHECK, FIREWALL, READ_ONLY, Setup},
};

use crate::children::CANNOT_RUN;

fn exit_with(outcome: io::Result<()>) -> ! {
    if let Err(error) = outcome {
        eprintln!("{error}");
        process::exit(1);
    }
    process::exit(0);
}

fn main() {
    let words: Vec<OsString> = env::args_os().collect();
    if let Some((program, arguments)) = words.split_first()
        && let Some(code) = slurm::run_as(Path::new(program), arguments)
    {
        process::exit(code);
    }
    system::block_all_signals();
    let arguments: Vec<String> =
        words.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if arguments == [CHECK] {
        return;
    }
    if arguments == [FIREWALL] {
        exit_with(firewall::install());
    }
    if arguments == [READ_ONLY] {
        exit_with(system::make_mounts_read_only(&io::stdin()));
    }
    let setup = match Setup::from_arguments(&arguments) {
        // Outside a container, `system::broadcast` would signal all of the user's processes.
        Some(setup) if process::id() == 1 => setup,
        _ => {
            eprintln!("this program is only for remuda's agent to run, as PID 1 of a container");
            process::exit(CANNOT_RUN);
        }
    };
    if let Err(error) = exit_marker::claim(setup.log.as_ref()) {
        eprintln!("this attempt has run before, or was never meant to: {error}");
        process::exit(CANNOT_RUN);
    }
    process::exit(task::run(&setup));
}
