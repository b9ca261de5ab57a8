//! The `remuda` command, as one user would type it.

use std::{
    ffi::OsString, fs, io::Write, os::unix::process::CommandExt, path::PathBuf, process::Command,
    sync::Once,
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
    unistd::sethostname,
};
use serde_json::Value;

use crate::{Process, Sandbox, eventually};

/// The file of the recovery key that tests encrypt backups to, for `restore --key`. `age-keygen` made it.
pub const RECOVERY_KEY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/recovery-key.txt");

/// Keeps children from inheriting ignored signals.
///
/// `nohup` starts the tests with SIGHUP ignored, and `&` in a script does the same for SIGINT and
/// SIGQUIT. An ignored signal stays ignored across `exec`, so a test that sends one would wait for ever.
/// A handler that does nothing has the same effect on this process, and `exec` resets it to the default.
fn give_children_default_signals() {
    extern "C" fn do_nothing(_: std::ffi::c_int) {}
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let handler =
            SigAction::new(SigHandler::Handler(do_nothing), SaFlags::SA_RESTART, SigSet::empty());
        for signal in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
            // SAFETY: the handler does nothing, and any other action that is set was set before.
            #[allow(unsafe_code)]
            unsafe {
                let previous = sigaction(signal, &handler).unwrap();
                if !matches!(previous.handler(), SigHandler::SigIgn) {
                    sigaction(signal, &previous).unwrap();
                }
            }
        }
    });
}

/// How a process ended, and what it printed.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr_bytes: Vec<u8>,
}

