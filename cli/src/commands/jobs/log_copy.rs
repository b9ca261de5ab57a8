//! Copies the logs of one task's attempts to this process's stdout and stderr, each byte once.

use std::{io, mem};

use remuda_client::{Client, Error, ResponseBytes, routes};
use remuda_common::{
    api::{
        jobs::JobView,
        logs::{LineStamper, LogFormat, LogQuery},
    },
    base::{error::UserError, ids::JobId},
};
use remuda_wire::frame::{self, Frame, Frames, Stream, gap_notice};

use crate::{
    client::{CopyError, tasks},
    output::write_now,
};

/// Which of a job's logs are copied, and how.
#[derive(Default, Clone, Copy)]
pub struct LogOptions<'a> {
    /// The value of `--task`.
    pub task: Option<&'a str>,
    pub timestamps: bool,
    /// Whether this is the reader that the job waits for.
    pub is_attached: bool,
}

/// The progress of copying one task's log. After an error, the next call goes on where the last stopped.
pub struct LogCopy {
    job: JobId,
    task: u32,
    /// The task's position among the job's tasks.
    pub position: u32,
    /// The attempt that is being copied.
    attempt: u32,
    /// How much of that attempt's output has been copied.
    offset: u64,
    /// An earlier attempt wrote something, so this attempt's first output needs a heading.
    needs_heading: bool,
    /// Why the rest of the previous attempt's log is lost. This is an error only if no attempt follows.
    loss: Option<UserError>,
    /// Starts each line, where several tasks share the output.
    prefix: Option<String>,
    /// The incomplete last lines, which are held back only if there is a prefix.
    partial_stdout: Vec<u8>,
    partial_stderr: Vec<u8>,
    /// One for stdout and one for stderr, if lines get their times.
    stampers: Option<[LineStamper; 2]>,
    is_attached: bool,
    /// How many bytes the logs have lacked so far.
    pub missing_bytes: u64,
}

