//! The leader's part in a rotation of the keys.
//!
//! 1. An admin's request is journalled.
//! 2. The leader makes new keys, and hands them to every head, as `key_handover` describes.
//! 3. Once all heads have them, the leader journals their id, and restarts with them. The others follow.
//! 4. The first leader with the new keys revokes what the old ones leave behind, before it serves anyone.
//!
//! A new leader goes on from the journalled phase. In step 2, it starts again with keys of its own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use remuda_client::lock;
use remuda_common::{
    auth::users::TokenKind,
    base::error::UserError,
    protocol::heads::{Head, HeadId, Roster},
};
use tokio::{sync::Notify, task::spawn_blocking, time::sleep};

use super::{KeyHandover, MembershipStore};
use crate::{
    auth::{
        age_keys::PublicKey, credentials::HeadCredentials, keys::KeysId, next_keys::NextKeys,
        rotation::Phase, vault,
    },
    config::Config,
    error::RunError,
    leader::{CommandError, Handle},
};

const ANSWER_DELAY: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// New keys, and the heads that may have them.
struct Offer {
    id: KeysId,
    /// The keys as JSON.
    text: String,
    roster: Arc<Roster>,
}

/// Carries out the rotations of one leader.
pub(crate) struct Rotator {
    config: Arc<Config>,
    credentials: Arc<HeadCredentials>,
    membership: MembershipStore,
    handover: Arc<KeyHandover>,
    leader: Handle,
    requested: Notify,
    /// The next keys, encrypted for each head that has yet to stage them.
    encrypted: Mutex<BTreeMap<HeadId, String>>,
    waiting_for: Mutex<Option<String>>,
}

impl Rotator {
    pub fn new(
        config: Arc<Config>,
        credentials: Arc<HeadCredentials>,
        membership: MembershipStore,
        handover: Arc<KeyHandover>,
        leader: Handle,
    ) -> Self {
        Self {
            config,
            credentials,
            membership,
            handover,
            leader,
            requested: Notify::new(),
            encrypted: Mutex::default(),
            waiting_for: Mutex::default(),
        }
    }

    /// Step 1. It refuses a rotation that could only wait.
    pub async fn request(&self) -> Result<(), CommandError> {
        if self.config.text.is_none() || !self.config.is_encrypted() {
            let message = "only a cluster that `remuda init` has set up can rotate its keys";
            return Err(CommandError::Conflict(UserError::new(message)));
        }
        let roster = self.leader.roster();
        for head in self.other_heads(&roster) {
            if let Err(error) = self.handover.ask(head).await {
                let name = &head.name;
                let error = UserError::new(format!("head {name} cannot take new keys: {error:#}"))
                    .hint(format!("start or upgrade it, or run `remuda head remove {name}`"));
                return Err(CommandError::Conflict(error));
            }
        }
        let outcome = self.leader.request_rotation().await;
        // A request that has timed out may still have been journalled.
        self.requested.notify_one();
        outcome
    }

    /// The next keys for a head's report to take back, while that head lacks them.
    pub fn keys_for(&self, head: &HeadId) -> Option<String> {
        lock(&self.encrypted).get(head).cloned()
    }

    /// Why step 2 is not done yet.
    pub fn waiting_for(&self) -> Option<String> {
        lock(&self.waiting_for).clone()
    }

    /// For a leader that serves nobody yet: takes up step 3 or does step 4, if a rotation has come
    /// that far. Returns whether it has finished one.
    pub async fn resume(&self) -> Result<bool, RunError> {
        let Phase::Switching(id) = self.leader.rotation().await?.phase else { return Ok(false) };
        let keys = &self.credentials.keys;
        if keys.id() == id {
            // NATS now refuses the monitoring credentials anyway, unless it is the site's own.
            let kinds: &[TokenKind] = if keys.uses_site_nats() {
                &[TokenKind::Head]
            } else {
                &[TokenKind::Head, TokenKind::Monitor]
            };
            let old_key = vault::previous_key(&self.credentials.vault_key);
            self.leader.finish_rotation(kinds, old_key).await?;
            return Ok(true);
        }
        if self.handover.has_staged(id) {
            self.handover.switch_to(id).await?;
        }
        // This head was restored from a backup, which holds no staged keys.
        self.leader.restart_rotation().await?;
        Ok(false)
    }

    /// Steps 2 and 3. It ends only in order to restart the coordinator.
    pub async fn run(&self) -> Result<(), RunError> {
        let mut offer = None;
        loop {
            match self.advance(&mut offer).await {
                Ok(Some(id)) => return self.handover.switch_to(id).await,
                Ok(None) => {
                    self.requested.notified().await;
                    // A lone head would otherwise restart before it had answered and audited the request.
                    sleep(ANSWER_DELAY).await;
                }
                Err(error) => {
                    *lock(&self.waiting_for) = Some(format!("{error:#}"));
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Returns the keys to switch to, or `None` if no rotation is wanted. An error says what it waits for.
    async fn advance(&self, offer: &mut Option<Offer>) -> anyhow::Result<Option<KeysId>> {
        match self.leader.rotation().await?.phase {
            Phase::Idle => return Ok(None),
            Phase::Switching(id) => return Ok(Some(id)),
            Phase::Preparing => {}
        }
        let roster = self.leader.roster();
        // A head that has just been removed may have the keys of an earlier offer.
        let offer = match offer.take_if(|offer| offer.roster == roster) {
            Some(current) => offer.insert(current),
            None => offer.insert(self.make_offer(roster).await.context("cannot make new keys")?),
        };
        let mut outcome = Ok(());
        for head in self.other_heads(&offer.roster) {
            let handed = self.hand_over(offer, head).await;
            outcome = outcome.and(handed.with_context(|| format!("head {}", head.name)));
        }
        outcome?;
        let is_decided = self.leader.switch_keys(offer.id, offer.roster.clone()).await?;
        anyhow::ensure!(is_decided, "the heads have just changed");
        Ok(Some(offer.id))
    }

    async fn make_offer(&self, roster: Arc<Roster>) -> anyhow::Result<Offer> {
        lock(&self.encrypted).clear();
        let config = self.config.clone();
        let credentials = self.credentials.clone();
        let keys = spawn_blocking(move || NextKeys::generate(&config, &credentials)).await??;
        let offer = Offer { id: keys.id()?, text: serde_json::to_string(&keys)?, roster };
        self.handover.stage(keys).await?;
        Ok(offer)
    }

    /// Succeeds if a head has staged the keys, and otherwise leaves them for its next report.
    async fn hand_over(&self, offer: &Offer, head: &Head) -> anyhow::Result<()> {
        let report = self.handover.ask(head).await?;
        if report.staged.contains(&offer.id) {
            lock(&self.encrypted).remove(&head.id);
            return Ok(());
        }
        let ciphertext = report.public_key.parse::<PublicKey>()?.encrypt(&offer.text)?;
        lock(&self.encrypted).insert(head.id.clone(), ciphertext);
        anyhow::bail!("it has not stored the new keys yet")
    }

    fn other_heads<'a>(&self, roster: &'a Roster) -> Vec<&'a Head> {
        let membership = self.membership.get();
        roster.heads.iter().filter(|head| head.id != membership.id).collect()
    }
}
