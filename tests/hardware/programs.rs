//! Runs `remuda`, `nvidia-smi` and other programs in the caller's environment.
//!
//! The environment is kept because it may be what finds the driver, Docker and nats-server.

use std::{
    env, fs,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::NamedTempFile;

const TIMEOUT: Duration = Duration::from_secs(90);

/// The `remuda` in the directory above this test's own, where Cargo and the kit both put it.
pub fn remuda() -> Command {
    let this_test = env::current_exe().unwrap();
    let build_directory = this_test.ancestors().nth(2).unwrap();
    Command::new(build_directory.join("remuda"))
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    wait_until(&format!("{command:?} ends"), || process.has_ended());
    let status = process.child.wait().unwrap();
    assert!(status.success(), "{command:?}: {status}\n{}", process.stderr());
    process.stdout()
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

#[track_caller]
pub fn nvidia_smi(arguments: &[&str]) -> String {
    output(Command::new("nvidia-smi").args(arguments))
}

/// A child process that is killed when this is dropped.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::null());
        command.stdout(stdout.reopen().unwrap());
        command.stderr(stderr.reopen().unwrap());
        match command.spawn() {
            Ok(child) => Self { child, stdout, stderr },
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        wait_until(&format!("a process prints {text:?}"), || {
            let has_ended = self.has_ended();
            let printed = self.stdout() + &self.stderr();
            let is_there = printed.contains(text);
            assert!(is_there || !has_ended, "it ended without printing {text:?}:\n{printed}");
            is_there
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- process {}\n{}", self.id(), self.stderr());
        }
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
