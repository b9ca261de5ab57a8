//! The `remuda` command, as one user would type it.

use std::{ffi::OsString, os::unix::process::CommandExt, path::PathBuf, process::Command};

use serde_json::Value;

use crate::{Process, Sandbox, eventually};

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr_bytes: Vec<u8>,
}

impl Outcome {
    /// Its stdout, given that it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Its stderr, given that it failed with this code.
    #[track_caller]
    pub fn fails_with(self, code: i32) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

#[derive(Clone)]
pub struct Cli {
    pub binary: PathBuf,
    pub folder: PathBuf,
    pub env: Vec<(OsString, OsString)>,
    /// The uid and gid to run with.
    pub ids: Option<(u32, u32)>,
    outputs: PathBuf,
}

impl Cli {
    pub(crate) fn new(sandbox: &Sandbox, login: Option<PathBuf>) -> Self {
        let path = std::env::var_os("PATH").unwrap();
        let mut env = vec![("HOME".into(), sandbox.folder("home").into()), ("PATH".into(), path)];
        env.extend(login.map(|file| ("REMUDA_CONFIG".into(), file.into())));
        env.extend(std::env::var_os("DOCKER_HOST").map(|host| ("DOCKER_HOST".into(), host)));
        let (folder, outputs) = (sandbox.folder("shared"), sandbox.folder("outputs"));
        Self { binary: sandbox.binary.clone(), folder, env, ids: None, outputs }
    }

    #[must_use]
    pub fn with_env(&self, name: &str, value: impl Into<OsString>) -> Self {
        let mut cli = self.clone();
        cli.env.push((name.into(), value.into()));
        cli
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).env_clear().envs(self.env.clone()).current_dir(&self.folder);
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

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let flags_end = arguments.iter().position(|word| *word == "--").unwrap_or(arguments.len());
        let arguments = [&arguments[..flags_end], &["--json"], &arguments[flags_end..]].concat();
        serde_json::from_str(&self.call(&arguments).ok()).unwrap()
    }

    /// `remuda VERB FLAGS -- sh -c SCRIPT`, with the flags split at spaces.
    pub fn script(&self, verb: &str, flags: &str, script: &str) -> Process {
        let flags: Vec<&str> = flags.split_whitespace().collect();
        self.spawn(&[&[verb], &flags[..], &["--", "/bin/sh", "-c", script]].concat())
    }

    #[track_caller]
    pub fn run(&self, flags: &str, script: &str) -> Outcome {
        self.script("run", flags, script).finish()
    }

    /// The job's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        self.script("submit", flags, script).finish().ok().trim().to_owned()
    }

    #[track_caller]
    pub fn show(&self, job: &str) -> Value {
        self.json(&["show", job])
    }

    /// Waits until a key of a job holds these words.
    #[track_caller]
    pub fn until_job(&self, job: &str, key: &str, words: &str) -> Value {
        eventually(&format!("job {job}'s {key} has {words:?}"), || {
            let shown = self.show(job);
            let has = shown[key].to_string().contains(words);
            assert!(has || shown["finished_at"].is_null(), "it has ended instead: {shown}");
            has.then_some(shown)
        })
    }

    /// Waits until a key of the first node holds these words.
    #[track_caller]
    pub fn until_node(&self, key: &str, words: &str) -> Value {
        eventually(&format!("the node's {key} has {words:?}"), || {
            Some(self.json(&["nodes"])[0].take())
                .filter(|node| node[key].to_string().contains(words))
        })
    }

    /// Waits until a job has written these words, and so is well under way.
    #[track_caller]
    pub fn until_log(&self, job: &str, words: &str) {
        self.spawn(&["logs", "-f", job]).until_it_says(words);
    }
}
