//! This process's own terminal.

use std::{
    io::{self, IsTerminal, Read, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use remuda_wire::session::{PIECE, Size};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::sync::mpsc;

/// What a full-screen program may have switched on: the other screen, a hidden cursor, reports of the
/// mouse, and bracketed paste. Each with what switches it off.
const SWITCHES: [[&[u8]; 2]; 7] = [
    [b"\x1b[?1049h", b"\x1b[?1049l"],
    [b"\x1b[?25l", b"\x1b[?25h"],
    [b"\x1b[?1000h", b"\x1b[?1000l"],
    [b"\x1b[?1002h", b"\x1b[?1002l"],
    [b"\x1b[?1003h", b"\x1b[?1003l"],
    [b"\x1b[?1006;1000h", b"\x1b[?1006;1000l"],
    [b"\x1b[?2004h", b"\x1b[?2004l"],
];
static IS_ON: [AtomicBool; SWITCHES.len()] = [const { AtomicBool::new(false) }; SWITCHES.len()];

/// Notes what this output switches, so that leaving can undo it.
pub fn watch(output: &[u8]) {
    for rest in
        (0..output.len()).filter(|start| output[*start] == 0x1b).map(|start| &output[start..])
    {
        for ([on, off], is_on) in SWITCHES.iter().zip(&IS_ON) {
            if rest.starts_with(on) || rest.starts_with(off) {
                is_on.store(rest.starts_with(on), Ordering::Relaxed);
            }
        }
    }
}

/// For when a session ends under a program that is still running.
pub fn switch_back() {
    let on = SWITCHES
        .iter()
        .zip(&IS_ON)
        .filter(|(_, is_on)| is_on.swap(false, Ordering::Relaxed) && io::stdout().is_terminal());
    let undo = on.map(|([_, off], _)| *off).collect::<Vec<_>>().concat();
    let _hung_up = io::stdout().write_all(&undo).and_then(|()| io::stdout().flush());
}

/// Puts the terminal back as it was when it is dropped. With no terminal, it does nothing.
pub struct Mode(Option<Termios>);

impl Mode {
    fn change(edit: impl FnOnce(&mut Termios)) -> io::Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self(None));
        }
        let before = tcgetattr(io::stdin())?;
        let mut after = before.clone();
        edit(&mut after);
        tcsetattr(io::stdin(), OptionalActions::Now, &after)?;
        Ok(Self(Some(before)))
    }

    /// Every key arrives as it is, Ctrl-C too.
    pub fn raw() -> io::Result<Self> {
        Self::change(Termios::make_raw)
    }

    pub fn without_echo() -> io::Result<Self> {
        Self::change(|terminal| terminal.local_modes.remove(LocalModes::ECHO))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        // A terminal that has hung up cannot be put back, and nobody looks at it.
        let _hung_up =
            self.0.as_ref().map(|before| tcsetattr(io::stdin(), OptionalActions::Now, before));
    }
}

pub fn size() -> Size {
    let window = tcgetwinsize(io::stdin())
        .or_else(|_| tcgetwinsize(io::stdout()))
        .ok()
        .filter(|window| window.ws_row > 0);
    window.map_or(Size::USUAL, |window| Size { rows: window.ws_row, columns: window.ws_col })
}

/// Standard input, read on a thread of its own so that no key is lost between sessions.
pub fn input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut piece = vec![0; PIECE];
        while let Ok(length @ 1..) = io::stdin().read(&mut piece)
            && sender.blocking_send(piece[..length].to_vec()).is_ok()
        {}
    });
    receiver
}
