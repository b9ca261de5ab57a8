//! Writes a log as segments, which are files named after their first offset.
//!
//! The segments are a buffer of limited size. The agent deletes those that the coordinator has
//! stored. When the buffer is full, the caller either waits for that, or has a segment dropped from
//! the middle.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use crate::frame::{self, Frame, Stream};

pub(crate) const SEGMENTS: usize = 8;
/// The number of segments at the start of a full buffer that are never dropped.
const HEAD_SEGMENTS: usize = SEGMENTS / 2;
/// Segments get smaller on a disk that is filling up, but no smaller than this.
const MIN_SEGMENT_ON_FULL_DISK: u64 = 64 * 1024;
/// How far [`Fill::PastLimit`] lets a segment grow past its size.
const OVERFLOW: u64 = 4 << 20;

/// A function that says how many bytes a log in this directory may take of its disk.
pub type DiskShare = fn(&Path) -> u64;

/// How far a write may fill the buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fill {
    ToLimit,
    /// For the last output of a task, which should not have to wait.
    PastLimit,
}

/// Why a write has not been made.
#[derive(Debug)]
pub enum Refusal {
    /// The buffer is full, and has been for this long.
    Full(Duration),
    Failed(io::Error),
}

pub(crate) fn segment_path(directory: &Path, offset: u64) -> PathBuf {
    directory.join(format!("{offset}.log"))
}

fn segment_size(limit: u64) -> u64 {
    (limit / SEGMENTS as u64).max(1024)
}

/// The most that a writer with this limit puts into one segment.
pub(crate) fn max_segment_length(limit: u64) -> u64 {
    segment_size(limit) + OVERFLOW + frame::MAX_ENCODED as u64
}

fn now() -> Option<u64> {
    SystemTime::UNIX_EPOCH.elapsed().ok()?.as_millis().try_into().ok()
}

/// Adds bytes on stderr to a log whose writer has gone. They go into a new segment, so that no link
/// that the job has planted is followed.
pub fn append_to_closed_log(directory: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let time = now();
    let mut frames = Vec::new();
    for (offset, bytes) in
        (offset..).step_by(frame::MAX_LENGTH).zip(bytes.chunks(frame::MAX_LENGTH))
    {
        Frame { stream: Stream::Stderr, offset, time, bytes }.encode(&mut frames);
    }
    File::create_new(segment_path(directory, offset))?.write_all(&frames)
}

/// Writes one task's log.
pub struct Writer {
    directory: PathBuf,
    limit: u64,
    disk_share: DiskShare,
    /// The first offset of each segment, oldest first.
    segments: VecDeque<u64>,
    /// The last segment, unless a write to it has failed. A torn frame must be its file's last.
    current: Option<File>,
    /// The bytes that whole frames take up in the last segment.
    filled: u64,
    /// The last segment is complete once it has this many bytes.
    segment_size: u64,
    /// When the buffer was first found full, unless the agent has made room since.
    full_since: Option<Instant>,
    offset: u64,
    buffer: Vec<u8>,
}

impl Writer {
    pub fn new(directory: PathBuf, limit: u64, disk_share: DiskShare) -> Self {
        Self {
            directory,
            limit,
            disk_share,
            segments: VecDeque::new(),
            current: None,
            filled: 0,
            segment_size: 0,
            full_since: None,
            offset: 0,
            buffer: Vec::new(),
        }
    }

    /// Writes at most [`frame::MAX_LENGTH`] bytes as one frame, unless something would be lost.
    pub fn try_write(&mut self, stream: Stream, bytes: &[u8], fill: Fill) -> Result<(), Refusal> {
        let overflow = if fill == Fill::PastLimit { OVERFLOW } else { 0 };
        if self.current.is_none() || self.filled >= self.segment_size + overflow {
            if self.is_full() {
                let since = self.full_since.get_or_insert_with(Instant::now);
                return Err(Refusal::Full(since.elapsed()));
            }
            self.full_since = None;
            self.begin_segment().map_err(Refusal::Failed)?;
        }
        self.append(stream, bytes).map_err(Refusal::Failed)
    }

    /// Never fails. A full buffer drops a segment from its middle, and what cannot be written is
    /// left out. Either way the offsets get a gap, which every reader reports.
    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        for chunk in bytes.chunks(frame::MAX_LENGTH) {
            let written = match self.try_write(stream, chunk, Fill::ToLimit) {
                Ok(()) => Ok(()),
                Err(Refusal::Full(_)) => {
                    self.begin_segment().and_then(|()| self.append(stream, chunk))
                }
                Err(Refusal::Failed(error)) => Err(error),
            };
            if written.is_err() {
                self.offset += chunk.len() as u64;
                // The new segment's name records the gap. If it cannot be made, the next one's does.
                let _tried_again_by_the_next_write = self.begin_segment();
            }
        }
    }

    /// Whether one more segment would be too many, even without those that the agent has deleted.
    fn is_full(&mut self) -> bool {
        while self.segments.len() > 1
            && segment_path(&self.directory, self.segments[0]).symlink_metadata().is_err()
        {
            self.segments.pop_front();
        }
        self.segments.len() >= SEGMENTS && self.filled > 0
    }

    fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.current.take().ok_or(io::ErrorKind::NotFound)?;
        self.buffer.clear();
        Frame { stream, offset: self.offset, time: now(), bytes }.encode(&mut self.buffer);
        file.write_all(&self.buffer)?;
        self.current = Some(file);
        self.filled += self.buffer.len() as u64;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn begin_segment(&mut self) -> io::Result<()> {
        let dropped = match self.segments.len() {
            // A segment with no whole frame is replaced.
            _ if self.filled == 0 => self.segments.pop_back(),
            SEGMENTS => self.segments.remove(HEAD_SEGMENTS),
            _ => None,
        };
        self.current = None;
        self.filled = 0;
        self.segments.push_back(self.offset);
        if let Some(offset) = dropped
            && let Err(error) = fs::remove_file(segment_path(&self.directory, offset))
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        let by_disk = (self.disk_share)(&self.directory) / SEGMENTS as u64;
        self.segment_size = segment_size(self.limit).min(by_disk.max(MIN_SEGMENT_ON_FULL_DISK));
        self.current = Some(File::create(segment_path(&self.directory, self.offset))?);
        Ok(())
    }
}
