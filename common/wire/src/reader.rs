//! Reads a log's files. The job can write anything into their directory, so nothing there is trusted:
//! not the kind, number, size or content of the files.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use crate::{
    frame::{self, Frame},
    writer::{HEAD_SEGMENTS, SEGMENTS, segment_path, segment_size},
};

/// Opens a file for reading without following a link or blocking on a pipe.
pub type Open = fn(&Path) -> io::Result<File>;

/// A frame's place, remembered so that following a log does not scan its file from the start.
#[derive(Clone, Copy)]
struct Bookmark {
    segment: u64,
    position: u64,
    offset: u64,
}

pub struct Reader {
    folder: PathBuf,
    segment_size: u64,
    open: Open,
    bookmark: Option<Bookmark>,
}

/// The names in a directory that a job can fill.
pub(crate) fn names(directory: &Path) -> io::Result<Vec<String>> {
    let entries = fs::read_dir(directory)?.take(1024);
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

impl Reader {
    pub fn new(folder: PathBuf, limit: u64, open: Open) -> Self {
        Self { folder, segment_size: segment_size(limit), open, bookmark: None }
    }

    /// Encoded frames from `offset` on, at most `most` bytes of them, and whether more are written.
    pub fn read(&mut self, offset: u64, most: usize) -> io::Result<(Vec<u8>, bool)> {
        let segments = self.segments()?;
        let first = segments.iter().rposition(|start| *start <= offset).unwrap_or(0);
        let mut out = Vec::new();
        let mut next = offset;
        for &segment in &segments[first..] {
            let stopped = self.scan(segment, offset, |frame| {
                let Some(frame) = frame.from_offset(next) else { return true };
                let fits = out.is_empty() || out.len() + frame::HEADER + frame.bytes.len() <= most;
                if fits {
                    frame.encode(&mut out);
                    next = frame.end();
                }
                fits
            })?;
            if stopped {
                return Ok((out, true));
            }
        }
        Ok((out, false))
    }

    /// How much the task has written, dropped parts included.
    pub fn end(&mut self) -> io::Result<u64> {
        let Some(&last) = self.segments()?.last() else { return Ok(0) };
        let mut end = last;
        self.scan(last, last, |frame| {
            end = end.max(frame.end());
            true
        })?;
        Ok(end)
    }

    fn segments(&self) -> io::Result<Vec<u64>> {
        let names = names(&self.folder)?;
        let mut starts: Vec<u64> =
            names.iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect();
        starts.sort_unstable();
        starts.dedup();
        if starts.len() > SEGMENTS {
            starts.drain(HEAD_SEGMENTS..starts.len() - (SEGMENTS - HEAD_SEGMENTS));
        }
        Ok(starts)
    }

    /// Hands `take` the frames of one file, from about `offset`. True if `take` stopped it.
    fn scan(
        &mut self,
        segment: u64,
        offset: u64,
        mut take: impl FnMut(Frame<'_>) -> bool,
    ) -> io::Result<bool> {
        let path = segment_path(&self.folder, segment);
        let mut file = match (self.open)(&path) {
            Ok(file) if file.metadata()?.is_file() => file,
            Err(error) if fs::symlink_metadata(&path).is_ok_and(|m| m.is_file()) => {
                return Err(error);
            }
            // Dropped since the listing, or no log file at all.
            _ => return Ok(false),
        };
        let usable = |mark: &Bookmark| mark.segment == segment && mark.offset <= offset;
        let mut position = self.bookmark.filter(usable).map_or(0, |mark| mark.position);
        file.seek(SeekFrom::Start(position))?;
        let mut file = BufReader::new(file.take(self.segment_size.saturating_sub(position)));
        let mut header = [0; frame::HEADER];
        let mut bytes = Vec::new();
        while read_whole(&mut file, &mut header)? {
            let Some((stream, start, length)) = frame::parse_header(&header) else { break };
            bytes.resize(length, 0);
            if !read_whole(&mut file, &mut bytes)? {
                break;
            }
            if start <= offset {
                self.bookmark = Some(Bookmark { segment, position, offset: start });
            }
            if !take(Frame { stream, offset: start, bytes: &bytes }) {
                return Ok(true);
            }
            position += (frame::HEADER + length) as u64;
        }
        Ok(false)
    }
}

/// False where the file ends first, as it does while a frame is being written.
fn read_whole(file: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match file.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        other => other.map(|()| true),
    }
}
