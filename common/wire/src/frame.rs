//! The format of a log, which is the same on the node, in the store and over HTTP.
//!
//! A log is a sequence of frames. A frame's header has the stream (1 byte), the offset of the
//! frame's first byte in the task's whole output (8 bytes), and the length (4 bytes), all big-endian.
//! The bytes follow. A jump in the offsets means that a part was dropped, so any reader can resume,
//! skip repeats, and count what is missing.

/// The size of a frame's header.
pub const HEADER: usize = 13;
/// The limit on the bytes of one frame, without its header.
pub const MAX_LENGTH: usize = 64 * 1024;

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
    pub bytes: &'a [u8],
}

pub(crate) struct Header {
    pub stream: Stream,
    pub offset: u64,
    pub length: usize,
}

/// Returns `None` if the bytes are not a valid header.
pub(crate) fn parse_header(bytes: &[u8; HEADER]) -> Option<Header> {
    let streams = [Stream::Stdout, Stream::Stderr];
    let stream = streams.into_iter().find(|stream| *stream as u8 == bytes[0])?;
    let offset = u64::from_be_bytes(*bytes[1..].first_chunk()?);
    let length = u32::from_be_bytes(*bytes.last_chunk()?) as usize;
    let is_valid = length <= MAX_LENGTH && offset.checked_add(length as u64).is_some();
    is_valid.then_some(Header { stream, offset, length })
}

impl<'a> Frame<'a> {
    /// An empty frame at the end of a log, by which a reader can tell if the last part is missing.
    pub fn end_mark(offset: u64) -> Self {
        Self { stream: Stream::Stdout, offset, bytes: &[] }
    }

    /// The offset just after this frame.
    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.stream as u8);
        out.extend(self.offset.to_be_bytes());
        out.extend((self.bytes.len() as u32).to_be_bytes());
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
        let Header { stream, offset, length } = parse_header(header)?;
        let (bytes, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some(Frame { stream, offset, bytes })
    }
}

/// The text that a user sees in place of a dropped part.
pub fn gap_notice(bytes: u64) -> String {
    format!("\n[remuda: {bytes} bytes of this log were dropped here, for lack of room]\n")
}
