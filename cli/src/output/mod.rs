//! Data goes to stdout, and everything else to stderr.

use std::{
    fmt::Display,
    io::{self, Write},
};

use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub use remuda_common::base::text::{joined, or_dash, percent};
use remuda_common::base::{error::excerpt, units::Bytes};
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};

#[derive(Default, clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print<T: Serialize>(
        self,
        data: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        print(if self.json { serde_json::to_string_pretty(data)? } else { for_people(data) })
    }
}

pub fn print(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

pub fn to_stderr(text: impl Display) {
    // With stderr gone there is nowhere to say so.
    drop(writeln!(io::stderr().lock(), "{text}"));
}

pub fn note(text: impl Display) {
    to_stderr(format_args!("remuda: {text}"));
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Cells hold other people's text, so control characters are taken out.
pub fn columns(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    table.add_rows(rows.map(|row| row.into_iter().map(|cell| excerpt(&cell, 2000))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns([header.map(str::to_owned)].into_iter().chain(rows).map(Vec::from))
}

/// Labels on the left and values on the right.
pub fn fields<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    columns(rows.into_iter().map(|(label, value)| vec![label.to_owned(), value]))
}

/// It shows only on a terminal.
pub fn transfer_bar(what: String, total: Bytes) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}",
    )?;
    Ok(ProgressBar::new(total.0)
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear))
}

pub async fn write_now(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
