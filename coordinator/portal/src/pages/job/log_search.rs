//! Finds text in a log, in any letter case, as a terminal would show the log.

pub const MAX_MATCHES: usize = 500;
/// A longer line is searched in parts.
const MAX_LINE_BYTES: usize = 64 * 1024;
/// How much of the line is kept on each side of a match.
const CONTEXT_BYTES: usize = 200;

/// The first match in one line.
#[derive(Debug, PartialEq)]
pub struct Match {
    pub line_number: u64,
    pub before: String,
    pub matched: String,
    pub after: String,
}

/// A search that is fed the log in chunks.
pub struct LogSearch {
    /// The text to find, after [`fold_case`].
    needle: String,
    /// As much of the current line as has arrived.
    line: Vec<u8>,
    line_number: u64,
    matches: Vec<Match>,
}

/// Turns text to lower case, except for letters whose length in bytes would change. A position in
/// the result is thus the same position in `text`.
fn fold_case(text: &str) -> String {
    let fold = |letter: char| {
        let lower = letter.to_lowercase().find(|lower| lower.len_utf8() == letter.len_utf8());
        lower.unwrap_or(letter)
    };
    text.chars().map(fold).collect()
}

impl LogSearch {
    pub fn new(text: &str) -> Self {
        Self { needle: fold_case(text), line: Vec::new(), line_number: 1, matches: Vec::new() }
    }

    /// Searches the next chunk of the log.
    pub fn push(&mut self, chunk: &[u8]) {
        for part in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part);
            if part.ends_with(b"\n") {
                self.flush_line();
                self.line_number += 1;
            } else if self.line.len() >= MAX_LINE_BYTES {
                self.flush_line();
            }
        }
    }

    pub fn is_full(&self) -> bool {
        self.matches.len() == MAX_MATCHES
    }

    /// Searches the last line, which may have no line break, and returns the matches.
    pub fn finish(mut self) -> Vec<Match> {
        self.flush_line();
        self.matches
    }

    fn flush_line(&mut self) {
        let text = anstream::adapter::strip_str(&String::from_utf8_lossy(&self.line)).to_string();
        self.line.clear();
        if self.is_full() {
            return;
        }
        // A progress bar redraws its line after each carriage return. The latest match counts.
        let found = text.rsplit('\r').find_map(|version| self.find_in(version));
        self.matches.extend(found);
    }

    fn find_in(&self, line: &str) -> Option<Match> {
        let start = fold_case(line).find(&self.needle)?;
        let end = start + self.needle.len();
        let context_start = line.floor_char_boundary(start.saturating_sub(CONTEXT_BYTES));
        let context_end = line.floor_char_boundary(end + CONTEXT_BYTES);
        let printable = |text: &str| text.replace(char::is_control, " ");
        Some(Match {
            line_number: self.line_number,
            before: printable(&line[context_start..start]),
            matched: printable(&line[start..end]),
            after: printable(&line[end..context_end]),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(line_number: u64, before: &str, matched: &str, after: &str) -> Match {
        Match { line_number, before: before.into(), matched: matched.into(), after: after.into() }
    }

    #[test]
    fn a_match_is_found_across_chunks_and_in_an_unfinished_line() {
        let mut search = LogSearch::new("loss");
        search.push(b"one\n\xc3");
        search.push(b"\xa9 LO");
        search.push(b"SS 0.5\nthree\n\xff loss");
        assert_eq!(
            search.finish(),
            [found(2, "é ", "LOSS", " 0.5 "), found(4, "\u{fffd} ", "loss", "")]
        );
    }

    #[test]
    fn a_search_finds_what_a_terminal_shows() {
        let mut search = LogSearch::new("ÉTÉ: s");
        search.push("\x1b[1;31mété\x1b[0m: step 1\r\x1b[KÉté: step 2\r\n".as_bytes());
        assert_eq!(search.finish(), [found(1, "", "Été: s", "tep 2")]);
    }
}
