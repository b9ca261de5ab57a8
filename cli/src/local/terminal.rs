//! This process's terminal: its mode, its size and its input.

use std::{
    io::{self, IsTerminal, Read, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use remuda_wire::session::{CHUNK_SIZE, Size};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::sync::mpsc;

const ESCAPE: u8 = 0x1b;

/// A feature of the terminal that escape sequences switch on and off.
struct Feature {
    on: &'static [u8],
    off: &'static [u8],
    is_on: AtomicBool,
}

const fn feature(on: &'static [u8], off: &'static [u8]) -> Feature {
    Feature { on, off, is_on: AtomicBool::new(false) }
}

/// The features that full-screen programs use, and that would confuse the user's own shell.
static FEATURES: [Feature; 7] = [
    // The alternate screen
    feature(b"\x1b[?1049h", b"\x1b[?1049l"),
    // A hidden cursor
    feature(b"\x1b[?25l", b"\x1b[?25h"),
    // Mouse reports
    feature(b"\x1b[?1000h", b"\x1b[?1000l"),
    feature(b"\x1b[?1002h", b"\x1b[?1002l"),
    feature(b"\x1b[?1003h", b"\x1b[?1003l"),
    feature(b"\x1b[?1006;1000h", b"\x1b[?1006;1000l"),
    // Bracketed paste
    feature(b"\x1b[?2004h", b"\x1b[?2004l"),
];

/// Records which features a piece of output switches on or off, for [`reset_features`].
pub fn track_features(output: &[u8]) {
    for start in (0..output.len()).filter(|start| output[*start] == ESCAPE) {
        let sequence = &output[start..];
        for feature in &FEATURES {
            if sequence.starts_with(feature.on) {
                feature.is_on.store(true, Ordering::Relaxed);
            } else if sequence.starts_with(feature.off) {
                feature.is_on.store(false, Ordering::Relaxed);
            }
        }
    }
}

/// Switches off the features that a remote program has left on, when its session ends before it does.
pub fn reset_features() {
    let mut stdout = io::stdout();
    let mut sequences = Vec::new();
    for feature in &FEATURES {
        if feature.is_on.swap(false, Ordering::Relaxed) && stdout.is_terminal() {
            sequences.extend_from_slice(feature.off);
        }
    }
    // This fails only on a terminal that has hung up, which nobody looks at.
    drop(stdout.write_all(&sequences).and_then(|()| stdout.flush()));
}

/// A change to the terminal's mode, which is undone on drop. With no terminal, it does nothing.
pub struct Mode {
    original: Option<Termios>,
}

impl Mode {
    fn change(edit: impl FnOnce(&mut Termios)) -> io::Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self { original: None });
        }
        let original = tcgetattr(io::stdin())?;
        let mut changed = original.clone();
        edit(&mut changed);
        tcsetattr(io::stdin(), OptionalActions::Now, &changed)?;
        Ok(Self { original: Some(original) })
    }

    /// In raw mode every key arrives as input, even Ctrl-C.
    pub fn raw() -> io::Result<Self> {
        Self::change(Termios::make_raw)
    }

    pub fn without_echo() -> io::Result<Self> {
        Self::change(|terminal| terminal.local_modes.remove(LocalModes::ECHO))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        if let Some(original) = &self.original {
            // This fails only on a terminal that has hung up, which nobody looks at.
            let _hung_up = tcsetattr(io::stdin(), OptionalActions::Now, original);
        }
    }
}

/// The terminal's size, or a default if there is no terminal or it has no size.
pub fn size() -> Size {
    match tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout())) {
        Ok(window) if window.ws_row > 0 => Size { rows: window.ws_row, columns: window.ws_col },
        _ => Size::DEFAULT,
    }
}

/// Standard input, read on a thread of its own so that no key is lost between sessions. The channel
/// closes at the end of the input, or when the terminal hangs up.
pub fn input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_SIZE];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                return;
            }
        }
    });
    receiver
}