impl Outcome {
    /// Asserts success, and returns stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts this exit code, and returns stderr.
    #[track_caller]
    pub fn fails_with(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

/// Runs commands with one user's login, environment and working directory.
#[derive(Clone)]
pub struct Cli {
    pub binary: PathBuf,
    pub directory: PathBuf,
    pub env: Vec<(OsString, OsString)>,
    /// The uid and gid to run with.
    pub ids: Option<(u32, u32)>,
    /// Commands run under another host name, so remuda treats them as outside the cluster.
    is_laptop: bool,
    /// Where the stdout and stderr of commands are kept.
    outputs: PathBuf,
    /// Words that precede the binary in each command, such as `nsenter` and its options.
    pub(crate) wrapper: Vec<OsString>,
}

impl Cli {
    pub(crate) fn new(sandbox: &Sandbox, login: Option<PathBuf>) -> Self {
        let path = sandbox.search_path();
        let mut env =
            vec![("HOME".into(), sandbox.directory("home").into()), ("PATH".into(), path)];
        env.extend(login.map(|file| ("REMUDA_CONFIG".into(), file.into())));
        env.extend(std::env::var_os("DOCKER_HOST").map(|host| ("DOCKER_HOST".into(), host)));
        let directory = sandbox.directory("shared");
        let outputs = sandbox.directory("outputs");
        Self {
            binary: sandbox.binary.clone(),
            directory,
            env,
            ids: None,
            is_laptop: false,
            outputs,
            wrapper: Vec::new(),
        }
    }

    #[must_use]
    pub fn with_env(&self, name: &str, value: impl Into<OsString>) -> Self {
        let mut cli = self.clone();
        cli.env.push((name.into(), value.into()));
        cli
    }

    /// The same user, in a directory that no node has.
    #[must_use]
    pub fn on_laptop(&self, sandbox: &Sandbox) -> Self {
        Self { directory: sandbox.directory("laptop"), is_laptop: true, ..self.clone() }
    }

    /// Writes a file in the working directory.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.join(name))
            .unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    #[track_caller]
    pub fn call_with_input(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Outcome {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(input.as_ref()).unwrap();
        Process::spawn_reading(
            &mut self.command(arguments),
            file.reopen().unwrap().into(),
            &self.outputs,
            "cli",
        )
        .finish()
    }

    /// Has backups encrypted to [`RECOVERY_KEY`].
    #[track_caller]
    pub fn add_recovery_key(&self) {
        self.call_with_input(&["recovery-key", "add", "-"], fs::read(RECOVERY_KEY).unwrap()).ok();
    }

    /// Takes a backup that [`RECOVERY_KEY`] opens.
    #[track_caller]
    pub fn back_up(&self, file: &str) {
        // An earlier release knows no recovery keys. In this one, the backup fails if this has.
        self.call_with_input(&["recovery-key", "add", "-"], fs::read(RECOVERY_KEY).unwrap());
        self.call(&["backup", file]).ok();
    }

    /// Starts another program, with the same environment and working directory.
    pub fn other(&self, program: &str, arguments: &[&str]) -> Process {
        Self { binary: program.into(), ..self.clone() }.spawn(arguments)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        give_children_default_signals();
        let words = [&self.wrapper[..], &[self.binary.clone().into()]].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.args(arguments).env_clear().envs(self.env.clone()).current_dir(&self.directory);
        if self.is_laptop {
            // SAFETY: both are plain system calls.
            #[allow(unsafe_code)]
            unsafe {
                command.pre_exec(|| {
                    Ok(unshare(CloneFlags::CLONE_NEWUTS).and_then(|()| sethostname("laptop"))?)
                })
            };
        }
        if let Some((uid, gid)) = self.ids {
            command.uid(uid).gid(gid);
        }
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.command(arguments), &self.outputs, "cli")
    }

    #[track_caller]
    pub fn call(&self, arguments: &[&str]) -> Outcome {
        self.spawn(arguments).finish()
    }

    /// Runs a command with `--json`, and parses its output.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let flags_end = arguments.iter().position(|word| *word == "--").unwrap_or(arguments.len());
        let arguments = [&arguments[..flags_end], &["--json"], &arguments[flags_end..]].concat();
        serde_json::from_str(&self.call(&arguments).ok()).unwrap()
    }

    /// Starts `remuda VERB FLAGS -- sh -c SCRIPT`, with the flags split at spaces.
    pub fn script(&self, verb: &str, flags: &str, script: &str) -> Process {
        let flags: Vec<&str> = flags.split_whitespace().collect();
        self.spawn(&[&[verb], &flags[..], &["--", "/bin/sh", "-c", script]].concat())
    }

    #[track_caller]
    pub fn run(&self, flags: &str, script: &str) -> Outcome {
        self.script("run", flags, script).finish()
    }

    /// Submits a shell script, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        self.script("submit", flags, script).finish().ok().trim().to_owned()
    }

    #[track_caller]
    pub fn show(&self, job: &str) -> Value {
        self.json(&["show", job])
    }

    /// Waits until a key of a job contains these words.
    #[track_caller]
    pub fn until_job(&self, job: &str, key: &str, words: &str) -> Value {
        eventually(&format!("job {job}'s {key} has {words:?}"), || {
            let shown = self.show(job);
            let matches = shown[key].to_string().contains(words);
            assert!(
                matches || shown["finished_at"].is_null(),
                "the job has ended instead: {shown}"
            );
            matches.then_some(shown)
        })
    }

    /// Waits until a key of the first node contains these words.
    #[track_caller]
    pub fn until_node(&self, key: &str, words: &str) -> Value {
        eventually(&format!("the node's {key} has {words:?}"), || {
            let node = self.json(&["nodes"])[0].take();
            node[key].to_string().contains(words).then_some(node)
        })
    }

    /// Waits until a key of one GPU, by its position in the list, contains these words.
    #[track_caller]
    pub fn until_gpu(&self, position: usize, key: &str, words: &str) -> Value {
        eventually(&format!("GPU {position}'s {key} has {words:?}"), || {
            self.json(&["gpus"])
                .get(position)
                .filter(|gpu| gpu[key].to_string().contains(words))
                .cloned()
        })
    }

    /// Waits until a job's log has these words.
    #[track_caller]
    pub fn until_log(&self, job: &str, words: &str) {
        self.spawn(&["logs", "-f", job]).until_output(words);
    }
}
