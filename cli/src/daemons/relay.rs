//! A login host's relay. It passes each connection to the local socket on to the coordinator, with the
//! uid of the process that connected.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nix::unistd::{Uid, User};
use remuda_client::{Client, Credential, Error, routes};
use remuda_common::{
    base::error::{ErrorCode, UserError},
    protocol::enrollment::{LocalUser, RELAY_PROTOCOL},
};
use reqwest::Upgraded;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional, sink},
    net::{UnixListener, UnixStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::notify_systemd;
use crate::local::paths::Paths;

const CONNECTIONS_PER_USER: usize = 2048;
/// How long a client may take to read a refusal.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How often the relay asks whether the cluster has a new authority.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// The same for a login host that has been removed, whose every request is a refusal in the audit log.
const REFUSED_RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);

/// Opens a connection to the coordinator on behalf of a local user.
async fn connect(coordinator: &Client, uid: u32) -> Result<Upgraded, Error> {
    let lookup = tokio::task::spawn_blocking(move || User::from_uid(Uid::from_raw(uid))).await;
    let Ok(Ok(account)) = lookup else {
        return Err(Error::Unreachable(UserError::new(
            "this machine's name service does not answer",
        )));
    };
    let user = LocalUser { uid, name: account.map(|account| account.name) };
    coordinator.upgrade(routes::agent::relay(&user), RELAY_PROTOCOL).await
}

/// Answers a local client with an HTTP error in the coordinator's place, so that the user sees the cause.
async fn refuse(mut client: UnixStream, error: Error) -> anyhow::Result<()> {
    let (status, default_code) = if error.is_transient() {
        ("503 Service Unavailable", ErrorCode::Unavailable)
    } else {
        ("403 Forbidden", ErrorCode::Forbidden)
    };
    let detail = error.detail().clone().code(error.code().unwrap_or(default_code));
    let body = serde_json::to_string(&detail)?;
    let head = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    // An HTTP client accepts no response before it has sent its request, and none if the socket closes
    // while it is still sending. So the request's first byte is awaited, and the rest is drained.
    client.read_u8().await?;
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
    copy(&mut client, &mut sink()).await?;
    Ok(())
}

async fn relay(coordinator: &Client, mut client: UnixStream, uid: u32) -> anyhow::Result<()> {
    match connect(coordinator, uid).await {
        Ok(mut upstream) => {
            copy_bidirectional(&mut client, &mut upstream).await?;
            Ok(())
        }
        Err(error) => timeout(REFUSAL_TIMEOUT, refuse(client, error)).await?,
    }
}

/// This blocks.
fn save_heads(state_dir: &Path, heads: Vec<String>) -> anyhow::Result<()> {
    let mut credential = Credential::require(state_dir)?;
    credential.set_heads(heads);
    credential.save(state_dir)
}

/// A client with the login host's credential, which keeps the credential's list of heads up to date.
fn coordinator_client(state_dir: PathBuf) -> anyhow::Result<Client> {
    let client = Client::new(Credential::require(&state_dir)?.endpoint())?;
    client.on_heads_changed(move |endpoint| {
        let state_dir = state_dir.clone();
        let heads = endpoint.heads.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = save_heads(&state_dir, heads) {
                tracing::warn!("cannot save the list of heads: {error:#}");
            }
        });
    });
    Ok(client)
}

/// Renews the credential. If that brings a new authority, the client is replaced with one that trusts only that.
async fn renew(state_dir: &Path, coordinator: &watch::Sender<Client>) -> anyhow::Result<()> {
    let directory = state_dir.to_owned();
    let saved = tokio::task::spawn_blocking(move || Credential::require(&directory)).await??;
    let mut credential = saved.clone();
    credential.renew().await?;
    let is_stale = credential.authority != coordinator.borrow().endpoint().authority;
    if is_stale || credential.authority != saved.authority {
        let directory = state_dir.to_owned();
        let renewed = credential.clone();
        let replace = tokio::task::spawn_blocking(move || {
            renewed.save(&directory)?;
            coordinator_client(directory)
        });
        coordinator.send_replace(replace.await??);
    }
    Ok(credential.report_trust().await?)
}

async fn keep_renewed(state_dir: PathBuf, coordinator: watch::Sender<Client>) {
    loop {
        let mut interval = RENEWAL_INTERVAL;
        if let Err(error) = renew(&state_dir, &coordinator).await {
            tracing::debug!("cannot renew the credential: {error:#}");
            if let Some(Error::Unauthenticated(_)) = error.downcast_ref::<Error>() {
                interval = REFUSED_RENEWAL_INTERVAL;
            }
        }
        sleep(interval).await;
    }
}

/// The next connection, and the uid of the process at its other end.
async fn accept(listener: &UnixListener) -> io::Result<(UnixStream, u32)> {
    let (client, _) = listener.accept().await?;
    let uid = client.peer_cred()?.uid();
    Ok((client, uid))
}

pub async fn serve(paths: &Paths) -> anyhow::Result<()> {
    let (sender, coordinator) = watch::channel(coordinator_client(paths.relay_state())?);
    let listener = remuda_coordinator::listen_locally(&paths.socket)?;
    let mut limits_by_uid = BTreeMap::new();
    notify_systemd();
    let url = coordinator.borrow().url();
    tracing::info!("serving {} for {url}", paths.socket.display());
    tokio::spawn(keep_renewed(paths.relay_state(), sender));
    loop {
        let (client, uid) = match accept(&listener).await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("a connection has failed: {error}");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let limit = limits_by_uid
            .entry(uid)
            .or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
        // A connection over its user's limit is closed at once.
        let Ok(permit) = limit.clone().try_acquire_owned() else { continue };
        let coordinator = coordinator.borrow().clone();
        tokio::spawn(async move {
            if let Err(error) = relay(&coordinator, client, uid).await {
                tracing::debug!("a connection of uid {uid} has ended: {error:#}");
            }
            drop(permit);
        });
    }
}
