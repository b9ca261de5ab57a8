//! Keys of the age file format. Backups are encrypted to them.

use std::{fmt, iter, str::FromStr};

use age::{pq, secrecy::ExposeSecret, x25519};
use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD};
use remuda_common::base::error::UserError;

/// The length of a key's id, which is the start of its public half.
const ID_LENGTH: usize = 20;

/// The half of a key that encrypts.
#[derive(Clone)]
pub enum PublicKey {
    #[expect(deprecated, reason = "`age-keygen` makes this kind by default")]
    X25519(x25519::Recipient),
    PostQuantum(Box<pq::Recipient>),
}

impl PublicKey {
    pub fn id(&self) -> String {
        self.to_string().chars().take(ID_LENGTH).collect()
    }

    /// age encrypts no file to both kinds of key, since the weaker kind would undo the stronger.
    pub(crate) fn is_post_quantum(&self) -> bool {
        matches!(self, Self::PostQuantum(_))
    }

    pub(crate) fn recipient(&self) -> &dyn age::Recipient {
        match self {
            Self::X25519(key) => key,
            Self::PostQuantum(key) => key.as_ref(),
        }
    }

    /// Encrypts a short text, and returns the age file in base64.
    pub(crate) fn encrypt(&self, text: &str) -> anyhow::Result<String> {
        let encryptor = age::Encryptor::with_recipients(iter::once(self.recipient()))?;
        let mut file = encryptor.wrap_output(Vec::new())?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        Ok(STANDARD.encode(file.finish()?))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::X25519(key) => write!(f, "{key}"),
            Self::PostQuantum(key) => write!(f, "{key}"),
        }
    }
}

impl FromStr for PublicKey {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        if let Ok(key) = text.parse() {
            return Ok(Self::X25519(key));
        }
        // The message does not quote the text, which may be a private key.
        let key = text.parse().map_err(|_| UserError::new("that is no public key of age's"))?;
        Ok(Self::PostQuantum(Box::new(key)))
    }
}

/// The half of a key that decrypts.
#[derive(Clone)]
pub enum PrivateKey {
    X25519(x25519::Identity),
    PostQuantum(Box<pq::Identity>),
}

impl PrivateKey {
    #[expect(deprecated, reason = "only this kind can share a backup with `age-keygen`'s default")]
    pub fn generate() -> Self {
        Self::X25519(x25519::Identity::generate())
    }

    /// Reads the keys in a file as `age-keygen` writes it: one on each line, with comments.
    pub fn parse_file(text: &str) -> Result<Vec<Self>, UserError> {
        let mut keys = Vec::new();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            if let Ok(key) = line.parse() {
                keys.push(Self::X25519(key));
            } else if let Ok(key) = line.parse() {
                keys.push(Self::PostQuantum(Box::new(key)));
            } else {
                return Err(UserError::new(format!("line {number} is no private key of age's")).hint(
                    "give the file from `remuda recovery-key create` or `age-keygen`; if it has a passphrase, pipe it in from `age -d`",
                ));
            }
        }
        if keys.is_empty() { Err(UserError::new("it holds no key")) } else { Ok(keys) }
    }

    /// The text of a key file, which the `age` tool reads too.
    pub fn to_file(&self) -> String {
        let secret = match self {
            Self::X25519(key) => key.to_string(),
            Self::PostQuantum(key) => key.to_string(),
        };
        let public = self.public();
        let secret = secret.expose_secret();
        format!("# A recovery key for remuda's backups\n# public key: {public}\n{secret}\n")
    }

    pub fn public(&self) -> PublicKey {
        match self {
            Self::X25519(key) => PublicKey::X25519(key.to_public()),
            Self::PostQuantum(key) => PublicKey::PostQuantum(Box::new(key.to_public())),
        }
    }

    pub(crate) fn identity(&self) -> &dyn age::Identity {
        match self {
            Self::X25519(key) => key,
            Self::PostQuantum(key) => key.as_ref(),
        }
    }

    /// Undoes [`PublicKey::encrypt`].
    pub fn decrypt(&self, ciphertext: &str) -> anyhow::Result<String> {
        let file = STANDARD.decode(ciphertext).context("it is not base64")?;
        let decryptor = age::Decryptor::new_buffered(&file[..])?;
        Ok(std::io::read_to_string(decryptor.decrypt(iter::once(self.identity()))?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_key_survive_their_files_and_open_only_their_own_texts() {
        let post_quantum = PrivateKey::PostQuantum(Box::new(pq::Identity::generate()));
        for key in [PrivateKey::generate(), post_quantum] {
            let public: PublicKey = key.public().to_string().parse().unwrap();
            let ciphertext = public.encrypt("hush").unwrap();
            let read = PrivateKey::parse_file(&key.to_file().replace('\n', "\r\n")).unwrap();
            assert_eq!(read[0].decrypt(&ciphertext).unwrap(), "hush");
            assert!(PrivateKey::generate().decrypt(&ciphertext).is_err());
            assert!(PrivateKey::parse_file(&public.to_string()).is_err());
        }
    }
}
