//! Writes a log as files named for their first offset. Past the limit, it drops middle files.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::frame::{self, Frame, Stream};

pub(crate) const SEGMENTS: usize = 8;
pub(crate) const HEAD_SEGMENTS: usize = SEGMENTS / 2;

pub(crate) fn segment_path(directory: &Path, offset: u64) -> PathBuf {
    directory.join(format!("{offset}.log"))
}

pub(crate) fn segment_size(limit: u64) -> u64 {
    (limit / SEGMENTS as u64).max(1024)
}

/// On stderr, in a file of their own, at the end of a log that is closed. No link is followed.
pub fn add_last_words(directory: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut frame = Vec::new();
    Frame { stream: Stream::Stderr, offset, bytes }.encode(&mut frame);
    File::create_new(segment_path(directory, offset))?.write_all(&frame)
}

pub struct Writer {
    folder: PathBuf,
    segment_size: u64,
    /// First offsets, oldest first.
    segments: VecDeque<u64>,
    current: Option<File>,
    /// Bytes of whole frames in the last segment.
    filled: u64,
    offset: u64,
    buffer: Vec<u8>,
}

impl Writer {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self {
            folder,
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
            let (now, later) = bytes.split_at(bytes.len().min(self.room().max(1)));
            self.buffer.clear();
            Frame { stream, offset: self.offset, bytes: now }.encode(&mut self.buffer);
            self.offset += now.len() as u64;
            bytes = later;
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

    fn room(&self) -> usize {
        let room = self.segment_size.saturating_sub(self.filled + frame::HEADER as u64);
        room.min(frame::LONGEST as u64) as usize
    }

    fn begin_segment(&mut self) -> io::Result<File> {
        let spare = match self.segments.len() {
            _ if self.filled == 0 => self.segments.pop_back(),
            SEGMENTS => self.segments.remove(HEAD_SEGMENTS),
            _ => None,
        };
        self.filled = 0;
        self.segments.push_back(self.offset);
        if let Some(offset) = spare {
            fs::remove_file(segment_path(&self.folder, offset))
                .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })?;
        }
        File::create(segment_path(&self.folder, self.offset))
    }
}
