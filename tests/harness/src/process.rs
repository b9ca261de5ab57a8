//! A child process that dies with its test.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Outcome, eventually, until};

/// A child process whose output goes to files. It is killed when this is dropped.
pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    /// Starts a command, with its output in new files in `directory`.
    pub fn spawn(command: &mut Command, directory: &Path, name: &str) -> Self {
        Self::spawn_reading(command, Stdio::null(), directory, name)
    }

    pub fn spawn_reading(
        command: &mut Command,
        input: Stdio,
        directory: &Path,
        name: &str,
    ) -> Self {
        let stem = directory.join(format!("{name}-{}", uuid::Uuid::new_v4().simple()));
        let stdout = stem.with_extension("out");
        let stderr = stem.with_extension("err");
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        let child = command.stdin(input).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")),
            stdout,
            stderr,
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

    /// Waits until stdout or stderr contains these words.
    #[track_caller]
    pub fn until_output(&mut self, words: &str) {
        until(&format!("a process says {words:?}"), || {
            let ended = self.has_ended();
            let output = self.stderr() + &self.stdout();
            assert!(
                output.contains(words) || !ended,
                "it ended without saying {words:?}:\n{output}"
            );
            output.contains(words)
        });
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    /// Sends SIGKILL, and waits for the process to end.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Like `finish`, for a process that may take longer than the harness's usual timeout.
    pub fn finish_within(&mut self, timeout: Duration) -> Outcome {
        let start = Instant::now();
        while !self.has_ended() {
            assert!(start.elapsed() < timeout, "a process has not ended:\n{}", self.stderr());
            std::thread::sleep(Duration::from_millis(100));
        }
        self.finish()
    }

    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        let status = eventually("a process ends", || self.child.try_wait().unwrap());
        let [stdout_bytes, stderr_bytes] =
            [&self.stdout, &self.stderr].map(|path| fs::read(path).unwrap());
        Outcome {
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
            stdout_bytes,
            stderr_bytes,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
