//! The command's standard input, which `remuda run` sends through one session after another.

use std::{
    fs::File,
    io::{self, Write},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use remuda_init::session::Message;

use crate::{lock, sessions::Peer};

/// With no client for so long, the input ends. The command might otherwise hold its GPUs for ever.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Stdin {
    /// The client that came last.
    client: Mutex<Option<Peer>>,
    /// One session holds this from its start to its end, so that bytes stay in order.
    pipe: Mutex<Pipe>,
}

struct Pipe {
    /// None once the input has ended.
    file: Option<File>,
    written: u64,
    client_left_at: Instant,
    has_timed_out: bool,
}

impl Stdin {
    pub fn new(file: File) -> Self {
        let pipe = Pipe {
            file: Some(file),
            written: 0,
            client_left_at: Instant::now(),
            has_timed_out: false,
        };
        Self { client: Mutex::default(), pipe: Mutex::new(pipe) }
    }

    /// Passes on what this client sends, until the input ends or the client has gone.
    pub fn receive(&self, client: &Peer) -> io::Result<()> {
        // The earlier connection may be dead without anyone having noticed.
        if let Some(earlier) = lock(&self.client).replace(client.clone()) {
            earlier.hang_up();
        }
        let mut pipe = lock(&self.pipe);
        let outcome = pipe.fill_from(client);
        pipe.client_left_at = Instant::now();
        outcome
    }

    /// Returns when the input has ended. True if it was cut short, because its client stayed away.
    pub fn end_when_abandoned(&self) -> bool {
        loop {
            thread::sleep(CLIENT_TIMEOUT / 10);
            let mut pipe = lock(&self.pipe);
            if pipe.file.is_none() {
                return false;
            }
            if pipe.client_left_at.elapsed() >= CLIENT_TIMEOUT {
                pipe.file = None;
                pipe.has_timed_out = true;
                return pipe.written > 0;
            }
        }
    }
}

impl Pipe {
    fn fill_from(&mut self, client: &Peer) -> io::Result<()> {
        if self.has_timed_out {
            let why = "the task's input was closed, after 10 minutes with no connection";
            return client.send(&Message::Refused(why.to_owned()));
        }
        client.send(&Message::Ready(self.written))?;
        while let Some(file) = &mut self.file {
            match client.receive()? {
                Message::Data(bytes) => match file.write_all(&bytes) {
                    Ok(()) => self.written += bytes.len() as u64,
                    // The command has closed its end, as `head` does.
                    Err(_) => self.file = None,
                },
                Message::Eof => self.file = None,
                _ => {}
            }
        }
        client.send(&Message::Eof)
    }
}
