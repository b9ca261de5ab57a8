//! Starts the task's processes, reaps them, and passes each exit status to whoever waits for it.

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
    system::{self, Reaped},
    threads::lock,
};

/// The exit codes that a shell gives for a command that it cannot run, or cannot find.
pub const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

/// A Slurm script or step is started as a copy of the init under this name. That copy sets
/// `SLURM_TASK_PID` to its own id, and then executes the real program.
pub const TASK_PROGRAM: &str = "slurm-task";
/// The variable in which `srun` passes its umask and soft limits to a step.
pub const STEP_LIMITS: &str = "REMUDA_STEP_LIMITS";
/// These variables differ between nodes. A step gets the value of the node that it runs on, unless
/// the script has set another.
pub const NODE_VARIABLES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];
/// Variables with these prefixes describe this node and this task, so a step cannot change them.
const TASK_VARIABLE_PREFIXES: [&str; 2] = ["REMUDA_", "NVIDIA_"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChildKind {
    /// The job's command.
    Main,
    /// A process started by `remuda exec` or ssh.
    Exec,
    /// A task started by `srun`, which sends the whole environment.
    Step,
}

/// A process that has been started.
pub struct Child {
    pub id: u32,
    pub input: File,
    /// A terminal has one output, and any other process has two.
    pub outputs: Vec<(Stream, File)>,
    /// Receives the exit status when `Children::reap` has reaped the process.
    pub exit: mpsc::Receiver<ExitStatus>,
}

/// Why a program did not start.
pub struct SpawnError {
    /// The exit code that a shell would give.
    pub code: i32,
    pub message: String,
}

impl SpawnError {
    pub fn new(program: &OsStr, error: &io::Error) -> Self {
        let program = program.display();
        if error.kind() == io::ErrorKind::NotFound {
            Self { code: NOT_FOUND, message: format!("{program}: command not found") }
        } else {
            Self { code: CANNOT_RUN, message: format!("cannot run {program}: {error}") }
        }
    }
}

struct Running {
    kind: ChildKind,
    exit: mpsc::SyncSender<ExitStatus>,
}

/// The processes that the init has started.
pub struct Children {
    /// `NAME=VALUE` pairs that Docker does not know of, such as secrets.
    pub extra_variables: Vec<OsString>,
    workdir: OsString,
    limits: Limits,
    main_has_stdin: bool,
    is_slurm: bool,
    /// Locked both while starting and while reaping. After a failed exec, the standard library
    /// waits for the child itself, and `reap` must not take that child first.
    running: Mutex<BTreeMap<u32, Running>>,
}

/// The value that a variable has for the task: its last in `extra_variables`, or else the init's own.
pub fn task_variable(extra_variables: &[OsString], name: &str) -> Option<OsString> {
    let mut pairs = extra_variables.iter().filter_map(split_variable);
    let extra = pairs.rfind(|(known, _)| *known == name);
    extra.map(|(_, value)| value.to_owned()).or_else(|| env::var_os(name))
}

fn default_shell(extra_variables: &[OsString]) -> OsString {
    let mut shells =
        task_variable(extra_variables, "SHELL").into_iter().chain(["/bin/bash".into()]);
    shells.find(|shell| Path::new(shell).is_file()).unwrap_or_else(|| "/bin/sh".into())
}

/// Splits `NAME=VALUE`.
fn split_variable(pair: &OsString) -> Option<(&OsStr, &OsStr)> {
    let bytes = pair.as_bytes();
    let equals = bytes.iter().position(|byte| *byte == b'=')?;
    Some((OsStr::from_bytes(&bytes[..equals]), OsStr::from_bytes(&bytes[equals + 1..])))
}

/// The exit code as a shell gives it, which for a signal is 128 plus the signal's number.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// The limits that `srun` had, if this is a step. Slurm too passes those on to a step.
fn limits_of_step(exec: &Exec) -> Option<Limits> {
    let mut variables = exec.env.iter().filter_map(split_variable);
    let (_, text) = variables.find(|(name, _)| *name == STEP_LIMITS)?;
    Limits::from_text(text.to_str()?)
}

fn set_step_environment(command: &mut Command, exec: &Exec) {
    let is_node_variable = |name: &OsStr| NODE_VARIABLES.iter().any(|known| name == *known);
    let is_task_variable = |name: &OsStr| {
        TASK_VARIABLE_PREFIXES.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
    };
    // Later settings override earlier ones.
    command.env_clear();
    command.envs(env::vars_os().filter(|(name, _)| is_node_variable(name)));
    command.envs(exec.env.iter().filter_map(split_variable));
    command.env_remove(STEP_LIMITS);
    command.envs(env::vars_os().filter(|(name, _)| is_task_variable(name)));
}

impl Children {
    pub fn new(extra_variables: Vec<OsString>, setup: &Setup) -> Self {
        Self {
            extra_variables,
            workdir: (&setup.workdir).into(),
            limits: setup.limits.clone(),
            main_has_stdin: setup.stdin != Input::Empty,
            is_slurm: setup.mode == Mode::Slurm,
            running: Mutex::default(),
        }
    }

    /// Starts a process. If the command's first word is missing or empty, it starts a shell.
    pub fn spawn(&self, kind: ChildKind, exec: &Exec) -> Result<Child, SpawnError> {
        let program = match exec.command.first() {
            Some(program) if !program.is_empty() => program.clone(),
            _ => default_shell(&self.extra_variables),
        };
        // As in Slurm, a step still runs if this node lacks its directory.
        let directory = match &exec.directory {
            Some(directory) if Path::new(directory).is_dir() => directory,
            _ => &self.workdir,
        };
        let mut command = Command::new(&program);
        if self.is_slurm && kind != ChildKind::Exec {
            command = Command::new("/proc/self/exe");
            command.arg0(TASK_PROGRAM).arg(&program);
        }
        command.args(exec.command.iter().skip(1)).current_dir(directory);
        if kind == ChildKind::Step {
            set_step_environment(&mut command, exec);
        } else {
            command.envs(self.extra_variables.iter().chain(&exec.env).filter_map(split_variable));
        }
        command.env("PWD", directory);
        self.start(kind, command, exec).map_err(|error| SpawnError::new(&program, &error))
    }

    /// Connects the command to a terminal or to pipes, and starts it.
    fn start(&self, kind: ChildKind, mut command: Command, exec: &Exec) -> io::Result<Child> {
        let input;
        let mut outputs = Vec::new();
        if let Some(size) = exec.terminal {
            let (master, slave) = system::open_terminal(size)?;
            command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
            input = master.try_clone()?;
            outputs.push((Stream::Stdout, master));
        } else {
            let (stdin_reader, stdin_writer) = io::pipe()?;
            let (stdout_reader, stdout_writer) = io::pipe()?;
            let (stderr_reader, stderr_writer) = io::pipe()?;
            let has_stdin = kind != ChildKind::Main || self.main_has_stdin;
            command.stdin(if has_stdin { stdin_reader.into() } else { Stdio::null() });
            command.stdout(stdout_writer).stderr(stderr_writer);
            input = File::from(OwnedFd::from(stdin_writer));
            outputs.push((Stream::Stdout, File::from(OwnedFd::from(stdout_reader))));
            outputs.push((Stream::Stderr, File::from(OwnedFd::from(stderr_reader))));
        }
        let limits = limits_of_step(exec).unwrap_or_else(|| self.limits.clone());
        system::prepare_child(&mut command, exec.terminal.is_some(), limits);

        let mut running = lock(&self.running);
        let id = command.spawn()?.id();
        let (sender, exit) = mpsc::sync_channel(1);
        running.insert(id, Running { kind, exit: sender });
        Ok(Child { id, input, outputs, exit })
    }

    /// Reaps every process that has ended, orphans included. Returns whether no process is left.
    pub fn reap(&self) -> bool {
        let mut running = lock(&self.running);
        loop {
            match system::reap() {
                Reaped::Child(id, status) => {
                    if let Some(child) = running.remove(&id) {
                        let _session_has_ended = child.exit.send(status);
                    }
                }
                Reaped::NoneReady => return false,
                Reaped::NoneLeft => return true,
            }
        }
    }

    /// The ids of the running processes of one kind.
    pub fn of_kind(&self, kind: ChildKind) -> Vec<u32> {
        let running = lock(&self.running);
        running.iter().filter(|(_, child)| child.kind == kind).map(|(id, _)| *id).collect()
    }

    /// Signals a child's process group. It does nothing once the child has been reaped, because
    /// the id may then belong to another process.
    pub fn signal_group(&self, id: u32, signal: i32) {
        if lock(&self.running).contains_key(&id) {
            system::send_to_group(id, signal);
        }
    }
}
