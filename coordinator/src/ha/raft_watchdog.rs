//! Finds a nats-server that cannot take part in Raft.
//!
//! When nats-server 2.10 starts, the sender of its Raft messages may look for the system account a
//! moment before that account is set. It then drops every message until the next start, while the
//! server looks healthy in every other way.

use std::time::Duration;

use futures_util::{StreamExt, stream::select_all};
use remuda_common::protocol::heads::HeadId;

use crate::{
    Keys,
    auth::tls,
    config::Config,
    nats::{
        connection::{Bus, Login, Traffic},
        server_config,
    },
};

/// A leader and its followers speak every second, and a server without a leader asks for votes within nine.
const SPEAKS_WITHIN: Duration = Duration::from_secs(12);
const ENTRIES: &str = "$NRG.AE._meta_";
const VOTES_AND_ANSWERS: [&str; 2] = ["$NRG.V._meta_", "$NRG.R.*"];

/// Whether a head's own server, which has just started as one of a cluster, sends no Raft messages.
pub async fn is_mute(config: &Config, keys: &Keys, head: &HeadId) -> anyhow::Result<bool> {
    let authority = tls::authority(config)?;
    let credentials = keys.system_credentials()?;
    let login = Login { urls: config.nats.clone(), authority, credentials };
    let client = Bus::connect(&login, Traffic::System).await?.client;
    if !client.server_info().version.starts_with("2.10.") {
        return Ok(false);
    }
    let mut subscriptions = Vec::new();
    for subject in VOTES_AND_ANSWERS.into_iter().chain([ENTRIES]) {
        subscriptions.push(client.subscribe(subject).await?);
    }
    let id = server_config::peer_id(head).into_bytes();
    // Entries begin with their sender, and may name any server after that.
    let speaks = select_all(subscriptions).any(async |message| match message.subject.as_str() {
        ENTRIES => message.payload.starts_with(&id),
        _ => message.payload.windows(id.len()).any(|part| part == id),
    });
    Ok(tokio::time::timeout(SPEAKS_WITHIN, speaks).await.is_err())
}
