//! Writes a log as segments, which are files named after their first offset. When the log reaches
//! its limit, a segment is dropped from the middle, so the start and the end are always kept.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::frame::{self, Frame, Stream};

pub(crate) const SEGMENTS: usize = 8;
/// The number of segments at the start of a log that are never dropped.
pub(crate) const HEAD_SEGMENTS: usize = SEGMENTS / 2;

pub(crate) fn segment_path(directory: &Path, offset: u64) -> PathBuf {
    directory.join(format!("{offset}.log"))
}

pub(crate) fn segment_size(limit: u64) -> u64 {
    (limit / SEGMENTS as u64).max(1024)
}

/// Adds bytes on stderr to a log whose writer has gone. They go into a new segment, so that no link
/// that the job has planted is followed.
pub fn append_to_closed_log(directory: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut frame = Vec::new();
    Frame { stream: Stream::Stderr, offset, bytes }.encode(&mut frame);
    File::create_new(segment_path(directory, offset))?.write_all(&frame)
}

/// Writes one task's log.
pub struct Writer {
    directory: PathBuf,
    segment_size: u64,
    /// The first offset of each segment, oldest first.
    segments: VecDeque<u64>,
    current: Option<File>,
    /// The bytes that whole frames take up in the last segment.
    filled: u64,
    offset: u64,
    buffer: Vec<u8>,
}

impl Writer {
    pub fn new(directory: PathBuf, limit: u64) -> Self {
        Self {
            directory,
            segment_size: segment_size(limit),
            segments: VecDeque::new(),
            current: None,
            filled: 0,
            offset: 0,
            buffer: Vec::new(),
        }
    }

    /// Never fails, because a log must not stop a job. What cannot be written becomes a gap in
    /// the offsets, which every reader reports.
    pub fn write(&mut self, stream: Stream, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.current.is_none() || self.room() == 0 {
                self.current = self.begin_segment().ok();
            }
            let (chunk, rest) = bytes.split_at(bytes.len().min(self.room().max(1)));
            self.buffer.clear();
            Frame { stream, offset: self.offset, bytes: chunk }.encode(&mut self.buffer);
            self.offset += chunk.len() as u64;
            bytes = rest;
            if self.current.as_mut().is_some_and(|file| file.write_all(&self.buffer).is_ok()) {
                self.filled += self.buffer.len() as u64;
            } else {
                // A torn frame must be its file's last. The new file's name records the gap.
                self.offset += bytes.len() as u64;
                self.current = self.begin_segment().ok();
                return;
            }
        }
    }

    /// How many bytes the next frame can hold.
    fn room(&self) -> usize {
        let room = self.segment_size.saturating_sub(self.filled + frame::HEADER as u64);
        room.min(frame::MAX_LENGTH as u64) as usize
    }

    fn begin_segment(&mut self) -> io::Result<File> {
        let dropped = match self.segments.len() {
            // A segment with no whole frame is replaced.
            _ if self.filled == 0 => self.segments.pop_back(),
            SEGMENTS => self.segments.remove(HEAD_SEGMENTS),
            _ => None,
        };
        self.filled = 0;
        self.segments.push_back(self.offset);
        if let Some(offset) = dropped
            && let Err(error) = fs::remove_file(segment_path(&self.directory, offset))
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        File::create(segment_path(&self.directory, self.offset))
    }
}
