//! Copies one task's log to this process's own two streams, each byte once.

use std::io;

use remuda_common::{
    api::{JobView, LogFormat, LogQuery},
    ids::JobId,
    mistake::{Mistake, quoted},
};
use remuda_init::frame::{self, Frame, Frames, Stream, gap_notice};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::{client::Client, output};

pub struct LogCopy {
    job: JobId,
    task: u32,
    offset: u64,
    /// Where several tasks share the streams, each line starts with this.
    prefix: Option<String>,
    /// For stdout and stderr, a line that is not whole yet.
    unfinished: [Vec<u8>; 2],
}

impl LogCopy {
    /// `wanted` is `ROLE.INDEX`, a role, or an index.
    pub fn of(job: &JobView, wanted: Option<&str>) -> Result<Vec<Self>, Mistake> {
        let names = job.tasks.iter().map(|task| format!("{}.{}", task.role, task.index));
        let is_wanted = |name: &String| {
            wanted.is_none_or(|it| name == it || name.split('.').any(|part| part == it))
        };
        let tasks: Vec<(u32, String)> =
            (0..).zip(names.clone()).filter(|(_, name)| is_wanted(name)).collect();
        if tasks.is_empty() {
            let fault = format!(
                "job {} has no task {}",
                job.summary.id,
                quoted(wanted.unwrap_or_default())
            );
            return Err(
                Mistake::new(fault).hint(format!("it has {}", output::joined(names.take(8), ", ")))
            );
        }
        let several = tasks.len() > 1;
        let copy = |(task, name)| {
            let prefix = several.then(|| format!("[{name}] "));
            Self { job: job.summary.id, task, offset: 0, prefix, unfinished: Default::default() }
        };
        Ok(tasks.into_iter().map(copy).collect())
    }

    /// Goes on from where it stopped. `on_data` hears of each piece, and whether it has output.
    pub async fn resume(
        &mut self,
        client: &Client,
        follow: bool,
        mut on_data: impl FnMut(bool),
    ) -> anyhow::Result<()> {
        let query = LogQuery {
            task: self.task,
            offset: self.offset,
            follow,
            format: Some(LogFormat::Frames),
        };
        let mut response =
            client.send(client.get(&format!("jobs/{}/log", self.job)).query(&query)).await?;
        let mut pending = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| client.broken(error))? {
            pending.extend(chunk);
            let mut frames = Frames(&pending);
            let whole: Vec<Frame<'_>> = frames.by_ref().collect();
            let used = pending.len() - frames.0.len();
            on_data(whole.iter().any(|frame| !frame.bytes.is_empty()));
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

async fn write_now(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
