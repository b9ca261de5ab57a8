//! Challenges by which an admin proves that they hold the private half of a recovery key, without
//! sending it. An answer is signed, so no challenge has to be remembered.

use remuda_common::base::{error::UserError, time::Timestamp, units::Seconds};
use ring::hmac;

use super::{accounts::random_secret, age_keys::PublicKey};

const LIFE: Seconds = Seconds::minutes(10);

/// Makes challenges and checks their answers, for as long as this coordinator leads.
pub(crate) struct Challenges(hmac::Key);

impl Default for Challenges {
    fn default() -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, random_secret().as_bytes()))
    }
}

impl Challenges {
    /// An answer, encrypted to `key`.
    pub fn make(&self, key: &PublicKey, now: Timestamp) -> anyhow::Result<String> {
        let expires = (now + LIFE).millis();
        let signature = hmac::sign(&self.0, format!("{expires} {key}").as_bytes());
        key.encrypt(&format!("{expires}.{}", hex::encode(signature)))
    }

    pub fn check(&self, key: &PublicKey, answer: &str, now: Timestamp) -> Result<(), UserError> {
        match self.expiry_of(key, answer.trim()) {
            Some(expires) if now <= expires => Ok(()),
            _ => Err(UserError::new("that answers no current challenge for this key")
                .hint("try again; a challenge ends after ten minutes, or when the leader changes")),
        }
    }

    fn expiry_of(&self, key: &PublicKey, answer: &str) -> Option<Timestamp> {
        let (expires, signature) = answer.split_once('.')?;
        let signature = hex::decode(signature).ok()?;
        hmac::verify(&self.0, format!("{expires} {key}").as_bytes(), &signature).ok()?;
        Some(Timestamp::from_millis(expires.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::auth::age_keys::PrivateKey;

    #[test]
    fn an_answer_proves_one_key_for_a_while() {
        let challenges = Challenges::default();
        let key = PrivateKey::generate();
        let now = Timestamp::from_millis(1_900_000_000_000);
        let answer = key.decrypt(&challenges.make(&key.public(), now).unwrap()).unwrap();
        assert!(challenges.check(&key.public(), &answer, now).is_ok());
        assert!(challenges.check(&PrivateKey::generate().public(), &answer, now).is_err());
        assert!(challenges.check(&key.public(), &answer, now + Seconds::minutes(11)).is_err());
    }
}
