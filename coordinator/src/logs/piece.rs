//! The parts that a stored log consists of. No I/O.
//!
//! A piece is a run of frames with no gap, compressed with zstd. Its name has its offsets and its
//! times, so a list of a log's keys says where any offset or time is. Pieces may overlap.

use std::fmt;

use bytes::Bytes;
use remuda_wire::frame::{Frame, Frames};

/// The limit on the frames of one piece, before they are compressed.
pub(crate) const MAX_PIECE: usize = 1 << 20;

/// What a piece covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub start: u64,
    pub end: u64,
    /// The times of the first and the last write, in milliseconds since 1970, or 0 if not recorded.
    pub first_time: u64,
    pub last_time: u64,
}

impl Span {
    pub fn length(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let numbers: Option<Vec<u64>> = text.split('-').map(|part| part.parse().ok()).collect();
        let [start, end, first_time, last_time] = numbers?.try_into().ok()?;
        Some(Self { start, end, first_time, last_time })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}-{}", self.start, self.end, self.first_time, self.last_time)
    }
}

/// A piece that is not stored yet.
pub(crate) struct Piece {
    pub span: Span,
    pub frames: Vec<u8>,
}

/// A piece in the stream.
#[derive(Clone)]
pub(crate) struct StoredPiece {
    pub span: Span,
    pub key: String,
}

/// The offset in the log after the last of these frames.
pub(crate) fn end_of(frames: &[u8]) -> Option<u64> {
    Frames(frames).last().map(|frame| frame.end())
}

/// The offset in the log of the first of these frames.
pub(crate) fn start_of(frames: &[u8]) -> Option<u64> {
    Frames(frames).next().map(|frame| frame.offset)
}

/// The frames from `offset` on, as far as the next gap. The first may start after `offset`.
pub(crate) fn run_from(frames: &[u8], offset: u64) -> Bytes {
    let mut run = Vec::new();
    let mut next = offset;
    for frame in Frames(frames) {
        let Some(frame) = frame.from_offset(next) else { continue };
        if !run.is_empty() && frame.offset > next {
            break;
        }
        frame.encode(&mut run);
        next = frame.end();
    }
    run.into()
}

/// Cuts the frames from `offset` on into pieces. Each holds less than `size` bytes and one header.
pub(crate) fn cut(frames: &[u8], mut offset: u64, size: usize) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    for whole in Frames(frames) {
        while let Some(rest) = whole.from_offset(offset) {
            let time = rest.time.unwrap_or(0);
            let continues = |last: &Piece| last.span.end == rest.offset && last.frames.len() < size;
            let mut piece = pieces.pop_if(|last| continues(last)).unwrap_or_else(|| Piece {
                span: Span { start: rest.offset, end: rest.offset, first_time: time, last_time: 0 },
                frames: Vec::new(),
            });
            let length = rest.bytes.len().min(size - piece.frames.len());
            let frame = Frame { bytes: &rest.bytes[..length], ..rest };
            frame.encode(&mut piece.frames);
            offset = frame.end();
            piece.span.end = offset;
            piece.span.last_time = time;
            pieces.push(piece);
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use remuda_wire::frame::Stream;

    use super::*;

    fn frames(writes: &[(u64, usize)]) -> Vec<u8> {
        let mut out = Vec::new();
        for &(offset, length) in writes {
            let bytes = vec![b'x'; length];
            Frame { stream: Stream::Stdout, offset, time: Some(offset + 1), bytes: &bytes }
                .encode(&mut out);
        }
        out
    }

    #[test]
    fn pieces_end_at_their_size_and_at_gaps_and_repeat_nothing() {
        let pieces = cut(&frames(&[(0, 250), (240, 20), (900, 5), (3, 4)]), 10, 100);
        let names: Vec<_> = pieces.iter().map(|piece| piece.span.to_string()).collect();
        assert_eq!(names, ["10-110-1-1", "110-210-1-1", "210-260-1-241", "900-905-901-901"]);
        for piece in pieces {
            assert_eq!(Span::parse(&piece.span.to_string()), Some(piece.span));
            assert_eq!(end_of(&piece.frames), Some(piece.span.end));
        }
    }

    #[test]
    fn a_run_stops_before_a_gap() {
        let all = frames(&[(0, 10), (10, 10), (50, 10)]);
        for (offset, expected) in [(5, (5, 20)), (20, (50, 60))] {
            let run = run_from(&all, offset);
            assert_eq!(start_of(&run).zip(end_of(&run)), Some(expected));
        }
        assert!(run_from(&all, 60).is_empty());
    }
}
