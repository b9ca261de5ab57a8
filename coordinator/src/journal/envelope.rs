//! What is stored in a stream: the format version (1 byte), the CRC-32 of that and the content (4 bytes,
//! big-endian), then the content.

use anyhow::{Context, ensure};
use bytes::Bytes;
use remuda_common::base::error::UserError;

const FORMAT: u8 = 2;

fn checksum(format: u8, content: &[u8]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(&[format]);
    sum.update(content);
    sum.finalize().to_be_bytes()
}

pub(crate) fn seal(content: &[u8]) -> Bytes {
    [&[FORMAT][..], &checksum(FORMAT, content), content].concat().into()
}

fn open(sealed: &[u8]) -> anyhow::Result<(u8, &[u8])> {
    let ([format, sum @ ..], content) = sealed.split_first_chunk::<5>().context("cut short")?;
    ensure!(*sum == checksum(*format, content), "its checksum is wrong");
    Ok((*format, content))
}

pub(crate) fn unseal(sealed: &[u8]) -> anyhow::Result<&[u8]> {
    refuse_newer("it", sealed)?;
    Ok(open(sealed)?.1)
}

/// One that is damaged says nothing of its format.
pub(crate) fn refuse_newer(what: &str, sealed: &[u8]) -> Result<(), UserError> {
    match sealed.first().filter(|format| **format > FORMAT && open(sealed).is_ok()) {
        Some(format) => Err(newer_format(what, format, FORMAT)),
        None => Ok(()),
    }
}

pub(crate) fn newer_format(
    what: &str,
    found: impl std::fmt::Display,
    own: impl std::fmt::Display,
) -> UserError {
    UserError::new(format!(
        "a newer release wrote {what}, in format {found}; this one reads format {own}"
    ))
    .hint("upgrade remuda; nothing has been changed")
}

/// Joins JSON values into arrays, each as long as fits in `room`, in order.
pub(crate) fn pack(values: Vec<String>, room: usize) -> Vec<String> {
    let mut arrays: Vec<String> = Vec::new();
    for value in values {
        match arrays.last_mut().filter(|array| array.len() + value.len() + 2 <= room) {
            Some(array) => array.extend([",", &value]),
            None => arrays.push(format!("[{value}")),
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
    fn no_record_outgrows_its_room() {
        let values = ["11", "22", "333", "4"].map(String::from).to_vec();
        assert_eq!(pack(values, 7), ["[11,22]", "[333,4]"]);
    }
}
