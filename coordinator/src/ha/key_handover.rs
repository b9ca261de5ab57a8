//! How new keys reach a head, and how the head knows when to use them.
//!
//! Whoever has a removed head's disk can call the leader as any head, and can read and write the journal.
//! So neither way may carry keys that the old ones open, or say whom to give them to. Instead, each head
//! keeps a key of its own in memory, and the leader fetches the public half by calling that head's
//! address in the roster. In the same way, a head switches only when a head that it has called has switched.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use remuda_client::bus::provider;
use remuda_common::protocol::heads::{Head, HeadId};
use rustls::{ClientConfig, pki_types::ServerName};
use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;

use super::Endpoints;
use crate::{
    auth::{
        age_keys::PrivateKey,
        keys::KeysId,
        next_keys::{self, NextKeys},
        tls::{self, KEYS_PROTOCOL},
    },
    error::RunError,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPORT_BYTES: u64 = 64 << 10;

/// What a head tells anyone who asks about its keys. None of it is secret.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeyReport {
    head: HeadId,
    /// The key to encrypt new keys to.
    pub(super) public_key: String,
    current: KeysId,
    pub(super) staged: BTreeSet<KeysId>,
}

/// This head's side of a rotation, whether it leads or not.
pub(crate) struct KeyHandover {
    state_dir: PathBuf,
    endpoints: Endpoints,
    current: KeysId,
    private_key: PrivateKey,
    public_key: String,
    staged: watch::Sender<BTreeSet<KeysId>>,
}

impl KeyHandover {
    /// This blocks.
    pub fn open(state_dir: PathBuf, endpoints: Endpoints, current: KeysId) -> anyhow::Result<Self> {
        let staged = watch::Sender::new(next_keys::staged(&state_dir)?);
        let private_key = PrivateKey::generate();
        let public_key = private_key.public().to_string();
        Ok(Self { state_dir, endpoints, current, private_key, public_key, staged })
    }

    pub fn report(&self) -> KeyReport {
        KeyReport {
            head: self.endpoints.membership.get().id.clone(),
            public_key: self.public_key.clone(),
            current: self.current,
            staged: self.staged.borrow().clone(),
        }
    }

    pub(super) fn has_staged(&self, id: KeysId) -> bool {
        self.staged.borrow().contains(&id)
    }

    pub(super) async fn stage(&self, keys: NextKeys) -> anyhow::Result<()> {
        let id = keys.id()?;
        if !self.has_staged(id) {
            let state_dir = self.state_dir.clone();
            spawn_blocking(move || keys.stage(&state_dir)).await??;
            self.staged.send_modify(|staged| {
                staged.insert(id);
            });
        }
        Ok(())
    }

    /// Stages the keys that the leader has encrypted for this head.
    pub(super) async fn receive(&self, ciphertext: &str) -> anyhow::Result<()> {
        self.stage(serde_json::from_str(&self.private_key.decrypt(ciphertext)?)?).await
    }

    /// Commits to staged keys. The error that it returns restarts the coordinator, which installs them.
    pub(super) async fn switch_to(&self, id: KeysId) -> Result<(), RunError> {
        let state_dir = self.state_dir.clone();
        spawn_blocking(move || next_keys::commit(&state_dir, id)).await??;
        Err(RunError::Restart("this head switches to new keys"))
    }

    /// The heads of this head's roster, apart from itself.
    fn other_heads(&self) -> Vec<Head> {
        let membership = self.endpoints.membership.get();
        membership.roster.heads.iter().filter(|head| head.id != membership.id).cloned().collect()
    }

    /// Switches to staged keys as soon as another head uses them. It needs neither NATS nor a leader,
    /// because a head that is the last to switch has lost both.
    pub async fn follow_other_heads(self: Arc<Self>) -> Result<(), RunError> {
        let mut staged = self.staged.subscribe();
        staged
            .wait_for(|staged| !staged.is_empty())
            .await
            .map(drop)
            .map_err(anyhow::Error::from)?;
        loop {
            for head in self.other_heads() {
                match self.ask(&head).await {
                    Ok(report) if self.has_staged(report.current) => {
                        return self.switch_to(report.current).await;
                    }
                    Ok(_) => {}
                    Err(error) => {
                        tracing::debug!("{} does not name its keys: {error:#}", head.name)
                    }
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Calls another head at its address in the roster.
    pub(super) async fn ask(&self, head: &Head) -> anyhow::Result<KeyReport> {
        let report = timeout(TIMEOUT, self.fetch_report(&head.url)).await;
        let report = report.ok().context("it does not answer")??;
        ensure!(report.head == head.id, "another head answers at {}", head.url);
        Ok(report)
    }

    async fn fetch_report(&self, url: &str) -> anyhow::Result<KeyReport> {
        let url = url::Url::parse(url)?;
        let host = url.host_str().context("its URL has no host")?.trim_matches(['[', ']']);
        let port = url.port_or_known_default().context("its URL has no port")?;
        let authority = self.endpoints.authority.clone();
        let roots = spawn_blocking(move || tls::client_roots(authority.as_deref())).await??;
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![KEYS_PROTOCOL.to_vec()];

        let name = ServerName::try_from(host.to_owned())?;
        let stream = TcpStream::connect((host, port)).await?;
        let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await?;
        ensure!(stream.get_ref().1.alpn_protocol().is_some(), "its release cannot rotate keys");
        let mut report = Vec::new();
        stream.take(MAX_REPORT_BYTES).read_to_end(&mut report).await?;
        Ok(serde_json::from_slice(&report)?)
    }
}
