//! The coordinator's key. It encrypts users' secrets, and signs what agents are given.

use anyhow::{Context, anyhow};
use remuda_common::base::{
    ids::{AttemptId, ClusterId, JobId, SecretName, UserName},
    secrets::Secret,
    time::Timestamp,
};
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
    rand::{SecureRandom, SystemRandom},
};
use serde::{Deserialize, Serialize};

/// The name of the key's file in the state directory.
pub(crate) const KEY_FILE: &str = "secrets.key";
/// The first part of an attempt's token.
const ATTEMPT_PREFIX: &str = "attempt";

/// A user's secret, encrypted, as the journal stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SealedSecret {
    pub set_at: Timestamp,
    /// The nonce, and then the value encrypted with ChaCha20-Poly1305, in hexadecimal.
    content: String,
}

/// The two keys that are derived from the coordinator's: one to encrypt, and one to sign.
pub(crate) struct Vault {
    cipher: LessSafeKey,
    signer: hmac::Key,
}

/// The associated data of a secret. It keeps a sealed value from being moved to another user or
/// name.
fn associated_data(user: &UserName, name: &SecretName) -> Aad<String> {
    Aad::from(format!("{user}/{name}"))
}

/// The associated data of a job's variables. No secret's name has a space.
fn associated_data_of_variables(user: &UserName) -> Aad<String> {
    Aad::from(format!("{user}/job variables"))
}

impl Vault {
    pub fn new(key: &str, cluster: &ClusterId) -> anyhow::Result<Self> {
        let derive = |purpose: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), purpose.as_bytes())
        };
        let cipher = UnboundKey::new(&CHACHA20_POLY1305, derive("secrets").as_ref())
            .ok()
            .context("the key has the wrong size")?;
        let signer =
            hmac::Key::new(hmac::HMAC_SHA256, derive(&format!("tokens of {cluster}")).as_ref());
        Ok(Self { cipher: LessSafeKey::new(cipher), signer })
    }

    pub fn seal(
        &self,
        user: &UserName,
        name: &SecretName,
        value: Secret,
        set_at: Timestamp,
    ) -> anyhow::Result<SealedSecret> {
        let mut nonce = [0; NONCE_LEN];
        let mut content = value.0.into_bytes();
        let sealed = SystemRandom::new().fill(&mut nonce).and_then(|()| {
            self.cipher.seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                associated_data(user, name),
                &mut content,
            )
        });
        sealed.map_err(|_| anyhow!("cannot encrypt the secret"))?;
        Ok(SealedSecret { set_at, content: hex::encode([&nonce[..], &content].concat()) })
    }

    /// Decrypts a secret. Returns `None` if it was sealed with another key, or for another user or
    /// name.
    pub fn open(
        &self,
        user: &UserName,
        name: &SecretName,
        sealed: &SealedSecret,
    ) -> Option<Secret> {
        let mut bytes = hex::decode(&sealed.content).ok()?;
        let (nonce, content) = bytes.split_first_chunk_mut()?;
        let value = self
            .cipher
            .open_in_place(
                Nonce::assume_unique_for_key(*nonce),
                associated_data(user, name),
                content,
            )
            .ok()?;
        String::from_utf8(value.to_vec()).ok().map(Secret)
    }

    /// Encrypts the variables of one of a user's jobs. History keeps the result for as long as it
    /// keeps the job, so that the job can be retried.
    pub fn seal_variables(&self, user: &UserName, mut content: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        let sealed = SystemRandom::new().fill(&mut nonce).and_then(|()| {
            let nonce = Nonce::assume_unique_for_key(nonce);
            self.cipher.seal_in_place_append_tag(
                nonce,
                associated_data_of_variables(user),
                &mut content,
            )
        });
        sealed.map_err(|_| anyhow!("cannot encrypt the job's variables"))?;
        Ok([&nonce[..], &content].concat())
    }

    /// Decrypts a job's variables. Returns `None` if they were sealed with another key, or for
    /// another user.
    pub fn open_variables(&self, user: &UserName, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, content) = sealed.split_first_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let opened = self.cipher.open_in_place(nonce, associated_data_of_variables(user), content);
        Some(opened.ok()?.to_vec())
    }

    /// The token with which an agent reaches the files of an attempt's user, for as long as the
    /// attempt is live.
    pub fn attempt_token(&self, attempt: AttemptId) -> Secret {
        let claim = format!("{ATTEMPT_PREFIX}.{attempt}");
        Secret(format!("{claim}.{}", hex::encode(hmac::sign(&self.signer, claim.as_bytes()))))
    }

    /// The attempt that a token was signed for, if the signature is valid.
    pub fn attempt_of(&self, token: &str) -> Option<AttemptId> {
        let (claim, signature) = token.rsplit_once('.')?;
        hmac::verify(&self.signer, claim.as_bytes(), &hex::decode(signature).ok()?).ok()?;
        claim.strip_prefix(ATTEMPT_PREFIX)?.strip_prefix('.')?.parse().ok()
    }

    /// The key with which the tasks of one job authenticate `srun` steps to each other.
    pub fn step_key(&self, job: JobId) -> Secret {
        Secret(hex::encode(hmac::sign(&self.signer, format!("steps.{job}").as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vault(key: &str) -> Vault {
        Vault::new(key, &"c".parse().unwrap()).unwrap()
    }

    #[test]
    fn a_secret_opens_only_with_its_key_for_its_user() {
        let [ann, bo] = ["ann", "bo"].map(|name| name.parse().unwrap());
        let name = "TOKEN".parse().unwrap();
        let sealed = vault("k")
            .seal(&ann, &name, Secret("hunter2".into()), Timestamp::from_millis(0))
            .unwrap();
        assert!(!sealed.content.contains(&hex::encode("hunter2")));
        assert_eq!(vault("k").open(&ann, &name, &sealed), Some(Secret("hunter2".into())));
        assert_eq!(
            [vault("k").open(&bo, &name, &sealed), vault("other").open(&ann, &name, &sealed)],
            [None, None]
        );
    }

    #[test]
    fn a_token_stands_for_one_attempt() {
        let attempt = "4-0-1".parse().unwrap();
        let Secret(token) = vault("k").attempt_token(attempt);
        assert_eq!(vault("k").attempt_of(&token), Some(attempt));
        assert_eq!(vault("k").attempt_of(&token.replace("4-0-1", "5-0-1")), None);
    }
}
