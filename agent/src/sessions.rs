//! Connects the init of a running task to the coordinator, when that asks.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use futures_util::StreamExt;
use nix::fcntl::OFlag;
use remuda_client::{Client, routes};
use remuda_common::protocol::agent::{SESSION_PROTOCOL, SessionRequest};
use remuda_wire::setup::SOCKET;
use reqwest::Upgraded;
use tokio::{
    io::copy_bidirectional,
    net::UnixStream,
    time::{Instant, sleep},
};

use crate::{Node, attempt::mounts::path_of, off_thread};

const AT_ONCE: usize = 2048;
/// A container counts as running a moment before its init listens.
const INIT_LISTENS_WITHIN: Duration = Duration::from_secs(5);

pub(crate) async fn serve(node: &Arc<Node>, dials: async_nats::Subscriber) -> anyhow::Result<()> {
    let handle = async |message: async_nats::Message| {
        let joined = async { join(node, serde_json::from_slice(&message.payload)?).await }.await;
        if let Some(reply) = message.reply {
            let refusal =
                joined.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
            node.bus.send(reply.into_string(), refusal.into()).await;
        }
        if let Ok((mut init, mut coordinator)) = joined
            && let Err(error) = copy_bidirectional(&mut init, &mut coordinator).await
        {
            tracing::debug!("a session has ended: {error}");
        }
    };
    dials.for_each_concurrent(AT_ONCE, handle).await;
    anyhow::bail!("the connection to NATS was closed")
}

/// The job can put anything in the socket's place, such as a link to Docker's.
fn open_socket(directory: &Path) -> io::Result<File> {
    let handle = File::options()
        .read(true)
        .custom_flags((OFlag::O_PATH | OFlag::O_NOFOLLOW).bits())
        .open(directory.join(SOCKET))?;
    if handle.metadata()?.file_type().is_socket() {
        Ok(handle)
    } else {
        Err(io::Error::other("its socket has been replaced"))
    }
}

async fn join(
    node: &Node,
    SessionRequest { attempt, link }: SessionRequest,
) -> anyhow::Result<(UnixStream, Upgraded)> {
    let directory = node.store.attempt(attempt).scratch("run");
    let give_up_at = Instant::now() + INIT_LISTENS_WITHIN;
    let connect = async || {
        let directory = directory.clone();
        let handle = off_thread(move || open_socket(&directory)).await?;
        UnixStream::connect(path_of(&handle)).await
    };
    let init = loop {
        match connect().await {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && Instant::now() < give_up_at =>
            {
                sleep(Duration::from_millis(20)).await
            }
            connected => {
                break connected.context("the task takes no session, and has probably ended")?;
            }
        }
    };
    let coordinator = off_thread(|| Client::new(link)).await?;
    Ok((init, coordinator.upgrade(routes::agent::answer_session(), SESSION_PROTOCOL).await?))
}
