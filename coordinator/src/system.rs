//! What the coordinator asks of nats-server itself: revocations, its settings and its peers.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use futures_util::StreamExt;
use remuda_common::{checkup::BusFacts, heads::HeadId, time::Timestamp};
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};

use crate::{
    Services,
    bus::{Bus, Login, Post, Traffic},
    keys::Keys,
};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The answer to removing a server twice.
const NOT_A_MEMBER: u32 = 10_044;
/// For the other servers of a cluster, once one has answered.
const STRAGGLERS: Duration = Duration::from_millis(300);

pub(crate) struct System {
    bus: Bus,
    /// The revoked keys that NATS has been told, and over which of the connections to it.
    told: Mutex<Option<(u64, Vec<String>)>>,
}

impl System {
    pub async fn connect(login: &Login) -> anyhow::Result<Self> {
        Ok(Self { bus: Bus::connect(login, Traffic::System).await?, told: Mutex::default() })
    }

    async fn ask(&self, subject: String, payload: String) -> anyhow::Result<()> {
        if let Some(outage) = self.bus.outage() {
            bail!(outage);
        }
        ensure!(
            payload.len() <= self.bus.client.max_payload(),
            "it is more than nats-server's max_payload"
        );
        let answer: Value = serde_json::from_slice(
            &self.bus.client.request(subject, payload.into()).await?.payload,
        )?;
        ensure!(
            answer["error"].is_null() || answer["error"]["err_code"] == NOT_A_MEMBER,
            "nats-server answers: {}",
            answer["error"]["description"]
        );
        Ok(())
    }

    pub async fn set_account(
        &self,
        keys: &Keys,
        now: Timestamp,
        revoked: &[String],
    ) -> anyhow::Result<()> {
        let update = self.ask("$SYS.REQ.CLAIMS.UPDATE".to_owned(), keys.account_jwt(now, revoked)?);
        update.await.context("cannot update remuda's account in NATS")
    }

    /// Its replicas go to the next server that joins.
    pub async fn remove_server(&self, head: &HeadId) -> anyhow::Result<()> {
        let request = serde_json::json!({ "peer": head }).to_string();
        self.ask("$JS.API.SERVER.REMOVE".to_owned(), request)
            .await
            .context("NATS does not let go of its server")
    }

    pub async fn facts(&self) -> anyhow::Result<Vec<BusFacts>> {
        let client = &self.bus.client;
        let (inbox, mut patience, mut all) = (client.new_inbox(), 10 * STRAGGLERS, Vec::new());
        let mut answers = client.subscribe(inbox.clone()).await?;
        client.publish_with_reply("$SYS.REQ.SERVER.PING.VARZ", inbox, "".into()).await?;
        while let Ok(Some(answer)) = timeout(patience, answers.next()).await {
            let answer: Value = serde_json::from_slice(&answer.payload)?;
            let text = |key: &str| answer["data"][key].as_str().unwrap_or_default().to_owned();
            let storage = &answer["data"]["jetstream"]["config"];
            let syncs_always = storage.is_null() || storage["sync_always"] == true;
            all.push(BusFacts {
                server: text("server_name"),
                version: text("version"),
                syncs_always,
            });
            patience = STRAGGLERS;
        }
        ensure!(
            !all.is_empty(),
            self.bus.outage().unwrap_or_else(|| "no nats-server answers".to_owned())
        );
        Ok(all)
    }
}

/// When this returns, NATS has cut off all that the journal has revoked.
pub(crate) async fn enforce_revocations(services: &Services) -> anyhow::Result<()> {
    let system = &services.system;
    let mut told = system.told.lock().await;
    let revoked = Vec::from_iter(services.leader.accounts().revoked_keys().cloned());
    let current = (system.bus.times_connected(), revoked);
    if told.as_ref() != Some(&current) {
        // The list of a leader that has been superseded would let some back in.
        services.leader.prove().await?;
        system.set_account(&services.head.keys, services.clock.latest(), &current.1).await?;
        *told = Some(current);
    }
    Ok(())
}

/// A server that comes back may have lost them.
pub(crate) async fn keep_revocations_enforced(services: Arc<Services>) -> anyhow::Result<()> {
    let mut is_failing = false;
    loop {
        let outcome = enforce_revocations(&services).await;
        if let Some(error) = outcome.as_ref().err().filter(|_| !is_failing) {
            tracing::warn!("revocations do not hold yet: {error:#}");
        }
        is_failing = outcome.is_err();
        tokio::time::sleep(RETRY_AFTER).await;
    }
}
