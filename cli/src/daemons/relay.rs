//! On a login host: passes each local connection on to the coordinator, with the uid at its other end.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use nix::unistd::{Uid, User};
use remuda_client::{Credential, Endpoint, Error};
use remuda_common::{
    base::error::UserError,
    protocol::enrollment::{LocalUser, RELAY_PROTOCOL},
};
use reqwest::Upgraded;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional, sink},
    net::UnixStream,
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::local::paths::Paths;

const CONNECTIONS_PER_USER: usize = 2048;
const TIMEOUT: Duration = Duration::from_secs(10);

async fn open(coordinator: &Endpoint, uid: u32) -> Result<Upgraded, Error> {
    let found = tokio::task::spawn_blocking(move || User::from_uid(Uid::from_raw(uid))).await;
    let Ok(Ok(found)) = found else {
        return Err(Error::Unreachable("this machine's name service does not answer".to_owned()));
    };
    let request =
        coordinator.get("agent/relay").query(&LocalUser { uid, name: found.map(|user| user.name) });
    coordinator.upgrade(request, RELAY_PROTOCOL).await
}

/// In the coordinator's place, so that the user sees the cause.
async fn refuse(mut client: UnixStream, error: Error) -> anyhow::Result<()> {
    let (status, mistake) = match error {
        Error::Unreachable(cause) | Error::Interrupted(cause) => {
            ("503 Service Unavailable", UserError::new(cause))
        }
        Error::UserError(mistake)
        | Error::Unknown(mistake)
        | Error::Failed(mistake)
        | Error::Gone(mistake) => ("403 Forbidden", mistake),
    };
    let body = serde_json::to_string(&mistake)?;
    let head = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    // A client takes no answer before it has asked, and none from a socket that has closed on its request.
    client.read_u8().await?;
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
    Ok(copy(&mut client, &mut sink()).await.map(drop)?)
}

async fn carry(coordinator: &Endpoint, mut client: UnixStream, uid: u32) -> anyhow::Result<()> {
    match open(coordinator, uid).await {
        Ok(mut onward) => Ok(copy_bidirectional(&mut client, &mut onward).await.map(drop)?),
        Err(error) => timeout(TIMEOUT, refuse(client, error)).await?,
    }
}

pub async fn serve(paths: &Paths) -> anyhow::Result<()> {
    let directory = paths.relay_state();
    let credential = Credential::require(&paths.relay_state())?;
    let coordinator = Endpoint::new(credential.link())?;
    coordinator.remember_with(move |link| {
        let directory = directory.clone();
        let heads = link.heads.clone();
        tokio::task::spawn_blocking(move || {
            let saved = Credential::require(&directory).and_then(|mut own| {
                own.set_heads(heads);
                own.save(&directory)
            });
            saved
                .unwrap_or_else(|error| tracing::warn!("cannot save the list of heads: {error:#}"));
        });
    });
    let listener = remuda_coordinator::listen_locally(&paths.socket)?;
    let mut allowances = BTreeMap::new();
    tracing::info!("serving {} for {}", paths.socket.display(), coordinator.link.url);
    loop {
        let (uid, client) = match listener
            .accept()
            .await
            .and_then(|(client, _)| Ok((client.peer_cred()?.uid(), client)))
        {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("a connection has failed: {error}");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let allowance =
            allowances.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
        let (Ok(place), coordinator) = (allowance.clone().try_acquire_owned(), coordinator.clone())
        else {
            continue;
        };
        tokio::spawn(async move {
            if let Err(error) = carry(&coordinator, client, uid).await {
                tracing::debug!("a connection of uid {uid} has ended: {error:#}");
            }
            drop(place);
        });
    }
}
