//! The init, which is PID 1 of every container. It runs the command, forwards signals, reaps
//! orphans, writes the log, and serves sessions. When it is called as `srun` or `scontrol`, it
//! acts as that command of Slurm.
//!
//! `agent/build.rs` compiles it as a static program with no dependencies, so it runs in any image.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `cgroup`, `system`, `threads`: the kernel, the C library, and helpers for threads.
//! - `children`, `output`, `peer`, `stopping`: processes, the log, connections, and stop signals.
//! - `console`, `stdin`: the command's terminal or standard input.
//! - `sessions`: serves `exec`, shells, forwarded ports and steps.
//! - `slurm`: `srun` and `scontrol`.
//! - `supervisor`: handles signals until the command has ended.
//! - `task`: sets all of this up, and records the outcome.

mod cgroup;
mod children;
mod console;
mod output;
mod peer;
mod sessions;
mod slurm;
mod stdin;
mod stopping;
mod supervisor;
mod system;
mod task;
mod threads;

use std::{env, ffi::OsString, path::Path, process};

use remuda_wire::{
    exit_marker,
    setup::{CHECK, Setup},
};

use crate::children::CANNOT_RUN;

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
