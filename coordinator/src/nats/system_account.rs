//! What the coordinator asks of nats-server itself: revocations, its settings and its peers.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use remuda_common::{
    base::time::Timestamp, node::doctor::NatsServerFacts, protocol::heads::HeadId,
};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    auth::keys::Keys,
    nats::{
        connection::{Bus, Login, Publisher, Traffic},
        server_config::peer_id,
    },
};

/// JetStream's error code for removing a server that has already been removed.
const NOT_A_MEMBER: u32 = 10_044;
const FIRST_REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to wait for another server's reply, once one server has replied.
const FURTHER_REPLY_TIMEOUT: Duration = Duration::from_millis(300);

/// A connection to nats-server's system account.
#[derive(Clone)]
pub(crate) struct SystemAccount {
    bus: Bus,
}

impl SystemAccount {
    pub async fn connect(login: &Login) -> anyhow::Result<Self> {
        Ok(Self { bus: Bus::connect(login, Traffic::System).await? })
    }

    /// Rises whenever the connection is made again, perhaps to a server that has restarted.
    pub fn times_connected(&self) -> u64 {
        self.bus.times_connected()
    }

    /// Sends a request, and fails if the server reports an error.
    async fn request(&self, subject: String, payload: String) -> anyhow::Result<()> {
        self.bus.require_connection()?;
        ensure!(
            payload.len() <= self.bus.client.max_payload(),
            "it is more than nats-server's max_payload"
        );
        let reply = self.bus.client.request(subject, payload.into()).await?;
        let answer: Value = serde_json::from_slice(&reply.payload)?;
        ensure!(
            answer["error"].is_null() || answer["error"]["err_code"] == NOT_A_MEMBER,
            "nats-server answers: {}",
            answer["error"]["description"]
        );
        Ok(())
    }

    /// Replaces the definition of remuda's account. NATS disconnects whoever uses a `revoked` key.
    pub async fn set_account(
        &self,
        keys: &Keys,
        now: Timestamp,
        revoked: &[String],
    ) -> anyhow::Result<()> {
        let update =
            self.request("$SYS.REQ.CLAIMS.UPDATE".to_owned(), keys.account_jwt(now, revoked)?);
        update.await.context("cannot update remuda's account in NATS")
    }

    /// Removes a server from JetStream. Its replicas go to the next server that joins.
    pub async fn remove_server(&self, peer_id: &str) -> anyhow::Result<()> {
        let request = serde_json::json!({ "peer_id": peer_id }).to_string();
        self.request("$JS.API.SERVER.REMOVE".to_owned(), request)
            .await
            .context("NATS does not let go of its server")
    }

    /// The status (`varz`) of each server that replies.
    async fn server_statuses(&self) -> anyhow::Result<Vec<Value>> {
        let client = &self.bus.client;
        let inbox = client.new_inbox();
        let mut wait = FIRST_REPLY_TIMEOUT;
        let mut statuses = Vec::new();
        let mut replies = client.subscribe(inbox.clone()).await?;
        client.publish_with_reply("$SYS.REQ.SERVER.PING.VARZ", inbox, "".into()).await?;
        while let Ok(Some(answer)) = timeout(wait, replies.next()).await {
            statuses.push(serde_json::from_slice::<Value>(&answer.payload)?["data"].take());
            wait = FURTHER_REPLY_TIMEOUT;
        }
        ensure!(
            !statuses.is_empty(),
            self.bus.outage().unwrap_or_else(|| "no nats-server answers".to_owned())
        );
        Ok(statuses)
    }

    /// What `remuda doctor` checks about each server.
    pub async fn facts(&self) -> anyhow::Result<Vec<NatsServerFacts>> {
        let facts = |server: &Value| {
            let text = |key: &str| server[key].as_str().unwrap_or_default().to_owned();
            let storage = &server["jetstream"]["config"];
            let syncs_always = storage.is_null() || storage["sync_always"] == true;
            NatsServerFacts { server: text("server_name"), version: text("version"), syncs_always }
        };
        Ok(self.server_statuses().await?.iter().map(facts).collect())
    }

    /// The peer ids of the servers that JetStream counts on, whether they run or not.
    pub async fn members(&self) -> anyhow::Result<BTreeSet<String>> {
        let mut members = BTreeSet::new();
        for server in self.server_statuses().await? {
            // Only the leader of JetStream's own Raft group lists replicas, and it leaves itself out.
            let Some(replicas) = server["jetstream"]["meta"]["replicas"].as_array() else {
                continue;
            };
            members.extend(
                replicas.iter().filter_map(|replica| replica["peer"].as_str()).map(str::to_owned),
            );
            if let Some(name) = server["server_name"].as_str() {
                members.insert(peer_id(&HeadId(name.to_owned())));
            }
        }
        Ok(members)
    }
}
