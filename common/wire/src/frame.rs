//! A log is a run of frames: on the node, in the store and over HTTP alike.
//!
//! A frame is the stream (1 byte), the offset of its first byte in all the task's output (8 bytes)
//! and its length (4 bytes), big-endian, then the bytes. A jump in offsets is a dropped part, so
//! any reader can resume, skip repeats and count what is missing.

pub const HEADER: usize = 13;
pub const LONGEST: usize = 64 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub stream: Stream,
    pub offset: u64,
    pub bytes: &'a [u8],
}

/// The stream, offset and length in a header, if it is one.
pub(crate) fn parse_header(header: &[u8; HEADER]) -> Option<(Stream, u64, usize)> {
    let stream = [Stream::Stdout, Stream::Stderr].into_iter().find(|s| *s as u8 == header[0])?;
    let offset = u64::from_be_bytes(*header[1..].first_chunk()?);
    let length = u32::from_be_bytes(*header.last_chunk()?) as usize;
    (length <= LONGEST && offset.checked_add(length as u64).is_some())
        .then_some((stream, offset, length))
}

impl<'a> Frame<'a> {
    /// Says where a log ends, so that a reader can tell if its last part is missing.
    pub fn end_mark(offset: u64) -> Self {
        Self { stream: Stream::Stdout, offset, bytes: &[] }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.stream as u8);
        out.extend(self.offset.to_be_bytes());
        out.extend((self.bytes.len() as u32).to_be_bytes());
        out.extend(self.bytes);
    }

    /// The part from `offset` on, unless the frame ends before it.
    pub fn from_offset(self, offset: u64) -> Option<Self> {
        let skip = usize::try_from(offset.saturating_sub(self.offset)).ok()?;
        let rest = Self { offset: offset.max(self.offset), bytes: self.bytes.get(skip..)?, ..self };
        (rest.end() > offset).then_some(rest)
    }
}

/// The whole frames at the start of a buffer.
pub struct Frames<'a>(pub &'a [u8]);

impl<'a> Iterator for Frames<'a> {
    type Item = Frame<'a>;

    fn next(&mut self) -> Option<Frame<'a>> {
        let (header, rest) = self.0.split_first_chunk()?;
        let (stream, offset, length) = parse_header(header)?;
        let (bytes, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some(Frame { stream, offset, bytes })
    }
}

/// What a reader is told in place of a dropped part.
pub fn gap_notice(bytes: u64) -> String {
    format!("\n[remuda: {bytes} bytes of this log were dropped here, for lack of room]\n")
}
