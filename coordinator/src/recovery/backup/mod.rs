//! Backups: everything durable, in one file. `saving` writes one, and `restoring` reads one back.
//!
//! A backup that leaves the head is wrapped as `encryption` describes. What is inside, which is also
//! the whole of a backup from an earlier release, is this:
//!
//! The file is a title line, the format version (1 byte), and records. A record is its kind (1
//! byte), the length of its name (2 bytes), the length of its content (4 bytes), the name and the
//! content. Lengths are big-endian. The first record is the manifest. The last record holds the
//! SHA-256 of everything before it.

mod encryption;
pub(crate) mod restoring;
pub(crate) mod saving;

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::Path,
};

use remuda_common::base::{error::UserError, ids::ClusterId, time::Timestamp, units::Bytes};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::encryption::{Label, check_encrypted, open_plaintext};
use crate::{auth::age_keys::PrivateKey, journal::envelope::newer_format};

/// A backup of this name in the state directory is restored when the coordinator starts.
pub const PENDING: &str = "restore.backup";
const TITLE: &[u8] = b"remuda backup\n";
const FORMAT: u8 = 2;
const MAX_RECORD: usize = 8 << 20;

/// The streams that are copied message by message. History comes first, since it must match the state.
const STREAMS: [&str; 9] = [
    "history",
    "logs",
    "traces",
    "job_events",
    "node_events",
    "audit",
    "refusals",
    "usage",
    "charts",
];

/// What a backup says about itself, and the files that a head needs before it can restore the rest.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub cluster: ClusterId,
    pub version: String,
    pub taken_at: Timestamp,
    /// The coordinator's configuration file. A `remuda dev` has none.
    pub config: Option<String>,
    pub key_files: BTreeMap<String, String>,
    stream_limits: BTreeMap<String, Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RecordKind {
    Manifest = 0,
    /// A part of the snapshot.
    State = 1,
    /// A message of a stream. Its name is `STREAM.KEY`.
    Message = 2,
    /// A chunk of a user's files. Its name is the user's.
    Chunk = 3,
    End = 4,
}

struct Record {
    kind: RecordKind,
    name: String,
    content: Vec<u8>,
}

/// Encodes the pieces of a backup, and keeps their running checksum.
#[derive(Default)]
struct Writer(Sha256);

impl Writer {
    fn start(&mut self) -> Vec<u8> {
        let bytes = [TITLE, &[FORMAT]].concat();
        self.0.update(&bytes);
        bytes
    }

    fn record(&mut self, kind: RecordKind, name: &str, content: &[u8]) -> Vec<u8> {
        let name_length = (name.len() as u16).to_be_bytes();
        let length = (content.len() as u32).to_be_bytes();
        let bytes = [&[kind as u8][..], &name_length, &length, name.as_bytes(), content].concat();
        self.0.update(&bytes);
        bytes
    }

    fn end(&mut self) -> Vec<u8> {
        let sum = self.0.clone().finalize();
        self.record(RecordKind::End, "", &sum)
    }
}

fn damaged(how: &str) -> UserError {
    UserError::new(format!("the backup is damaged: {how}"))
        .hint("copy it again, or use another; nothing has been changed")
}

fn unreadable(error: io::Error) -> UserError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
        _ => UserError::new(format!("cannot read it: {error}")),
    }
}

/// Reads a backup's records, and keeps their running checksum. Its methods block.
struct BackupReader {
    file: Box<dyn Read + Send>,
    sum: Sha256,
}

impl BackupReader {
    /// Opens a backup that is not encrypted.
    fn open(path: &Path) -> Result<(Self, Manifest), UserError> {
        Self::new(open_plaintext(path, &[])?)
    }

    fn new(file: Box<dyn Read + Send>) -> Result<(Self, Manifest), UserError> {
        let mut reader = Self { file, sum: Sha256::new() };
        if !reader.take(TITLE.len()).is_ok_and(|title| title == TITLE) {
            return Err(UserError::new("it is no backup of remuda's")
                .hint("if you have compressed or encrypted it yourself, undo that first"));
        }
        match reader.take(1)?[..] {
            [1..=FORMAT] => {}
            [found] if found > FORMAT => return Err(newer_format("it", found, FORMAT)),
            _ => return Err(damaged("it has no format")),
        }
        let manifest = reader.next()?.and_then(|first| serde_json::from_slice(&first.content).ok());
        Ok((reader, manifest.ok_or_else(|| damaged("its manifest cannot be read"))?))
    }

    fn take(&mut self, length: usize) -> Result<Vec<u8>, UserError> {
        let mut bytes = vec![0; length];
        self.file.read_exact(&mut bytes).map_err(unreadable)?;
        self.sum.update(&bytes);
        Ok(bytes)
    }

    /// The next record, or `None` at the end, once the checksum has proved right.
    fn next(&mut self) -> Result<Option<Record>, UserError> {
        let sum = self.sum.clone().finalize();
        let header = self.take(7)?;
        let name_length = usize::from(u16::from_be_bytes([header[1], header[2]]));
        let length = u32::from_be_bytes([header[3], header[4], header[5], header[6]]) as usize;
        let kinds = [
            RecordKind::Manifest,
            RecordKind::State,
            RecordKind::Message,
            RecordKind::Chunk,
            RecordKind::End,
        ];
        let kind = match kinds.into_iter().find(|kind| *kind as u8 == header[0]) {
            Some(kind) if length <= MAX_RECORD => kind,
            _ => return Err(damaged("a record has been changed")),
        };
        let name = String::from_utf8_lossy(&self.take(name_length)?).into_owned();
        let content = self.take(length)?;
        match kind {
            RecordKind::End if content != sum[..] || !name.is_empty() => {
                Err(damaged("its checksum is wrong"))
            }
            RecordKind::End if self.take(1).is_ok() => Err(damaged("something follows its end")),
            RecordKind::End => Ok(None),
            _ => Ok(Some(Record { kind, name, content })),
        }
    }
}

/// Reads a whole backup to check it, and returns its manifest. An encrypted backup needs one of its
/// keys among `keys`. This blocks.
pub fn verify(path: &Path, keys: &[PrivateKey]) -> Result<Manifest, UserError> {
    let (mut reader, manifest) = BackupReader::new(open_plaintext(path, keys)?)?;
    while reader.next()?.is_some() {}
    Ok(manifest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_or_changed_byte_is_noticed() {
        let manifest = r#"{"cluster":"c","version":"1","taken_at":"2031-05-17T09:00:00Z","key_files":{},"stream_limits":{}}"#;
        let mut writer = Writer::default();
        let whole = [
            writer.start(),
            writer.record(RecordKind::Manifest, "", manifest.as_bytes()),
            writer.record(RecordKind::Chunk, "ann", b"content"),
            writer.end(),
        ]
        .concat();
        let file = tempfile::NamedTempFile::new().unwrap();
        let verdict = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            verify(file.path(), &[])
                .map(|manifest| manifest.cluster.to_string())
                .map_err(|error| error.message)
        };
        assert_eq!(verdict(&whole).unwrap(), "c");
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            assert!(verdict(&whole[..at]).is_err() && verdict(&changed).is_err(), "byte {at}");
            if at == TITLE.len() {
                assert!(
                    verdict(&changed)
                        .unwrap_err()
                        .contains("a newer release wrote it, in format 3")
                );
            }
        }
        assert!(verdict(&[&whole[..], b"\n"].concat()).unwrap_err().contains("follows its end"));
    }
}
