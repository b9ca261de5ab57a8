//! Copies the logs of one task's attempts to this process's own two streams, each byte once.

use std::io;

use remuda_common::{
    api::{
        jobs::JobView,
        logs::{LogFormat, LogQuery},
    },
    base::{error::UserError, ids::JobId},
};
use remuda_wire::frame::{self, Frame, Frames, Stream, gap_notice};
use reqwest::{Response, StatusCode};

use crate::{
    client::{Client, Error, tasks},
    output::write_now,
};

pub struct LogCopy {
    job: JobId,
    task: u32,
    /// The one being copied, and how far.
    attempt: u32,
    offset: u64,
    /// An earlier attempt has written something.
    follows_output: bool,
    /// Why the last attempt's log has broken off. It is the job's error only if no other attempt follows.
    lost: Option<UserError>,
    /// Where several tasks share the streams, each line starts with this.
    prefix: Option<String>,
    /// For stdout and stderr, a line that is not whole yet.
    unfinished: [Vec<u8>; 2],
}

impl LogCopy {
    /// Each comes with its task's position in the job.
    pub fn of<'a>(
        job: &'a JobView,
        wanted: Option<&'a str>,
    ) -> Result<impl Iterator<Item = (u32, Self)> + 'a, UserError> {
        let several = tasks::named(job, wanted)?.nth(1).is_some();
        Ok(tasks::named(job, wanted)?.map(move |task| {
            let prefix = several.then(|| format!("[{}.{}] ", task.role, task.index));
            (
                task.position,
                Self { task: task.id, prefix, ..Self::of_first_task(job.summary.id, 1, 0) },
            )
        }))
    }

    pub fn of_first_task(job: JobId, attempt: u32, offset: u64) -> Self {
        Self {
            job,
            task: 0,
            attempt,
            offset,
            follows_output: false,
            lost: None,
            prefix: None,
            unfinished: Default::default(),
        }
    }

    /// Goes on from where it stopped. `on_data` hears of each piece, and whether it has output.
    pub async fn resume(
        &mut self,
        client: &Client,
        follow: bool,
        mut on_data: impl FnMut(bool),
    ) -> anyhow::Result<()> {
        loop {
            let query = LogQuery {
                task: Some(self.task),
                attempt: Some(self.attempt),
                offset: self.offset,
                tail: None,
                follow,
                format: Some(LogFormat::Frames),
            };
            let request = client.get(&format!("jobs/{}/log", self.job)).query(&query);
            match (client.send(request).await, self.lost.take()) {
                (Ok(response), lost) if response.status() == StatusCode::NO_CONTENT => {
                    return lost.map_or(Ok(()), |lost| Err(Error::Gone(lost).into()));
                }
                (Ok(response), lost) => {
                    if let Some(lost) = lost {
                        let note = format!(
                            "remuda: attempt {} is not shown whole: {}\n",
                            self.attempt - 1,
                            lost.message
                        );
                        self.emit(Stream::Stderr, note.as_bytes()).await?;
                    }
                    self.copy(client, response, &mut on_data).await?;
                }
                (Err(Error::Gone(lost)), _) => self.lost = Some(lost),
                (Err(error), lost) => {
                    self.lost = lost;
                    return Err(error.into());
                }
            }
            self.follows_output |= self.offset > 0;
            self.attempt = self.attempt + 1;
            self.offset = 0;
        }
    }

    async fn copy(
        &mut self,
        client: &Client,
        mut response: Response,
        on_data: &mut impl FnMut(bool),
    ) -> anyhow::Result<()> {
        let mut pending = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| client.broken(error))? {
            pending.extend(chunk);
            let mut frames = Frames(&pending);
            let whole: Vec<Frame<'_>> = frames.by_ref().collect();
            let used = pending.len() - frames.0.len();
            let has_output = whole.iter().any(|frame| !frame.bytes.is_empty());
            on_data(has_output);
            if has_output && std::mem::take(&mut self.follows_output) {
                self.emit(
                    Stream::Stderr,
                    format!("remuda: attempt {} begins\n", self.attempt).as_bytes(),
                )
                .await?;
            }
            self.write(&whole).await?;
            pending.drain(..used);
        }
        for (stream, rest) in [Stream::Stdout, Stream::Stderr]
            .into_iter()
            .zip(self.unfinished.each_ref().map(Vec::len))
        {
            if rest > 0 {
                self.emit(stream, b"\n").await?;
            }
        }
        Ok(())
    }

    async fn write(&mut self, frames: &[Frame<'_>]) -> io::Result<()> {
        for run in frames.chunk_by(|a, b| a.stream == b.stream && a.end() == b.offset) {
            if run[0].offset > self.offset {
                self.emit(Stream::Stderr, gap_notice(run[0].offset - self.offset).as_bytes())
                    .await?;
            }
            let new = run.iter().filter_map(|frame| frame.from_offset(self.offset));
            self.emit(run[0].stream, &new.map(|frame| frame.bytes).collect::<Vec<_>>().concat())
                .await?;
            self.offset = run.iter().map(Frame::end).fold(self.offset, u64::max);
        }
        Ok(())
    }

    async fn emit(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let lines = self.prefix.as_ref().map(|prefix| {
            whole_lines(prefix, &mut self.unfinished[usize::from(stream == Stream::Stderr)], bytes)
        });
        match (stream, lines.as_deref().unwrap_or(bytes)) {
            (_, []) => Ok(()),
            (Stream::Stdout, bytes) => write_now(tokio::io::stdout(), bytes).await,
            (Stream::Stderr, bytes) => write_now(tokio::io::stderr(), bytes).await,
        }
    }
}

/// A progress bar's `\r` ends a line too, or it would never show.
fn whole_lines(prefix: &str, unfinished: &mut Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    let mut lines = Vec::new();
    for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
        unfinished.extend(piece);
        if unfinished.len() >= frame::LONGEST && !piece.ends_with(b"\n") {
            unfinished.push(b'\n');
        }
        if let Some(b'\r' | b'\n') = unfinished.last() {
            lines.extend(prefix.as_bytes());
            lines.append(unfinished);
        }
    }
    lines
}
