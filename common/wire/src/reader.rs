//! Reads the segment files that `writer` makes. The job can write anything into their directory,
//! so the type, number, size and content of the files are all untrusted.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use crate::{
    frame::{self, Frame, Frames},
    writer::{SEGMENTS, max_segment_length, segment_path},
};

/// The limit on the entries that are read from a directory which the job can fill.
const MAX_FILES: usize = 1024;
/// The limit on the segments that are read: the writer's, and those that the agent adds afterwards.
const MAX_SEGMENTS: usize = 2 * SEGMENTS;
/// The last segments stay on the node even when they are stored. They serve a reader whose
/// connection has broken, and a cluster that is restored from an earlier backup.
const SEGMENTS_NOT_TRIMMED: usize = 3;
/// The distance between two bookmarks in a segment.
const BOOKMARK_SPACING: u64 = 64 * 1024;

/// A function that opens a file for reading without following a link or blocking on a pipe.
pub type Open = fn(&Path) -> io::Result<File>;

/// The place of a frame in its segment, so that a read does not scan the segment from its start.
#[derive(Clone, Copy)]
struct Bookmark {
    position: u64,
    offset: u64,
}

/// Reads one log, which may still be growing.
pub struct LogReader {
    directory: PathBuf,
    max_segment_length: u64,
    open: Open,
    /// The bookmarks of each segment, in order.
    bookmarks: BTreeMap<u64, Vec<Bookmark>>,
}

/// The names of the first `MAX_FILES` entries of a directory.
pub(crate) fn file_names(directory: &Path) -> io::Result<Vec<String>> {
    let entries = fs::read_dir(directory)?.take(MAX_FILES);
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn is_regular_file(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file())
}

impl LogReader {
    pub fn new(directory: PathBuf, limit: u64, open: Open) -> Self {
        let max_segment_length = max_segment_length(limit);
        Self { directory, max_segment_length, open, bookmarks: BTreeMap::new() }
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
                let fits = out.is_empty() || out.len() + frame.encoded_length() <= max_bytes;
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
        self.scan(last, u64::MAX, |frame| {
            end = end.max(frame.end());
            true
        })?;
        Ok(end)
    }

    /// Deletes the older segments that end at or before `offset`, which makes room for the writer.
    pub fn trim(&mut self, offset: u64) -> io::Result<()> {
        let segments = self.segments()?;
        let older = segments.len().saturating_sub(SEGMENTS_NOT_TRIMMED);
        for pair in segments.windows(2).take(older).take_while(|pair| pair[1] <= offset) {
            let path = segment_path(&self.directory, pair[0]);
            // The writer may have dropped the segment, and the job may have put anything in its place.
            if let Err(error) = fs::remove_file(&path)
                && is_regular_file(&path)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// The first offset of each segment, in order.
    fn segments(&mut self) -> io::Result<Vec<u64>> {
        let names = file_names(&self.directory)?;
        let mut starts: Vec<u64> =
            names.iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect();
        starts.sort_unstable();
        starts.dedup();
        starts.retain(|start| is_regular_file(&segment_path(&self.directory, *start)));
        if starts.len() > MAX_SEGMENTS {
            starts.drain(MAX_SEGMENTS / 2..starts.len() - MAX_SEGMENTS / 2);
        }
        self.bookmarks.retain(|segment, _| starts.contains(segment));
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
            Err(error) if is_regular_file(&path) => {
                return Err(error);
            }
            // The segment has been dropped since the listing, or is not a regular file.
            _ => return Ok(false),
        };
        let bookmarks = self.bookmarks.entry(segment).or_default();
        let bookmark = bookmarks.iter().rfind(|bookmark| bookmark.offset <= offset);
        let mut position = bookmark.map_or(0, |bookmark| bookmark.position);
        file.seek(SeekFrom::Start(position))?;
        let mut file = BufReader::new(file.take(self.max_segment_length.saturating_sub(position)));
        let mut encoded = Vec::new();
        while let Some(frame) = read_frame(&mut file, &mut encoded)? {
            if position >= bookmarks.last().map_or(0, |last| last.position) + BOOKMARK_SPACING {
                bookmarks.push(Bookmark { position, offset: frame.offset });
            }
            if !visit(frame) {
                return Ok(true);
            }
            position += frame.encoded_length() as u64;
        }
        Ok(false)
    }
}

/// Reads the next frame into `encoded`. Returns `None` if no whole and valid frame follows.
fn read_frame<'a>(file: &mut impl Read, encoded: &'a mut Vec<u8>) -> io::Result<Option<Frame<'a>>> {
    let mut header = [0; frame::HEADER];
    if !read_whole(file, &mut header)? {
        return Ok(None);
    }
    let Some(length) = frame::encoded_length(&header) else { return Ok(None) };
    encoded.resize(length, 0);
    encoded[..frame::HEADER].copy_from_slice(&header);
    if !read_whole(file, &mut encoded[frame::HEADER..])? {
        return Ok(None);
    }
    Ok(Frames(encoded).next())
}

/// Fills the buffer. Returns false if the file ends first, as it does while a frame is being written.
fn read_whole(file: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match file.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        other => other.map(|()| true),
    }
}
