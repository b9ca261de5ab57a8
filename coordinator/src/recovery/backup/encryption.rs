//! The wrapping of an encrypted backup.
//!
//! The file is a title line, a line of JSON that names the keys, an age file that holds the backup,
//! an end mark, and the SHA-256 of everything before that mark. With the checksum, a machine that has no
//! private key can tell that the file is whole. age itself detects any change that was made on purpose.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
};

use age::{DecryptError, stream::StreamWriter};
use remuda_common::base::{
    error::{UserError, excerpt},
    ids::ClusterId,
    time::Timestamp,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{damaged, unreadable};
use crate::auth::age_keys::{PrivateKey, PublicKey};

const TITLE: &[u8] = b"remuda encrypted backup\n";
const END_MARK: &[u8] = b"\nend\n";
const TRAILER_LENGTH: usize = END_MARK.len() + 32;
const MAX_LABEL_BYTES: u64 = 4096;

/// All that can be read of an encrypted backup without a key.
#[derive(Serialize, Deserialize)]
pub struct Label {
    pub cluster: ClusterId,
    pub taken_at: Timestamp,
    /// The ids of the recovery keys. Any one of them opens the backup.
    keys: Vec<String>,
}

impl Label {
    /// As in "recovery key A or B".
    pub fn describe_keys(&self) -> String {
        format!("recovery key {}", excerpt(&self.keys.join(" or "), 500))
    }
}

/// A writer that keeps the checksum of what passes through it.
struct Summed<W> {
    output: W,
    sum: Sha256,
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.output.write(bytes)?;
        self.sum.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

/// Encrypts a backup piece by piece. Its methods block.
pub(super) struct Encryptor<W>(StreamWriter<Summed<W>>);

impl<W: Write> Encryptor<W> {
    pub fn new(
        output: W,
        cluster: ClusterId,
        taken_at: Timestamp,
        keys: &[PublicKey],
    ) -> anyhow::Result<Self> {
        let label = Label { cluster, taken_at, keys: keys.iter().map(PublicKey::id).collect() };
        let mut output = Summed { output, sum: Sha256::new() };
        output.write_all(TITLE)?;
        writeln!(output, "{}", serde_json::to_string(&label)?)?;
        let encryptor = age::Encryptor::with_recipients(keys.iter().map(PublicKey::recipient))?;
        Ok(Self(encryptor.wrap_output(output)?))
    }

    pub fn add(&mut self, piece: &[u8]) -> io::Result<()> {
        self.0.write_all(piece)
    }

    /// Marks the file as whole, so it must follow the backup's last piece and no failure.
    pub fn finish(self) -> io::Result<()> {
        let Summed { mut output, sum } = self.0.finish()?;
        output.write_all(END_MARK)?;
        output.write_all(&sum.finalize())?;
        output.flush()
    }
}

/// Opens a file, and says whether it is an encrypted backup.
fn open(path: &Path) -> Result<(BufReader<File>, bool), UserError> {
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let is_encrypted = file.fill_buf().map_err(unreadable)?.starts_with(TITLE);
    Ok((file, is_encrypted))
}

/// Checks the wrapping. Returns the label, and where the age file lies.
fn check(file: &mut BufReader<File>) -> Result<(Label, Range<u64>), UserError> {
    let length = file.get_ref().metadata().map_err(unreadable)?.len();
    let end = length.saturating_sub(TRAILER_LENGTH as u64);
    let mut summed = Summed { output: io::sink(), sum: Sha256::new() };
    io::copy(&mut file.by_ref().take(end), &mut summed).map_err(unreadable)?;
    let mut trailer = [0; TRAILER_LENGTH];
    file.read_exact(&mut trailer).map_err(unreadable)?;
    let Some(stated_sum) = trailer.strip_prefix(END_MARK) else {
        return Err(damaged("it is cut short, or its end has been changed"));
    };
    if *stated_sum != summed.sum.finalize()[..] {
        return Err(damaged("its checksum is wrong"));
    }

    file.seek(SeekFrom::Start(TITLE.len() as u64)).map_err(unreadable)?;
    let mut line = Vec::new();
    file.by_ref().take(MAX_LABEL_BYTES).read_until(b'\n', &mut line).map_err(unreadable)?;
    let label = serde_json::from_slice(&line).map_err(|_| damaged("its label cannot be read"))?;
    Ok((label, (TITLE.len() + line.len()) as u64..end))
}

/// Checks, without a key, that a file is a whole encrypted backup. This blocks.
pub fn check_encrypted(path: &Path) -> Result<Label, UserError> {
    let (mut file, is_encrypted) = open(path)?;
    if !is_encrypted {
        return Err(UserError::new("the head has sent no encrypted backup")
            .hint("upgrade the head, or take the backup with the head's own release"));
    }
    Ok(check(&mut file)?.0)
}

/// Opens a backup. An encrypted one is checked first, and is decrypted as it is read. This blocks.
pub fn open_plaintext(path: &Path, keys: &[PrivateKey]) -> Result<Box<dyn Read + Send>, UserError> {
    let (mut file, is_encrypted) = open(path)?;
    if !is_encrypted {
        return Ok(Box::new(file));
    }
    let (label, ciphertext) = check(&mut file)?;
    let wanted = label.describe_keys();
    if keys.is_empty() {
        return Err(UserError::new(format!("it is encrypted to {wanted}"))
            .hint("give that key's file with `--key`"));
    }
    file.seek(SeekFrom::Start(ciphertext.start)).map_err(unreadable)?;
    let ciphertext = file.take(ciphertext.end.saturating_sub(ciphertext.start));
    let plaintext = age::Decryptor::new_buffered(ciphertext)
        .and_then(|decryptor| decryptor.decrypt(keys.iter().map(PrivateKey::identity)));
    match plaintext {
        Ok(plaintext) => Ok(Box::new(plaintext)),
        Err(DecryptError::NoMatchingKeys) => {
            let given: Vec<_> = keys.iter().map(|key| key.public().id()).collect();
            let given = given.join(" or ");
            Err(UserError::new(format!("it is encrypted to {wanted}, and not to {given}")))
        }
        Err(error) => Err(damaged(&format!("it cannot be decrypted: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_key_opens_it_and_damage_is_noticed_with_no_key() {
        let keys = [PrivateKey::generate(), PrivateKey::generate()];
        let mut whole = Vec::new();
        let public = keys.each_ref().map(PrivateKey::public);
        let at = Timestamp::from_millis(1_900_000_000_000);
        let mut encryptor = Encryptor::new(&mut whole, "c".parse().unwrap(), at, &public).unwrap();
        encryptor.add(b"hush").unwrap();
        encryptor.finish().unwrap();

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &whole).unwrap();
        for key in keys {
            let plaintext = open_plaintext(file.path(), &[key]).unwrap();
            assert_eq!(io::read_to_string(plaintext).unwrap(), "hush");
        }
        assert!(open_plaintext(file.path(), &[PrivateKey::generate()]).is_err());
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&whole[..at], &changed[..]] {
                std::fs::write(&file, damaged).unwrap();
                assert!(check_encrypted(file.path()).is_err(), "byte {at}");
            }
        }
    }
}
