//! The command's standard input. `remuda run` sends it, and resumes in a new session if one breaks.

use std::{
    fs::File,
    io::{self, Write},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use remuda_wire::session::Message;

use crate::{peer::Peer, threads::lock};

/// The input counts as abandoned when it has had no client for this long.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Stdin {
    /// The client that connected last.
    client: Mutex<Option<Peer>>,
    /// One session holds this from its start to its end, so that bytes stay in order.
    pipe: Mutex<Pipe>,
}

struct Pipe {
    /// `None` once the input has ended.
    file: Option<File>,
    written: u64,
    client_left_at: Instant,
}

impl Stdin {
    pub fn new(file: File) -> Self {
        let pipe = Pipe { file: Some(file), written: 0, client_left_at: Instant::now() };
        Self { client: Mutex::default(), pipe: Mutex::new(pipe) }
    }

    /// Passes on what this client sends, until the input ends or the client has gone.
    pub fn receive(&self, client: &Peer) -> io::Result<()> {
        // The earlier connection may be dead but undetected, and its session still holds the pipe.
        if let Some(earlier) = lock(&self.client).replace(client.clone()) {
            earlier.hang_up();
        }
        let mut pipe = lock(&self.pipe);
        let outcome = pipe.fill_from(client);
        pipe.client_left_at = Instant::now();
        outcome
    }

    /// Waits until the input has had no client for `timeout`. Returns false if the input ends first.
    pub fn wait_until_abandoned(&self, timeout: Duration) -> bool {
        loop {
            thread::sleep(timeout / 10);
            let pipe = lock(&self.pipe);
            if pipe.file.is_none() {
                return false;
            }
            if pipe.client_left_at.elapsed() >= timeout {
                return true;
            }
        }
    }

    pub fn close(&self) {
        lock(&self.pipe).file = None;
    }
}

impl Pipe {
    fn fill_from(&mut self, client: &Peer) -> io::Result<()> {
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

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn an_input_that_is_abandoned_stays_open_until_it_is_closed() {
        let (reader, writer) = io::pipe().unwrap();
        let stdin = Stdin::new(OwnedFd::from(writer).into());
        let timeout = Duration::from_millis(10);
        assert!(stdin.wait_until_abandoned(timeout));
        assert!(lock(&stdin.pipe).file.is_some());
        stdin.close();
        assert_eq!(io::read_to_string(reader).unwrap(), "");
        assert!(!stdin.wait_until_abandoned(timeout));
    }
}
