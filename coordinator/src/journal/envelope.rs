//! The envelope around each record in a stream.
//!
//! It is the format version (1 byte), the CRC-32 of that version and the content (4 bytes,
//! big-endian), and then the content.

use std::fmt::Display;

use anyhow::{Context, ensure};
use bytes::Bytes;
use remuda_common::base::error::UserError;
use serde::de::DeserializeOwned;

use super::JournalError;

const UPGRADE_HINT: &str = "upgrade remuda; nothing has been changed";
const FORMAT: u8 = 2;

fn checksum(format: u8, content: &[u8]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(&[format]);
    sum.update(content);
    sum.finalize().to_be_bytes()
}

/// Puts content in an envelope.
pub(crate) fn seal(content: &[u8]) -> Bytes {
    [&[FORMAT][..], &checksum(FORMAT, content), content].concat().into()
}

fn open(sealed: &[u8]) -> anyhow::Result<(u8, &[u8])> {
    let ([format, sum @ ..], content) = sealed.split_first_chunk::<5>().context("cut short")?;
    ensure!(*sum == checksum(*format, content), "its checksum is wrong");
    Ok((*format, content))
}

/// Checks the envelope, and returns the content.
pub(crate) fn unseal(sealed: &[u8]) -> anyhow::Result<&[u8]> {
    refuse_newer("it", sealed)?;
    Ok(open(sealed)?.1)
}

/// Compresses content with zstd, and puts it in an envelope. This blocks.
pub(crate) fn compress(content: &[u8]) -> std::io::Result<Bytes> {
    Ok(seal(&zstd::bulk::compress(content, zstd::DEFAULT_COMPRESSION_LEVEL)?))
}

/// The inverse of [`compress`], for content of at most `max_length` bytes. This blocks.
pub(crate) fn decompress(sealed: &[u8], max_length: usize) -> anyhow::Result<Vec<u8>> {
    Ok(zstd::bulk::decompress(unseal(sealed)?, max_length)?)
}

/// Unseals and parses a record. `what` names the record in errors.
pub(super) fn decode<T: DeserializeOwned>(what: &str, sealed: &[u8]) -> Result<T, JournalError> {
    refuse_newer(what, sealed).map_err(JournalError::NewerFormat)?;
    let (_, content) = open(sealed)
        .map_err(|error| JournalError::Corrupt(format!("{what} is damaged: {error}")))?;
    serde_json::from_slice(content).map_err(|error| unparsable(what, &error))
}

/// The error for content that has the right checksum and cannot be parsed. The content is as it
/// was written, so a repair would only destroy it.
pub(super) fn unparsable(what: &str, error: &serde_json::Error) -> JournalError {
    let message = format!("a newer release seems to have written {what}: {error}");
    JournalError::NewerFormat(UserError::new(message).hint(UPGRADE_HINT))
}

/// Fails if a newer release has written the record. The version of a damaged record is not believed.
pub(super) fn refuse_newer(what: &str, sealed: &[u8]) -> Result<(), UserError> {
    match sealed.first() {
        Some(&format) if format > FORMAT && open(sealed).is_ok() => {
            Err(newer_format(what, format, FORMAT))
        }
        _ => Ok(()),
    }
}

pub(crate) fn newer_format(what: &str, found: impl Display, supported: impl Display) -> UserError {
    UserError::new(format!(
        "a newer release wrote {what}, in format {found}; this one reads format {supported}"
    ))
    .hint(UPGRADE_HINT)
}

/// Joins JSON values into arrays, in order. Each array is as long as fits in `room` bytes.
pub(crate) fn pack(values: Vec<String>, room: usize) -> Vec<String> {
    // Each of these lacks its closing bracket until the end.
    let mut arrays: Vec<String> = Vec::new();
    for value in values {
        match arrays.last_mut() {
            Some(array) if array.len() + ",]".len() + value.len() <= room => {
                array.push(',');
                array.push_str(&value);
            }
            _ => arrays.push(format!("[{value}")),
        }
    }
    arrays.into_iter().map(|array| array + "]").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damaged_byte_is_noticed() {
        let sealed = seal(b"[1,2]");
        assert_eq!(unseal(&sealed).unwrap(), b"[1,2]");
        for position in 0..sealed.len() {
            let mut damaged = sealed.to_vec();
            damaged[position] ^= 2;
            assert!(unseal(&damaged).is_err() && unseal(&sealed[..position]).is_err());
            assert!(refuse_newer("it", &damaged).is_ok());
        }
    }

    #[test]
    fn only_a_wrong_checksum_counts_as_corruption() {
        let mut damaged = seal(b"[1]").to_vec();
        damaged[6] ^= 1;
        let newer = [&[FORMAT + 1][..], &checksum(FORMAT + 1, b"[1]"), b"[1]"].concat();
        let decode = |sealed: &[u8]| decode::<Vec<u8>>("it", sealed);
        assert!(matches!(decode(&damaged), Err(JournalError::Corrupt(_))));
        assert!(matches!(decode(&newer), Err(JournalError::NewerFormat(_))));
        assert!(matches!(decode(&seal(b"{}")), Err(JournalError::NewerFormat(_))));
    }

    #[test]
    fn no_record_outgrows_its_room() {
        let values = ["11", "22", "333", "4"].map(String::from).to_vec();
        assert_eq!(pack(values, 7), ["[11,22]", "[333,4]"]);
    }
}
