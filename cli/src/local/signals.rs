//! Ctrl-C and SIGTERM, for commands that have something to finish first.

use std::io;

use futures_util::future::OptionFuture;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals that ask this process to stop.
///
/// Once a signal has been caught, it never ends the process again, and it reaches only the values that
/// exist when it arrives. So a command makes one value before it shows that it is ready, and hands that
/// value on from step to step. A signal between two values would be lost.
pub struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
}

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: None,
        })
    }

    /// Catches SIGHUP too.
    pub fn and_hangup(mut self) -> io::Result<Self> {
        self.hangup = Some(signal(SignalKind::hangup())?);
        Ok(self)
    }

    /// Waits for a signal. One that has arrived since the last call counts.
    pub async fn next(&mut self) {
        let hangup = OptionFuture::from(self.hangup.as_mut().map(Signal::recv));
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            Some(_) = hangup => {}
        }
    }
}
