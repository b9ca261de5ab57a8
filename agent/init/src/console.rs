//! The terminal of a shell job. It outlives its clients, and belongs to the last one that attached.

use std::{collections::VecDeque, fs::File, io, sync::Mutex, time::Duration};

use remuda_wire::session::{Message, Size};

use crate::{peer::Peer, system, threads::lock};

const MAX_SCROLLBACK: usize = 64 << 10;
/// A client that reads nothing for this long is detached, so that it cannot block the shell.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Console {
    pub terminal: File,
    screen: Mutex<Screen>,
}

#[derive(Default)]
struct Screen {
    scrollback: VecDeque<u8>,
    /// The number of bytes that the shell has written in all.
    written: u64,
    /// How many of those bytes have been sent to some client.
    shown: u64,
    client: Option<Peer>,
}

/// Overwrites the escape sequences that query a terminal. If they were replayed, the terminal would
/// answer again, and the shell would read the answer as input. NULs keep the offsets unchanged.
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

    /// Adds the shell's output to the scrollback, and sends it to the client, if there is one.
    pub fn show(&self, bytes: &[u8]) {
        let mut screen = lock(&self.screen);
        screen.written += bytes.len() as u64;
        screen.scrollback.extend(bytes);
        let excess = screen.scrollback.len().saturating_sub(MAX_SCROLLBACK);
        screen.scrollback.drain(..excess);
        screen.client.take_if(|client| client.send(&Message::Data(bytes.to_vec())).is_err());
        if screen.client.is_some() {
            screen.shown = screen.written;
        }
    }

    /// Makes this the client, and sends it what it has missed. It has `seen` bytes already.
    pub fn attach(&self, client: &Peer, size: Size, seen: u64) -> io::Result<()> {
        client.set_send_timeout(SEND_TIMEOUT)?;
        let mut screen = lock(&self.screen);
        if let Some(earlier) = screen.client.replace(client.clone()) {
            earlier.end_with(&Message::Refused("another terminal has attached to it".to_owned()));
        }
        let missed = screen.written.saturating_sub(seen).min(screen.scrollback.len() as u64);
        client.send(&Message::Ready(screen.written - missed))?;
        let mut replay: Vec<_> =
            screen.scrollback.range(screen.scrollback.len() - missed as usize..).copied().collect();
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
