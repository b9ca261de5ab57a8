//! What the agent tells an init: `KEY=VALUE... -- COMMAND...`.

/// The init's own directory, which only the job's user and the agent can enter.
pub const RUN: &str = "/.remuda/run";
/// In that directory, where it takes sessions.
pub const SOCKET: &str = "socket";
/// In that directory, `NAME=VALUE` with a NUL after each. Docker would show variables to anyone who
/// inspects the container, and keep them on its disk. The init deletes this file as it starts.
pub const SECRETS: &str = "secrets";
/// In that directory. While it exists, the init holds the command back.
pub const HOLD: &str = "hold";
/// As the init's only argument, this makes it exit with 0. It proves that a container can start.
pub const CHECK: &str = "--check";
/// Where the init also stands as these of Slurm's commands.
pub const SLURM_DIRECTORY: &str = "/.remuda/bin";
pub const SLURM_COMMANDS: [&str; 2] = ["srun", "scontrol"];
/// Among the secrets. It proves to the other nodes that a step is of this job.
pub const STEP_KEY: &str = "REMUDA_STEP_KEY";
/// From outside, this asks the init to give [`Setup::warning`].
pub const WARN_SIGNAL: (&str, i32) = ("SIGPWR", 30);

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Command,
    /// With no command, it runs a shell.
    Terminal,
    /// With no command, it only waits for steps.
    Slurm,
}

/// The command's standard input. Unless it is empty, it comes through a session.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Input {
    #[default]
    Empty,
    /// It ends if its client stays away, as when a terminal is closed.
    Terminal,
    /// Only its client ends it, or the command would take a part for the whole.
    Stream,
}

/// The umask and the soft limits of a new process. What is left out stays as the init has it.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Limits {
    pub umask: Option<u32>,
    /// Each is a resource's number for `setrlimit`, and its limit.
    pub soft: Vec<(i32, u64)>,
}

impl Limits {
    /// Such as `umask:63,7:1024`.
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

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Setup {
    pub mode: Mode,
    pub log: String,
    pub log_limit: u64,
    pub stop_signal: i32,
    /// The seconds from the stop signal to SIGKILL.
    pub grace: u64,
    pub limits: Limits,
    pub stdin: Input,
    pub workdir: String,
    /// A directory to make.
    pub checkpoint: Option<String>,
    /// Files that get the log too: all of it, or stdout and stderr apart.
    pub output: Option<String>,
    pub errors: Option<String>,
    pub appends: bool,
    /// A signal, and whether it is for the script's shell or else for its steps.
    pub warning: Option<(i32, bool)>,
    pub command: Vec<String>,
}

impl Setup {
    pub fn to_arguments(&self) -> Vec<String> {
        let mut all = vec![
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
        all.extend(self.checkpoint.iter().map(|path| format!("checkpoint={path}")));
        all.extend(self.output.iter().map(|path| format!("output={path}")));
        all.extend(self.errors.iter().map(|path| format!("errors={path}")));
        all.extend(self.warning.map(|(signal, to_shell)| format!("warning={signal},{to_shell}")));
        [all, vec!["--".to_owned()], self.command.clone()].concat()
    }

    pub fn from_arguments(arguments: &[String]) -> Option<Self> {
        let (pairs, command) = arguments.split_at(arguments.iter().position(|word| word == "--")?);
        let get =
            |key: &str| pairs.iter().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let warning = get("warning").and_then(|text| text.split_once(','));
        Some(Self {
            mode: *[Mode::Command, Mode::Terminal, Mode::Slurm]
                .get(get("mode")?.parse::<usize>().ok()?)?,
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
            warning: warning
                .and_then(|(signal, to_shell)| signal.parse().ok().zip(to_shell.parse().ok())),
            command: command[1..].to_vec(),
        })
    }
}
