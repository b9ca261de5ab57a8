//! The format of a log, which is the same on the node, in the store and over HTTP.
//!
//! A log is a sequence of frames. A frame's header has the stream (1 byte), the offset of the
//! frame's first byte in the task's whole output (8 bytes), and the length (4 bytes), all big-endian.
//! If the stream's byte has its highest bit set, the time of the write comes next (8 bytes). The
//! bytes follow. A jump in the offsets means that a part was dropped, so any reader can resume,
//! skip repeats, and count what is missing.

/// The size of a frame's header, without the time.
pub const HEADER: usize = 13;
/// The limit on the bytes of one frame, without its header.
pub const MAX_LENGTH: usize = 64 * 1024;
/// The limit on the size of one encoded frame.
pub const MAX_ENCODED: usize = HEADER + TIME + MAX_LENGTH;
const TIME: usize = 8;
/// The bit of a frame's first byte that says that the frame has a time.
const HAS_TIME: u8 = 0x80;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

/// A piece of one stream of a task's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub stream: Stream,
    pub offset: u64,
    /// When the task wrote the bytes, in milliseconds since 1970 by its node's clock. The first
    /// release recorded no times.
    pub time: Option<u64>,
    pub bytes: &'a [u8],
}

struct Header {
    stream: Stream,
    offset: u64,
    length: usize,
    has_time: bool,
}

/// Returns `None` if the bytes are not a valid header.
fn parse_header(bytes: &[u8; HEADER]) -> Option<Header> {
    let streams = [Stream::Stdout, Stream::Stderr];
    let stream = streams.into_iter().find(|stream| *stream as u8 == bytes[0] & !HAS_TIME)?;
    let offset = u64::from_be_bytes(*bytes[1..].first_chunk()?);
    let length = u32::from_be_bytes(*bytes.last_chunk()?) as usize;
    let is_valid = length <= MAX_LENGTH && offset.checked_add(length as u64).is_some();
    is_valid.then_some(Header { stream, offset, length, has_time: bytes[0] & HAS_TIME != 0 })
}

/// The size of the whole frame that starts with this header, or `None` if the header is not valid.
pub(crate) fn encoded_length(header: &[u8; HEADER]) -> Option<usize> {
    let Header { length, has_time, .. } = parse_header(header)?;
    Some(HEADER + if has_time { TIME } else { 0 } + length)
}

impl<'a> Frame<'a> {
    /// An empty frame at the end of a log, by which a reader can tell if the last part is missing.
    pub fn end_mark(offset: u64) -> Self {
        Self { stream: Stream::Stdout, offset, time: None, bytes: &[] }
    }

    /// The offset just after this frame.
    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    pub fn encoded_length(&self) -> usize {
        HEADER + self.time.map_or(0, |_| TIME) + self.bytes.len()
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.stream as u8 | self.time.map_or(0, |_| HAS_TIME));
        out.extend(self.offset.to_be_bytes());
        out.extend((self.bytes.len() as u32).to_be_bytes());
        if let Some(time) = self.time {
            out.extend(time.to_be_bytes());
        }
        out.extend(self.bytes);
    }

    /// The part of this frame from `offset` on, or `None` if no byte of the frame is that late.
    pub fn from_offset(self, offset: u64) -> Option<Self> {
        let skip = usize::try_from(offset.saturating_sub(self.offset)).ok()?;
        let rest = Self { offset: offset.max(self.offset), bytes: self.bytes.get(skip..)?, ..self };
        (rest.end() > offset).then_some(rest)
    }
}

/// Iterates over a buffer's frames, and stops at one that is incomplete or invalid. The field
/// holds the bytes that are left.
pub struct Frames<'a>(pub &'a [u8]);

impl<'a> Iterator for Frames<'a> {
    type Item = Frame<'a>;

    fn next(&mut self) -> Option<Frame<'a>> {
        let (header, rest) = self.0.split_first_chunk()?;
        let Header { stream, offset, length, has_time } = parse_header(header)?;
        let (time, rest) = rest.split_at_checked(if has_time { TIME } else { 0 })?;
        let (bytes, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some(Frame { stream, offset, time: time.try_into().ok().map(u64::from_be_bytes), bytes })
    }
}

/// Encodes frames again without their times, for a reader that has not asked for times.
pub fn without_times(frames: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(frames.len());
    for frame in Frames(frames) {
        Frame { time: None, ..frame }.encode(&mut out);
    }
    out
}

/// The text that a user sees in place of a dropped part.
pub fn gap_notice(bytes: u64) -> String {
    format!("\n[remuda: {bytes} bytes of this log were dropped here, for lack of room]\n")
}
