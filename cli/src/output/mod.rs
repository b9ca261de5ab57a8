//! Printing. Data goes to stdout, and messages go to stderr.

mod tables;

use std::{
    fmt::Display,
    io::{self, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub use remuda_common::base::text::{joined, or_dash, percent};
use remuda_common::base::units::Bytes;
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};

pub use self::tables::{columns, fields, table};

// The `--json` flag. A doc comment here would become the help of any command that has none.
#[derive(Default, clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `data` as JSON, or else the text that `to_text` makes of it.
    pub fn print<T: Serialize + ?Sized>(
        self,
        data: &T,
        to_text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        print(if self.json { serde_json::to_string_pretty(data)? } else { to_text(data) })
    }
}

/// Prints a line to stdout. Unlike `println!`, this does not panic on a closed pipe.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

pub fn to_stderr(text: impl Display) {
    // If stderr is closed, there is nowhere to report that.
    drop(writeln!(io::stderr().lock(), "{text}"));
}

/// Prints a message from remuda itself, marked so that it stands out among a job's output.
pub fn note(text: impl Display) {
    to_stderr(format_args!("remuda: {text}"));
}

pub fn notes(texts: impl IntoIterator<Item = impl Display>) {
    for text in texts {
        note(text);
    }
}

/// The errors of a command that goes on after a failure. The last one becomes the command's own error,
/// and each earlier one is printed when the next arrives.
pub struct LastError<E>(Option<E>);

impl<E> Default for LastError<E> {
    fn default() -> Self {
        Self(None)
    }
}

impl<E: Display> LastError<E> {
    pub fn push(&mut self, error: E) {
        if let Some(earlier) = self.0.replace(error) {
            note(earlier);
        }
    }

    pub fn into_result(self) -> Result<(), E> {
        self.0.map_or(Ok(()), Err)
    }
}

/// A progress bar for an upload or a download. It shows only on a terminal.
pub fn transfer_bar(label: String, total: Bytes) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}",
    )?;
    Ok(ProgressBar::new(total.0)
        .with_style(style)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear))
}

/// Writes and flushes.
pub async fn write_now(mut writer: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    writer.write_all(bytes).await?;
    writer.flush().await
}
