//! The terminal of a shell. It outlives any client, and the one that attached last has it.

use std::{collections::VecDeque, fs::File, io, sync::Mutex, time::Duration};

use remuda_wire::session::{Message, Size};

use crate::{lock, sessions::Peer, system};

const SCROLLBACK: usize = 64 << 10;
/// A client that takes nothing for so long is detached, so that it cannot hold up the shell.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Console {
    pub terminal: File,
    screen: Mutex<Screen>,
}

#[derive(Default)]
struct Screen {
    recent: VecDeque<u8>,
    written: u64,
    /// How much of that a client has had.
    shown: u64,
    client: Option<Peer>,
}

/// A terminal would answer these again, and the shell take that for typing. NULs keep the offsets.
fn blank_queries(output: &mut [u8]) {
    const QUERIES: [&[u8]; 7] =
        [b"\x1b[6n", b"\x1b[c", b"\x1b[0c", b"\x1b[>c", b"\x1b[>0c", b"\x1b]10;?", b"\x1b]11;?"];
    for start in 0..output.len() {
        if let Some(query) = QUERIES.iter().find(|query| output[start..].starts_with(query)) {
            output[start..start + query.len()].fill(0);
        }
    }
}

impl Console {
    pub fn new(terminal: File) -> Self {
        Self { terminal, screen: Mutex::default() }
    }

    pub fn show(&self, bytes: &[u8]) {
        let mut screen = lock(&self.screen);
        screen.written += bytes.len() as u64;
        screen.recent.extend(bytes);
        let excess = screen.recent.len().saturating_sub(SCROLLBACK);
        screen.recent.drain(..excess);
        screen.client.take_if(|client| client.send(&Message::Data(bytes.to_vec())).is_err());
        if screen.client.is_some() {
            screen.shown = screen.written;
        }
    }

    pub fn attach(&self, client: &Peer, size: Size, seen: u64) -> io::Result<()> {
        client.set_patience(TIMEOUT)?;
        let mut screen = lock(&self.screen);
        if let Some(earlier) = screen.client.replace(client.clone()) {
            earlier.end_with(&Message::Refused("another terminal has attached to it".to_owned()));
        }
        let missed = screen.written.saturating_sub(seen).min(screen.recent.len() as u64);
        client.send(&Message::Ready(screen.written - missed))?;
        let mut replay: Vec<_> =
            screen.recent.range(screen.recent.len() - missed as usize..).copied().collect();
        let repeated = missed.saturating_sub(screen.written - screen.shown);
        blank_queries(&mut replay[..repeated as usize]);
        client.send(&Message::Data(replay))?;
        screen.shown = screen.written;
        // A change of size makes a full-screen program draw itself again.
        system::resize(&self.terminal, Size { rows: size.rows ^ 1, ..size })?;
        system::resize(&self.terminal, size)
    }

    pub fn close(&self, code: i32) {
        if let Some(client) = lock(&self.screen).client.take() {
            client.end_with(&Message::Exit(code as u8));
        }
    }
}
