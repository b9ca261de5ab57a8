//! Reads an input file as text, whether or not it is gzipped.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use remuda_common::base::{error::UserError, units::Bytes};

/// The limit on a file's size, both before and after it is unpacked.
const MAX_SIZE: Bytes = Bytes::mib(512);
/// Workbooks and other binary files have a NUL within this many characters of their start.
const BINARY_CHECK_LENGTH: usize = 64;

/// The content of an input file.
pub struct Source {
    /// The file's name, for error messages.
    pub name: String,
    /// The text, in which every line ends with `\n` alone.
    pub(crate) text: String,
}

impl Source {
    pub fn read(name: &str, file: impl Read) -> Result<Self, UserError> {
        let raw = read_to_limit(name, file)?;
        let gzip = MultiGzDecoder::new(raw.as_slice());
        let bytes = if gzip.header().is_some() { read_to_limit(name, gzip)? } else { raw };

        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        if text.chars().take(BINARY_CHECK_LENGTH).any(|character| character == '\0') {
            return Err(UserError::new(format!("{name} is not text"))
                .hint("save a workbook as CSV, in UTF-8"));
        }
        Ok(Self { name: name.to_owned(), text: text.replace("\r\n", "\n").replace('\r', "\n") })
    }
}

fn read_to_limit(name: &str, reader: impl Read) -> Result<Vec<u8>, UserError> {
    let mut bytes = Vec::new();
    reader
        .take(MAX_SIZE.0 + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| UserError::new(format!("cannot read {name}: {error}")))?;
    if Bytes::of(bytes.len()) > MAX_SIZE {
        return Err(UserError::new(format!("{name} holds more than {MAX_SIZE}"))
            .hint("cut it to a shorter period"));
    }
    Ok(bytes)
}
