//! Connects this process's keyboard and screen to a session, for `shell`, `attach` and `exec`.

use std::{future::pending, io, time::Duration};

use futures_util::future::OptionFuture;
use remuda_wire::session::Message;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    time::sleep,
};

use crate::{
    client::{
        CopyError,
        session::{Incoming, Outgoing},
    },
    local::terminal,
    output::write_now,
};

/// Ctrl-].
const DETACH_KEY: u8 = 0x1d;
const SIGINT: u8 = 2;
/// A program may miss a Ctrl-D, so the end of the input is sent again at this interval.
const REPEAT_END_EVERY: Duration = Duration::from_secs(1);

/// What the user types. One keyboard lasts from one session to the next, so that no key is lost.
pub struct Keyboard {
    input: mpsc::Receiver<Vec<u8>>,
    has_ended: bool,
    /// Whether Ctrl-] detaches, or is sent like any other key.
    can_detach: bool,
    /// What to send when the input has ended.
    end_message: Option<Message>,
}

impl Keyboard {
    pub fn new(can_detach: bool, end_message: Option<Message>) -> Self {
        Self { input: terminal::input(), has_ended: false, can_detach, end_message }
    }

    /// Sends keys and window sizes to a session, and SIGINT for each of `interrupts`.
    ///
    /// This returns only when the user detaches. If the session breaks, its reader reports that.
    pub async fn send_to(
        &mut self,
        mut outgoing: Outgoing,
        mut interrupts: Option<Signal>,
    ) -> io::Result<()> {
        let mut resizes = signal(SignalKind::window_change())?;
        loop {
            let interrupt = OptionFuture::from(interrupts.as_mut().map(Signal::recv));
            let message = tokio::select! {
                typed = self.input.recv(), if !self.has_ended => match typed {
                    Some(keys) if self.can_detach && keys.contains(&DETACH_KEY) => {
                        let before = keys.into_iter().take_while(|key| *key != DETACH_KEY).collect();
                        // The user detaches whether or not these last keys get through.
                        drop(outgoing.send(&Message::Data(before)).await);
                        return Ok(());
                    }
                    Some(keys) => Some(Message::Data(keys)),
                    None => {
                        self.has_ended = true;
                        self.end_message.clone()
                    }
                },
                () = sleep(REPEAT_END_EVERY), if self.has_ended => self.end_message.clone(),
                _ = resizes.recv() => Some(Message::Resize(terminal::size())),
                Some(_) = interrupt => Some(Message::Signal(SIGINT)),
            };
            if let Some(message) = message
                && outgoing.send(&message).await.is_err()
            {
                return pending().await;
            }
        }
    }
}

/// Prints a session's output until its process ends, and gives the process's exit code. `offset` counts
/// the bytes that have gone to stdout.
pub async fn print_output(mut incoming: Incoming, offset: &mut u64) -> Result<u8, CopyError> {
    loop {
        match incoming.next().await? {
            Message::Data(bytes) => {
                write_now(tokio::io::stdout(), &bytes).await?;
                *offset += bytes.len() as u64;
                terminal::track_features(&bytes);
            }
            Message::Errors(bytes) => write_now(tokio::io::stderr(), &bytes).await?,
            Message::Exit(code) => return Ok(code),
            _ => {}
        }
    }
}
