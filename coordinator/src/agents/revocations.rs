//! Keeps NATS refusing the credentials that the journal has revoked.

use std::{sync::Arc, time::Duration};

use tokio::sync::Mutex;

use crate::{
    auth::credentials::HeadCredentials, leader::Handle, nats::system_account::SystemAccount,
    util::clock::Clock,
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A list of revoked keys, and the connection that it was sent over. After a reconnection the list
/// is sent again, since a server that has restarted may have lost it.
#[derive(PartialEq)]
struct SentList {
    connection: u64,
    keys: Vec<String>,
}

/// Sends the journal's list of revoked keys to NATS.
pub(crate) struct Revocations {
    system: SystemAccount,
    leader: Handle,
    credentials: Arc<HeadCredentials>,
    clock: Clock,
    last_sent: Mutex<Option<SentList>>,
}

impl Revocations {
    pub fn new(
        system: SystemAccount,
        leader: Handle,
        credentials: Arc<HeadCredentials>,
        clock: Clock,
    ) -> Self {
        Self { system, leader, credentials, clock, last_sent: Mutex::default() }
    }

    /// Returns once NATS has cut off every key that the journal has revoked.
    pub async fn enforce(&self) -> anyhow::Result<()> {
        let mut last_sent = self.last_sent.lock().await;
        let current = SentList {
            connection: self.system.times_connected(),
            keys: self.leader.accounts().refused_keys().cloned().collect(),
        };
        if last_sent.as_ref() != Some(&current) {
            // The list of a leader that has been superseded would let some keys back in.
            self.leader.confirm_leadership().await?;
            self.system
                .set_account(&self.credentials.keys, self.clock.now(), &current.keys)
                .await?;
            *last_sent = Some(current);
        }
        Ok(())
    }

    pub async fn keep_enforced(self: Arc<Self>) -> anyhow::Result<()> {
        let mut is_failing = false;
        loop {
            let outcome = self.enforce().await;
            if let Err(error) = &outcome
                && !is_failing
            {
                tracing::warn!("revocations do not hold yet: {error:#}");
            }
            is_failing = outcome.is_err();
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}
