//! The coordinator's key. It encrypts users' secrets, and signs what agents are given.
//!
//! Its file has one key on each line, and a rotation adds a line. Only the last key encrypts and signs.
//! The earlier ones still decrypt, so that nothing that is stored has to be written again.

use std::iter;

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

use super::accounts::random_secret;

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
    /// The vaults of the earlier keys, oldest first.
    former: Vec<Vault>,
}

/// The position of a key in its file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct KeyNumber(usize);

/// The text of the key's file after one more rotation.
pub(super) fn with_new_key(file: &str) -> String {
    format!("{file}\n{}", random_secret())
}

/// The key that the latest rotation has replaced.
pub(crate) fn previous_key(file: &str) -> KeyNumber {
    KeyNumber(file.lines().count().saturating_sub(2))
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
    /// `file` is the text of [`KEY_FILE`].
    pub fn new(file: &str, cluster: &ClusterId) -> anyhow::Result<Self> {
        let vaults = file.lines().map(|key| Self::of_one_key(key, cluster));
        let mut former = vaults.collect::<anyhow::Result<Vec<_>>>()?;
        let current = former.pop().with_context(|| format!("{KEY_FILE} is empty"))?;
        Ok(Self { former, ..current })
    }

    fn of_one_key(key: &str, cluster: &ClusterId) -> anyhow::Result<Self> {
        let derive = |purpose: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), purpose.as_bytes())
        };
        let cipher = UnboundKey::new(&CHACHA20_POLY1305, derive("secrets").as_ref())
            .ok()
            .context("the key has the wrong size")?;
        let signer =
            hmac::Key::new(hmac::HMAC_SHA256, derive(&format!("tokens of {cluster}")).as_ref());
        Ok(Self { cipher: LessSafeKey::new(cipher), signer, former: Vec::new() })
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
        let value =
            self.decrypt(&hex::decode(&sealed.content).ok()?, associated_data(user, name))?;
        String::from_utf8(value).ok().map(Secret)
    }

    /// Decrypts what follows a nonce, with the current key or else with an earlier one.
    fn decrypt(&self, sealed: &[u8], associated_data: Aad<String>) -> Option<Vec<u8>> {
        let (nonce, ciphertext) = sealed.split_first_chunk()?;
        iter::once(self).chain(self.former.iter().rev()).find_map(|vault| {
            // A try that fails overwrites its buffer.
            let mut buffer = ciphertext.to_vec();
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let associated_data = Aad::from(associated_data.as_ref());
            Some(vault.cipher.open_in_place(nonce, associated_data, &mut buffer).ok()?.to_vec())
        })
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
    pub fn open_variables(&self, user: &UserName, sealed: Vec<u8>) -> Option<Vec<u8>> {
        self.decrypt(&sealed, associated_data_of_variables(user))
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

    /// The attempt that a token was signed for by an earlier key. Whoever has that key can make such
    /// a token, so it proves nothing by itself.
    pub fn former_attempt_of(&self, token: &str) -> Option<AttemptId> {
        self.former.iter().find_map(|vault| vault.attempt_of(token))
    }

    /// The key with which the tasks of one job authenticate `srun` steps to each other. `old_key`
    /// is for a job whose other tasks began before a rotation.
    pub fn step_key(&self, job: JobId, old_key: Option<KeyNumber>) -> Secret {
        let vault = old_key.and_then(|KeyNumber(number)| self.former.get(number)).unwrap_or(self);
        Secret(hex::encode(hmac::sign(&vault.signer, format!("steps.{job}").as_bytes())))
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
    fn a_rotated_vault_opens_old_secrets_and_the_old_key_opens_and_signs_nothing_new() {
        let file = with_new_key("k");
        let [old, new] = [vault("k"), vault(&file)];
        let user = "ann".parse().unwrap();
        let name = "TOKEN".parse().unwrap();
        let [before, after] = [&old, &new].map(|vault| {
            vault.seal(&user, &name, Secret("hunter2".into()), Timestamp::from_millis(0)).unwrap()
        });
        assert!(new.open(&user, &name, &before).is_some());
        assert!(new.open(&user, &name, &after).is_some());
        assert_eq!(old.open(&user, &name, &after), None);

        let attempt = "4-0-1".parse().unwrap();
        let Secret(token) = old.attempt_token(attempt);
        assert_eq!([new.attempt_of(&token), new.former_attempt_of(&token)], [None, Some(attempt)]);
        let job = JobId(4);
        assert_ne!(new.step_key(job, None), old.step_key(job, None));
        assert_eq!(new.step_key(job, Some(previous_key(&file))), old.step_key(job, None));
    }

    #[test]
    fn a_token_stands_for_one_attempt() {
        let attempt = "4-0-1".parse().unwrap();
        let Secret(token) = vault("k").attempt_token(attempt);
        assert_eq!(vault("k").attempt_of(&token), Some(attempt));
        assert_eq!(vault("k").attempt_of(&token.replace("4-0-1", "5-0-1")), None);
    }
}
