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

pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    /// Its output goes to new files in `folder`.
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
        Self { child: child.unwrap_or_else(|e| panic!("cannot start {name}: {e}")), stdout, stderr }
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

    #[track_caller]
    pub fn until_it_says(&mut self, words: &str) {
        until(&format!("a process says {words:?}"), || {
            let ended = self.has_ended();
            let said = self.stderr() + &self.stdout();
            assert!(said.contains(words) || !ended, "it ended without saying {words:?}:\n{said}");
            said.contains(words)
        });
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// For what may take longer than any test should wait.
    pub fn finish_within(&mut self, patience: Duration) -> Outcome {
        let start = Instant::now();
        while !self.has_ended() {
            assert!(start.elapsed() < patience, "a process has not ended:\n{}", self.stderr());
            std::thread::sleep(Duration::from_millis(100));
        }
        self.finish()
    }

    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        let status = eventually("a process ends", || self.child.try_wait().unwrap());
        let [stdout_bytes, stderr_bytes] =
            [&self.stdout, &self.stderr].map(|f| fs::read(f).unwrap());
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
