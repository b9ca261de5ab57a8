//! Runs a command on a pseudo-terminal, as if a person typed into it.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    pty::openpty,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::{eventually, until};

/// A command on a pseudo-terminal. The command is killed when this is dropped.
pub struct Terminal {
    child: Child,
    keyboard: File,
    /// The output that `expect` has not consumed yet.
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let pty = openpty(None, None).unwrap();
        for end in [&pty.master, &pty.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        let slave = || pty.slave.try_clone().unwrap();
        command.stdin(slave()).stdout(slave()).stderr(slave()).process_group(0);
        let keyboard = File::from(pty.master);
        let screen = Arc::<Mutex<String>>::default();
        let mut display = keyboard.try_clone().unwrap();
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut buffer) {
                *shown.lock().unwrap() += &String::from_utf8_lossy(&buffer[..length]);
            }
        });
        Self { child: command.spawn().unwrap(), keyboard, screen }
    }

    pub fn type_in(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the output contains these words, and consumes it up to their end.
    #[track_caller]
    pub fn expect(&self, words: &str) {
        until(&format!("the terminal shows {words:?}"), || {
            let mut screen = self.screen.lock().unwrap();
            let Some(start) = screen.find(words) else { return false };
            screen.drain(..start + words.len());
            true
        });
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.keyboard).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(
            &self.keyboard,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
        self.signal(Signal::SIGWINCH);
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(&mut self) -> Option<i32> {
        eventually("the command on the terminal ends", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the terminal\n{}", self.screen.lock().unwrap());
        }
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
