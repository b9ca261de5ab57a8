//! What the coordinator asks of nats-server itself: revocations, its settings and its peers.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use remuda_common::{base::time::Timestamp, node::doctor::BusFacts, protocol::heads::HeadId};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    auth::keys::Keys,
    nats::{
        connection::{Bus, Login, Publisher, Traffic},
        server_config::peer_id,
    },
};

/// The answer to removing a server twice.
const NOT_A_MEMBER: u32 = 10_044;
/// For the other servers of a cluster, once one has answered.
const STRAGGLERS: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub(crate) struct System {
    bus: Bus,
}

impl System {
    pub async fn connect(login: &Login) -> anyhow::Result<Self> {
        Ok(Self { bus: Bus::connect(login, Traffic::System).await? })
    }

    /// Rises whenever the connection is made again, perhaps to a server that has restarted.
    pub fn times_connected(&self) -> u64 {
        self.bus.times_connected()
    }

    async fn ask(&self, subject: String, payload: String) -> anyhow::Result<()> {
        self.bus.require_connection()?;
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
    pub async fn remove_server(&self, peer_id: &str) -> anyhow::Result<()> {
        let request = serde_json::json!({ "peer_id": peer_id }).to_string();
        self.ask("$JS.API.SERVER.REMOVE".to_owned(), request)
            .await
            .context("NATS does not let go of its server")
    }

    /// What each server that answers says of itself.
    async fn ask_all(&self) -> anyhow::Result<Vec<Value>> {
        let client = &self.bus.client;
        let inbox = client.new_inbox();
        let mut patience = 10 * STRAGGLERS;
        let mut all = Vec::new();
        let mut answers = client.subscribe(inbox.clone()).await?;
        client.publish_with_reply("$SYS.REQ.SERVER.PING.VARZ", inbox, "".into()).await?;
        while let Ok(Some(answer)) = timeout(patience, answers.next()).await {
            all.push(serde_json::from_slice::<Value>(&answer.payload)?["data"].take());
            patience = STRAGGLERS;
        }
        ensure!(
            !all.is_empty(),
            self.bus.outage().unwrap_or_else(|| "no nats-server answers".to_owned())
        );
        Ok(all)
    }

    pub async fn facts(&self) -> anyhow::Result<Vec<BusFacts>> {
        let facts = |server: &Value| {
            let text = |key: &str| server[key].as_str().unwrap_or_default().to_owned();
            let storage = &server["jetstream"]["config"];
            let syncs_always = storage.is_null() || storage["sync_always"] == true;
            BusFacts { server: text("server_name"), version: text("version"), syncs_always }
        };
        Ok(self.ask_all().await?.iter().map(facts).collect())
    }

    /// The peer ids of those that JetStream counts on, whether they run or not.
    pub async fn members(&self) -> anyhow::Result<BTreeSet<String>> {
        let servers = self.ask_all().await?;
        let groups = servers.iter().map(|server| &server["jetstream"]["meta"]);
        let peers = groups.flat_map(|it| it["replicas"].as_array().into_iter().flatten());
        let leaders = servers.iter().filter(|it| it["jetstream"]["meta"]["replicas"].is_array());
        let leaders =
            leaders.filter_map(|it| Some(peer_id(&HeadId(it["server_name"].as_str()?.to_owned()))));
        Ok(peers.filter_map(|it| Some(it["peer"].as_str()?.to_owned())).chain(leaders).collect())
    }
}
