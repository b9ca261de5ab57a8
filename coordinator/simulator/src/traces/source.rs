//! A file as text, whether or not it was gzipped.

use std::io::{BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use remuda_common::base::{error::UserError, units::Bytes};

const LARGEST: Bytes = Bytes::mib(512);

pub struct Source {
    pub name: String,
    pub(crate) text: String,
}

impl Source {
    pub fn read(name: &str, file: impl Read) -> Result<Self, UserError> {
        let read = || {
            let mut file = BufReader::new(file);
            let mut bytes = Vec::new();
            let content: Box<dyn Read> = match file.fill_buf()? {
                [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
                _ => Box::new(file),
            };
            content.take(LARGEST.0 + 1).read_to_end(&mut bytes).map(|_| bytes)
        };
        let bytes =
            read().map_err(|error| UserError::new(format!("cannot read {name}: {error}")))?;
        if Bytes::of(bytes.len()) > LARGEST {
            return Err(UserError::new(format!("{name} holds more than {LARGEST}"))
                .hint("cut it to a shorter period"));
        }
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        if bytes.starts_with(b"PK\x03\x04")
            || text.get(..text.len().min(64)).is_some_and(|start| start.contains('\0'))
        {
            return Err(UserError::new(format!("{name} is not text"))
                .hint("save a workbook as CSV, in UTF-8"));
        }
        Ok(Self { name: name.to_owned(), text: text.replace("\r\n", "\n").replace('\r', "\n") })
    }
}
