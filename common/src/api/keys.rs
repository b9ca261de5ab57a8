//! The recovery keys that backups are encrypted to, and the rotation of the cluster's own keys.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    auth::users::TokenView,
    base::{
        ids::{NodeName, SecretName, UserName},
        time::Timestamp,
        units::Seconds,
    },
};

/// How long a recovery key may go without a proof before admins are asked for one.
const PROOF_INTERVAL: Seconds = Seconds::days(180);

/// The public half of a key that backups are encrypted to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RecoveryKey {
    /// The first characters of the public key.
    pub id: String,
    /// The public key, as `age-keygen` prints it.
    pub public_key: String,
    pub added_by: UserName,
    pub added_at: Timestamp,
    /// When an admin last proved that they hold the private half.
    pub proved_at: Timestamp,
}

/// What could keep a cluster with these recovery keys from being restored.
pub fn recovery_key_problems(keys: &[RecoveryKey], now: Timestamp) -> Vec<String> {
    if keys.is_empty() {
        return vec!["no recovery key is set, so no backup can be taken".to_owned()];
    }
    let unproved = keys.iter().filter(|key| key.proved_at + PROOF_INTERVAL < now);
    unproved
        .map(|RecoveryKey { id, proved_at, .. }| {
            format!("nobody has shown the private half of recovery key {id} since {proved_at:#}")
        })
        .collect()
}

/// The remedy for each of [`recovery_key_problems`].
pub fn recovery_key_remedy(keys: &[RecoveryKey]) -> &'static str {
    if keys.is_empty() {
        "add one with `remuda recovery-key create` and `remuda recovery-key add`"
    } else {
        "run `remuda recovery-key check` with it, or replace it if it is lost"
    }
}

/// Asks for a challenge that only the holder of a key's private half can answer.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChallengeRequest {
    /// An age public key, which starts with `age1`.
    pub public_key: String,
}

/// A text that is encrypted to one public key. Its answer is valid for ten minutes.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Challenge {
    /// An age file, in base64.
    pub ciphertext: String,
}

/// Proves that the caller holds the private half of a key.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RecoveryKeyProof {
    pub public_key: String,
    /// The decrypted text of a challenge for that key.
    pub answer: String,
}

words!(
    /// How far the latest rotation has come. While it is `preparing`, the heads get the new keys.
    /// While it is `switching`, they restart with them.
    RotationState {
        Never = "never",
        Preparing = "preparing",
        Switching = "switching",
        Done = "done",
    }
);

/// The latest rotation of the cluster's keys, and what is left to do after it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Rotation {
    pub state: RotationState,
    /// Why a rotation that is `preparing` cannot go on yet.
    pub waiting_for: Option<String>,
    /// When the last rotation was completed.
    pub finished_at: Option<Timestamp>,
    /// The heads that got the new keys. Empty if the cluster had only one head.
    pub heads: Vec<NodeName>,
    /// The nodes and login hosts that still trust an earlier certificate authority. Each follows at
    /// its next contact.
    pub machines_behind: Vec<NodeName>,
    /// The secrets that the earlier keys could decrypt, and that have not been set again since.
    pub secrets_to_replace: Vec<UserSecret>,
    /// The head tokens and monitoring credentials that the last rotation revoked.
    pub revoked_tokens: Vec<TokenView>,
    /// What a rotation cannot change in this cluster, and an admin has to.
    pub not_changed: Vec<String>,
}

/// One user's secret, without its value.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserSecret {
    pub user: UserName,
    pub name: SecretName,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_key_and_a_key_that_has_long_gone_unproved_are_problems() {
        let proved_at = Timestamp::from_millis(1_900_000_000_000);
        let keys = [RecoveryKey {
            id: "age1a".to_owned(),
            public_key: "age1ab".to_owned(),
            added_by: UserName::root(),
            added_at: proved_at,
            proved_at,
        }];
        assert!(recovery_key_problems(&[], proved_at)[0].contains("no recovery key"));
        assert!(recovery_key_problems(&keys, proved_at + Seconds::days(179)).is_empty());
        assert!(recovery_key_problems(&keys, proved_at + Seconds::days(181))[0].contains("age1a"));
    }
}
