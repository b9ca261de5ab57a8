//! How the agent sets up an init: its arguments, which are `KEY=VALUE...`, and its files.

use std::time::Duration;

/// The init's directory in the container. Only the job's user and the agent can enter it.
pub const RUN: &str = "/.remuda/run";
/// The socket in [`RUN`] on which the init accepts sessions.
pub const SOCKET: &str = "socket";
/// The file in [`RUN`] that holds the job's own variables and its secrets, each as `NAME=VALUE` and a
/// NUL. A later one overrides an earlier one. The init deletes the file as it starts. Docker would keep
/// variables on its disk, and show them to anyone who inspects the container.
pub const SECRETS: &str = "secrets";
/// The file in [`RUN`] that holds the command, with a NUL after each word. A command may hold secrets
/// too, so the init deletes this file as well.
pub const COMMAND: &str = "command";
/// A file in [`RUN`]. While it exists, the init does not start the command.
pub const HOLD: &str = "hold";
/// A file in [`RUN`], which says that `remuda run` reads the log, so that the init drops none of it.
/// The file is a lease: the agent changes its modification time whenever the heads renew it.
pub const FOLLOWED: &str = "followed";
/// How long [`FOLLOWED`] counts without a renewal. It outlasts a change of leader.
pub const FOLLOWED_LEASE: Duration = Duration::from_secs(30);
/// With this as its only argument, the init exits with 0. That proves that a container can start.
pub const CHECK: &str = "--check";
/// Like [`HOLD`], but the agent removes this file when the task's firewall is up.
pub const FIREWALL_HOLD: &str = "firewall-hold";
/// With this as its only argument, the init closes its network namespace to incoming connections.
pub const FIREWALL: &str = "--firewall";
/// With this as its only argument, the init makes the tree of mounts on its standard input read-only.
pub const READ_ONLY: &str = "--read-only";
/// The directory in which the init also appears under the names in [`SLURM_COMMANDS`].
pub const SLURM_DIRECTORY: &str = "/.remuda/bin";
pub const SLURM_COMMANDS: [&str; 2] = ["srun", "scontrol"];
/// The name of the secret with which `srun` proves to the other nodes that it belongs to this job.
pub const STEP_KEY: &str = "REMUDA_STEP_KEY";
/// The agent sends this signal to make the init deliver [`Setup::warning`].
pub const WARN_SIGNAL: i32 = 30;
pub const WARN_SIGNAL_NAME: &str = "SIGPWR";

/// The signal that a Slurm job gets shortly before its time limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Warning {
    pub signal: i32,
    /// Whether the signal goes to the script's shell. Otherwise it goes to the steps.
    pub is_for_script: bool,
}

impl Warning {
    fn from_text(text: &str) -> Option<Self> {
        let (signal, is_for_script) = text.split_once(',')?;
        Some(Self { signal: signal.parse().ok()?, is_for_script: is_for_script.parse().ok()? })
    }
}

/// The kind of task that the init runs.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Command,
    /// The command runs on a terminal. With no command, the init starts a shell.
    Terminal,
    /// The init also accepts steps from `srun`. With no command, it only waits for steps.
    Slurm,
}

/// The command's standard input. Any input comes through a session.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Input {
    #[default]
    Empty,
    /// The input ends if its client stays away, as happens when a terminal is closed.
    Terminal,
    /// Only the client ends the input. Otherwise the command could mistake a part for the whole.
    Stream,
}

/// The umask and the soft limits of a new process. Any that are left out are inherited from the init.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Limits {
    pub umask: Option<u32>,
    /// Pairs of a resource's number for `setrlimit` and its soft limit.
    pub soft: Vec<(i32, u64)>,
}

impl Limits {
    /// Writes the limits in a form like `umask:63,7:1024`.
    pub fn to_text(&self) -> String {
        let umask = self.umask.iter().map(|umask| format!("umask:{umask}"));
        let soft = self.soft.iter().map(|(resource, limit)| format!("{resource}:{limit}"));
        umask.chain(soft).collect::<Vec<_>>().join(",")
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let mut limits = Self::default();
        for item in text.split_terminator(',') {
            match item.split_once(':')? {
                ("umask", umask) => limits.umask = Some(umask.parse().ok()?),
                (resource, limit) => {
                    limits.soft.push((resource.parse().ok()?, limit.parse().ok()?))
                }
            }
        }
        Some(limits)
    }
}

/// The init's arguments.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Setup {
    pub mode: Mode,
    /// The directory for the log and the exit marker.
    pub log: String,
    /// The limit on the part of the log that is on the node, in bytes.
    pub log_limit: u64,
    pub stop_signal: i32,
    /// The seconds from the stop signal to SIGKILL.
    pub grace: u64,
    pub limits: Limits,
    pub stdin: Input,
    pub workdir: String,
    /// The checkpoint directory, which the init creates.
    pub checkpoint: Option<String>,
    /// A file that gets a copy of the log, or only of stdout if `errors` is set.
    pub output: Option<String>,
    /// A file that gets a copy of stderr.
    pub errors: Option<String>,
    /// Whether those files keep their earlier content.
    pub appends: bool,
    pub warning: Option<Warning>,
}

impl Setup {
    pub fn to_arguments(&self) -> Vec<String> {
        let mut arguments = vec![
            format!("mode={}", self.mode as u8),
            format!("log={}", self.log),
            format!("log-limit={}", self.log_limit),
            format!("stop-signal={}", self.stop_signal),
            format!("grace={}", self.grace),
            format!("limits={}", self.limits.to_text()),
            format!("stdin={:?}", self.stdin),
            format!("workdir={}", self.workdir),
            format!("appends={}", self.appends),
        ];
        for (key, path) in
            [("checkpoint", &self.checkpoint), ("output", &self.output), ("errors", &self.errors)]
        {
            if let Some(path) = path {
                arguments.push(format!("{key}={path}"));
            }
        }
        if let Some(Warning { signal, is_for_script }) = self.warning {
            arguments.push(format!("warning={signal},{is_for_script}"));
        }
        arguments
    }

    /// Returns `None` if a required argument is missing or malformed.
    pub fn from_arguments(arguments: &[String]) -> Option<Self> {
        let get =
            |key: &str| arguments.iter().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let mode_index: usize = get("mode")?.parse().ok()?;
        Some(Self {
            mode: *[Mode::Command, Mode::Terminal, Mode::Slurm].get(mode_index)?,
            log: get("log")?.to_owned(),
            log_limit: get("log-limit")?.parse().ok()?,
            stop_signal: get("stop-signal")?.parse().ok()?,
            grace: get("grace")?.parse().ok()?,
            limits: Limits::from_text(get("limits")?)?,
            stdin: match get("stdin")? {
                "Terminal" => Input::Terminal,
                "Stream" => Input::Stream,
                _ => Input::Empty,
            },
            workdir: get("workdir")?.to_owned(),
            checkpoint: get("checkpoint").map(str::to_owned),
            output: get("output").map(str::to_owned),
            errors: get("errors").map(str::to_owned),
            appends: get("appends")?.parse().ok()?,
            warning: get("warning").and_then(Warning::from_text),
        })
    }
}