impl LogCopy {
    /// One copy for each task that `--task` selects.
    pub fn for_tasks<'a>(
        job: &'a JobView,
        options: LogOptions<'a>,
    ) -> Result<impl Iterator<Item = Self> + 'a, UserError> {
        let selector = options.task;
        let are_several = tasks::select(job, selector)?.nth(1).is_some();
        Ok(tasks::select(job, selector)?.map(move |task| Self {
            task: task.id,
            position: task.position,
            prefix: are_several.then(|| format!("[{}.{}] ", task.role, task.index)),
            stampers: options.timestamps.then(Default::default),
            is_attached: options.is_attached,
            ..Self::for_first_task(job.summary.id, 1, 0)
        }))
    }

    /// A copy that starts at an offset in one attempt of a job's first task.
    pub fn for_first_task(job: JobId, attempt: u32, offset: u64) -> Self {
        Self {
            job,
            task: 0,
            position: 0,
            attempt,
            offset,
            needs_heading: false,
            loss: None,
            prefix: None,
            partial_stdout: Vec::new(),
            partial_stderr: Vec::new(),
            stampers: None,
            is_attached: false,
            missing_bytes: 0,
        }
    }

    /// Copies what the task has written by now.
    pub async fn print_so_far(&mut self, client: &Client) -> Result<(), CopyError> {
        self.copy_attempts(client, false, |_| {}).await
    }

    /// Copies until the task has ended for good. `on_data` is called before each piece of the response
    /// is written, with whether that piece has any output.
    pub async fn follow(
        &mut self,
        client: &Client,
        on_data: impl FnMut(bool),
    ) -> Result<(), CopyError> {
        self.copy_attempts(client, true, on_data).await
    }

    async fn copy_attempts(
        &mut self,
        client: &Client,
        follow: bool,
        mut on_data: impl FnMut(bool),
    ) -> Result<(), CopyError> {
        loop {
            let query = LogQuery {
                task: Some(self.task),
                attempt: Some(self.attempt),
                offset: self.offset,
                tail: None,
                follow,
                format: Some(LogFormat::Frames),
                timestamps: self.stampers.is_some(),
                attached: self.is_attached,
            };
            match client.stream(routes::job_log(self.job, &query)).await {
                // There is no such attempt, so the previous one was the last.
                Ok(response) if response.is_no_content() => {
                    return match self.loss.take() {
                        Some(loss) => Err(Error::Gone(loss).into()),
                        None => Ok(()),
                    };
                }
                Ok(response) => {
                    self.report_loss().await?;
                    match self.copy_attempt(response, &mut on_data).await {
                        // A body that breaks off gives no reason. A request for the rest does.
                        Err(CopyError::Cluster(_)) if self.offset > query.offset => continue,
                        copied => copied?,
                    }
                }
                Err(Error::Gone(loss)) => self.loss = Some(loss),
                Err(error) => return Err(error.into()),
            }
            self.needs_heading |= self.offset > 0;
            self.stampers = self.stampers.is_some().then(Default::default);
            self.attempt += 1;
            self.offset = 0;
        }
    }

    async fn report_loss(&mut self) -> io::Result<()> {
        let Some(loss) = self.loss.take() else { return Ok(()) };
        let attempt = self.attempt - 1;
        let note = format!("remuda: attempt {attempt} is not shown whole: {}\n", loss.message);
        self.write(Stream::Stderr, note.as_bytes()).await
    }

    async fn copy_attempt(
        &mut self,
        mut response: ResponseBytes<'_>,
        on_data: &mut impl FnMut(bool),
    ) -> Result<(), CopyError> {
        let mut unread = Vec::new();
        while let Some(chunk) = response.next().await? {
            unread.extend_from_slice(&chunk);
            let mut parser = Frames(&unread);
            let frames: Vec<Frame<'_>> = parser.by_ref().collect();
            let parsed_length = unread.len() - parser.0.len();

            let has_output = frames.iter().any(|frame| !frame.bytes.is_empty());
            on_data(has_output);
            if has_output && mem::take(&mut self.needs_heading) {
                let heading = format!("remuda: attempt {} begins\n", self.attempt);
                self.write(Stream::Stderr, heading.as_bytes()).await?;
            }
            self.write_frames(&frames).await?;
            unread.drain(..parsed_length);
        }
        for stream in [Stream::Stdout, Stream::Stderr] {
            if !self.partial_line(stream).is_empty() {
                self.write(stream, b"\n").await?;
            }
        }
        Ok(())
    }

    /// Writes the part of the frames that is past the offset, with one write for each run of frames.
    async fn write_frames(&mut self, frames: &[Frame<'_>]) -> io::Result<()> {
        for run in frames.chunk_by(|a, b| a.stream == b.stream && a.end() == b.offset) {
            let first = &run[0];
            if first.offset > self.offset {
                self.missing_bytes += first.offset - self.offset;
                let notice = gap_notice(first.offset - self.offset);
                self.write(Stream::Stderr, notice.as_bytes()).await?;
            }
            let mut new_bytes = Vec::new();
            for frame in run.iter().filter_map(|frame| frame.from_offset(self.offset)) {
                match &mut self.stampers {
                    Some([stdout, stderr]) => {
                        let stamper = if frame.stream == Stream::Stdout { stdout } else { stderr };
                        stamper.push(frame.time, frame.bytes, &mut new_bytes);
                    }
                    None => new_bytes.extend_from_slice(frame.bytes),
                }
            }
            self.write(first.stream, &new_bytes).await?;
            self.offset = run.iter().map(Frame::end).fold(self.offset, u64::max);
        }
        Ok(())
    }

    fn partial_line(&mut self, stream: Stream) -> &mut Vec<u8> {
        match stream {
            Stream::Stdout => &mut self.partial_stdout,
            Stream::Stderr => &mut self.partial_stderr,
        }
    }

    async fn write(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let Some(prefix) = self.prefix.clone() else { return write_to(stream, bytes).await };
        let lines = prefixed_lines(&prefix, self.partial_line(stream), bytes);
        write_to(stream, &lines).await
    }
}

async fn write_to(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    match stream {
        Stream::Stdout => write_now(tokio::io::stdout(), bytes).await,
        Stream::Stderr => write_now(tokio::io::stderr(), bytes).await,
    }
}

/// Adds `bytes` to a partial line, and takes out the lines that are complete, each with the prefix.
/// `\r` ends a line too, or a progress bar would never show.
fn prefixed_lines(prefix: &str, partial_line: &mut Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    let mut lines = Vec::new();
    for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
        partial_line.extend(piece);
        if partial_line.len() >= frame::MAX_LENGTH && !piece.ends_with(b"\n") {
            partial_line.push(b'\n');
        }
        if let Some(b'\r' | b'\n') = partial_line.last() {
            lines.extend(prefix.as_bytes());
            lines.append(partial_line);
        }
    }
    lines
}
