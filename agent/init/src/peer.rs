//! The other end of a session.

use std::{
    convert::Infallible,
    io::{self, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use remuda_wire::session::{Message, PING_INTERVAL};

use crate::threads::lock;

/// A connection that carries messages. Its clones share it, and may be used from any thread.
#[derive(Clone)]
pub struct Peer {
    /// This may really be a TCP socket, which takes the same system calls.
    socket: Arc<UnixStream>,
    /// Held while a message is written, so that the messages of two threads do not mix.
    send_lock: Arc<Mutex<()>>,
}

impl Peer {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: Arc::new(UnixStream::from(socket.into())), send_lock: Arc::default() }
    }

    /// Sends a message. A failure ends the session, because part of the message may have been sent.
    pub fn send(&self, message: &Message) -> io::Result<()> {
        let _guard = lock(&self.send_lock);
        (&*self.socket).write_all(&message.encode()).inspect_err(|_| self.hang_up())
    }

    pub fn receive(&self) -> io::Result<Message> {
        Message::read(&mut &*self.socket)
    }

    /// Reads and drops messages until the peer closes the connection. To close it with unread
    /// input would reset it, and the peer could lose the last message.
    pub fn drain(&self) {
        while self.receive().is_ok() {}
    }

    pub fn set_send_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_write_timeout(Some(timeout))
    }

    /// Sends a last message. Only the sending side is closed, for the reason given at `drain`.
    pub fn end_with(&self, last: &Message) {
        if self.send(last).is_ok() {
            let _already_closed = self.socket.shutdown(Shutdown::Write);
        }
    }

    pub fn hang_up(&self) {
        let _already_closed = self.socket.shutdown(Shutdown::Both);
    }

    /// Sends pings until every sender of `workers` has been dropped, or the peer has gone.
    pub fn keep_alive(&self, workers: &mpsc::Receiver<Infallible>) {
        while workers.recv_timeout(PING_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            if self.send(&Message::Ping).is_err() {
                return;
            }
        }
    }
}
