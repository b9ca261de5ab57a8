//! Starts processes, and tells who waits for one how it has ended.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::{
            ffi::OsStrExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::{Mutex, mpsc},
};

use remuda_wire::{
    frame::Stream,
    session::Exec,
    setup::{Input, Limits, Mode, Setup},
};

use crate::{
    lock,
    slurm::{NODE_VARIABLES, STEP_LIMITS, TASK_PROGRAM},
    system::{self, Reaped},
};

/// As a shell has them.
pub const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Main,
    /// From `exec` or ssh.
    Visitor,
    /// From `srun`. It brings its whole environment.
    Step,
}

pub struct Child {
    pub id: u32,
    pub input: File,
    pub outputs: Vec<(Stream, File)>,
    pub exit: mpsc::Receiver<ExitStatus>,
}

pub struct Children {
    /// Each is `NAME=VALUE`. Docker knows nothing of these.
    pub env: Vec<OsString>,
    workdir: OsString,
    limits: Limits,
    main_has_stdin: bool,
    is_slurm: bool,
    /// Held while starting and while reaping: after a failed exec, the library reaps the child itself.
    waiting: Mutex<BTreeMap<u32, (Kind, mpsc::SyncSender<ExitStatus>)>>,
}

fn shell() -> OsString {
    let shells = env::var_os("SHELL").into_iter().chain(["/bin/bash".into()]);
    shells.into_iter().find(|shell| Path::new(shell).is_file()).unwrap_or_else(|| "/bin/sh".into())
}

fn split_variable(pair: &OsString) -> Option<(&OsStr, &OsStr)> {
    let (name, value) =
        pair.as_bytes().split_at(pair.as_bytes().iter().position(|byte| *byte == b'=')?);
    Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
}

/// The code that a shell would give.
pub fn code_of(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// Why a program did not start, with the code that a shell would give.
pub fn cannot_run(program: &OsStr, error: &io::Error) -> (i32, String) {
    match error.kind() {
        io::ErrorKind::NotFound => (NOT_FOUND, format!("{}: command not found", program.display())),
        _ => (CANNOT_RUN, format!("cannot run {}: {error}", program.display())),
    }
}

/// Those that `srun` had, as Slurm passes them on.
fn limits_of_step(exec: &Exec) -> Option<Limits> {
    let mut variables = exec.env.iter().filter_map(split_variable);
    let (_, text) = variables.find(|(name, _)| *name == STEP_LIMITS)?;
    Limits::from_text(text.to_str()?)
}

impl Children {
    pub fn new(env: Vec<OsString>, setup: &Setup) -> Self {
        Self {
            env,
            workdir: (&setup.workdir).into(),
            limits: setup.limits.clone(),
            main_has_stdin: setup.stdin != Input::Empty,
            is_slurm: setup.mode == Mode::Slurm,
            waiting: Mutex::default(),
        }
    }

    /// A failure has the code that a shell would give. The first word may be empty, for the shell.
    pub fn spawn(&self, kind: Kind, exec: &Exec) -> Result<Child, (i32, String)> {
        let program =
            exec.command.first().filter(|word| !word.is_empty()).cloned().unwrap_or_else(shell);
        // Like Slurm, it runs a step even where the node lacks the directory.
        let directory = exec
            .folder
            .as_ref()
            .filter(|directory| Path::new(directory).is_dir())
            .unwrap_or(&self.workdir);
        let mut command = Command::new(&program);
        if self.is_slurm && kind != Kind::Visitor {
            command = Command::new("/proc/self/exe");
            command.arg0(TASK_PROGRAM).arg(&program);
        }
        command.args(exec.command.iter().skip(1)).current_dir(directory);
        if kind == Kind::Step {
            // What describes this node and this task stays as it is here.
            let is_own = |name: &OsStr| {
                ["REMUDA_", "NVIDIA_"]
                    .iter()
                    .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
            };
            command.env_clear();
            command.envs(
                env::vars_os().filter(|(name, _)| NODE_VARIABLES.iter().any(|it| name == it)),
            );
            command.envs(exec.env.iter().filter_map(split_variable));
            command.env_remove(STEP_LIMITS);
            command.envs(env::vars_os().filter(|(name, _)| is_own(name)));
        } else {
            command.envs(self.env.iter().chain(&exec.env).filter_map(split_variable));
        }
        command.env("PWD", directory);
        self.start(kind, command, exec).map_err(|error| cannot_run(&program, &error))
    }

    fn start(&self, kind: Kind, mut command: Command, exec: &Exec) -> io::Result<Child> {
        let file = |end: OwnedFd| File::from(end);
        let (input, outputs) = match exec.terminal {
            Some(size) => {
                let (own, theirs) = system::open_terminal(size)?;
                command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
                (own.try_clone()?, vec![(Stream::Stdout, own)])
            }
            None => {
                let stdin = io::pipe()?;
                let stdout = io::pipe()?;
                let stderr = io::pipe()?;
                let has_stdin = kind != Kind::Main || self.main_has_stdin;
                command.stdin(if has_stdin { stdin.0.into() } else { Stdio::null() });
                command.stdout(stdout.1).stderr(stderr.1);
                (
                    file(stdin.1.into()),
                    vec![
                        (Stream::Stdout, file(stdout.0.into())),
                        (Stream::Stderr, file(stderr.0.into())),
                    ],
                )
            }
        };
        let limits = limits_of_step(exec).unwrap_or_else(|| self.limits.clone());
        system::release_for(&mut command, exec.terminal.is_some(), limits);
        let mut waiting = lock(&self.waiting);
        let (tell, exit) = mpsc::sync_channel(1);
        let id = command.spawn()?.id();
        waiting.insert(id, (kind, tell));
        Ok(Child { id, input, outputs, exit })
    }

    /// Reaps all that have ended. True if no process is left.
    pub fn reap(&self) -> bool {
        let mut waiting = lock(&self.waiting);
        loop {
            match system::reap() {
                Reaped::Child(id, status) => {
                    // Its session may have gone, and then nobody wants the code.
                    let _unwanted = waiting.remove(&id).map(|(_, tell)| tell.send(status));
                }
                Reaped::NoneReady => return false,
                Reaped::NoneLeft => return true,
            }
        }
    }

    pub fn of_kind(&self, wanted: Kind) -> Vec<u32> {
        lock(&self.waiting)
            .iter()
            .filter(|(_, (kind, _))| *kind == wanted)
            .map(|(id, _)| *id)
            .collect()
    }

    /// Once it has been reaped, its id may be another process's.
    pub fn signal_group(&self, id: u32, signal: i32) {
        if lock(&self.waiting).contains_key(&id) {
            system::send_to_group(id, signal);
        }
    }
}
