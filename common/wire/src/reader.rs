//! Reads the segment files that `writer` makes. The job can write anything into their directory,
//! so the type, number, size and content of the files are all untrusted.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use crate::{
    frame::{self, Frame, Header},
    writer::{HEAD_SEGMENTS, SEGMENTS, segment_path, segment_size},
};

/// The limit on the entries that are read from a directory which the job can fill.
const MAX_FILES: usize = 1024;

/// A function that opens a file for reading without following a link or blocking on a pipe.
pub type Open = fn(&Path) -> io::Result<File>;

/// The place of the last frame that was looked up, so that following a log does not scan its
/// segment from the start each time.
#[derive(Clone, Copy)]
struct Bookmark {
    segment: u64,
    position: u64,
    offset: u64,
}

/// Reads one log, which may still be growing.
pub struct LogReader {
    directory: PathBuf,
    segment_size: u64,
    open: Open,
    bookmark: Option<Bookmark>,
}

/// The names of the first `MAX_FILES` entries of a directory.
pub(crate) fn file_names(directory: &Path) -> io::Result<Vec<String>> {
    let entries = fs::read_dir(directory)?.take(MAX_FILES);
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

impl LogReader {
    pub fn new(directory: PathBuf, limit: u64, open: Open) -> Self {
        Self { directory, segment_size: segment_size(limit), open, bookmark: None }
    }

    /// Returns encoded frames from `offset` on, and whether more frames follow. The frames take at
    /// most `max_bytes`, except that a first frame is always returned whole.
    pub fn read(&mut self, offset: u64, max_bytes: usize) -> io::Result<(Vec<u8>, bool)> {
        let segments = self.segments()?;
        let first = segments.iter().rposition(|start| *start <= offset).unwrap_or(0);
        let mut out = Vec::new();
        let mut next = offset;
        for &segment in &segments[first..] {
            let stopped = self.scan(segment, offset, |frame| {
                let Some(frame) = frame.from_offset(next) else { return true };
                let fits =
                    out.is_empty() || out.len() + frame::HEADER + frame.bytes.len() <= max_bytes;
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

    /// The number of bytes that the task has written, including dropped parts.
    pub fn end(&mut self) -> io::Result<u64> {
        let Some(&last) = self.segments()?.last() else { return Ok(0) };
        let mut end = last;
        self.scan(last, last, |frame| {
            end = end.max(frame.end());
            true
        })?;
        Ok(end)
    }

    /// The first offset of each segment, in order. It lists no more segments than a writer keeps.
    fn segments(&self) -> io::Result<Vec<u64>> {
        let names = file_names(&self.directory)?;
        let mut starts: Vec<u64> =
            names.iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect();
        starts.sort_unstable();
        starts.dedup();
        if starts.len() > SEGMENTS {
            starts.drain(HEAD_SEGMENTS..starts.len() - (SEGMENTS - HEAD_SEGMENTS));
        }
        Ok(starts)
    }

    /// Calls `visit` with the frames of one segment, starting at or before `offset`, until `visit`
    /// returns false. Returns whether `visit` stopped the scan.
    fn scan(
        &mut self,
        segment: u64,
        offset: u64,
        mut visit: impl FnMut(Frame<'_>) -> bool,
    ) -> io::Result<bool> {
        let path = segment_path(&self.directory, segment);
        let mut file = match (self.open)(&path) {
            Ok(file) if file.metadata()?.is_file() => file,
            Err(error) if fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_file()) => {
                return Err(error);
            }
            // The segment has been dropped since the listing, or is not a regular file.
            _ => return Ok(false),
        };
        let usable = |bookmark: &Bookmark| bookmark.segment == segment && bookmark.offset <= offset;
        let mut position = self.bookmark.filter(usable).map_or(0, |bookmark| bookmark.position);
        file.seek(SeekFrom::Start(position))?;
        let mut file = BufReader::new(file.take(self.segment_size.saturating_sub(position)));
        let mut header = [0; frame::HEADER];
        let mut bytes = Vec::new();
        while read_whole(&mut file, &mut header)? {
            let Some(Header { stream, offset: start, length }) = frame::parse_header(&header)
            else {
                break;
            };
            bytes.resize(length, 0);
            if !read_whole(&mut file, &mut bytes)? {
                break;
            }
            if start <= offset {
                self.bookmark = Some(Bookmark { segment, position, offset: start });
            }
            if !visit(Frame { stream, offset: start, bytes: &bytes }) {
                return Ok(true);
            }
            position += (frame::HEADER + length) as u64;
        }
        Ok(false)
    }
}

/// Fills the buffer. Returns false if the file ends first, as it does while a frame is being written.
fn read_whole(file: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match file.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        other => other.map(|()| true),
    }
}
