//! Connects the init of a running task to the coordinator, when the coordinator asks for a session.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use async_nats::{Message, Subscriber};
use backon::{ConstantBuilder, Retryable};
use futures_util::StreamExt;
use nix::fcntl::OFlag;
use remuda_client::{Client, routes};
use remuda_common::protocol::agent::{SESSION_PROTOCOL, SessionRequest};
use remuda_wire::setup::SOCKET;
use reqwest::Upgraded;
use tokio::{io::copy_bidirectional, net::UnixStream};

use crate::{base::off_thread, bus::Bus, state_dir::StateDir, user::path_of};

const MAX_CONCURRENT_SESSIONS: usize = 2048;
/// A container counts as running a moment before its init listens. The agent waits five seconds for that.
const WAIT_FOR_INIT: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(250);

/// The two ends of a session, between which the agent copies bytes.
struct Session {
    init: UnixStream,
    coordinator: Upgraded,
}

pub async fn serve(requests: Subscriber, bus: &Bus, state_dir: &StateDir) -> anyhow::Result<()> {
    let handle = |request| handle(request, bus, state_dir);
    requests.for_each_concurrent(MAX_CONCURRENT_SESSIONS, handle).await;
    anyhow::bail!("the connection to NATS was closed")
}

/// The reply is empty if the session has opened, and otherwise says why it has not.
async fn handle(request: Message, bus: &Bus, state_dir: &StateDir) {
    match open(&request.payload, state_dir).await {
        Err(error) => bus.reply(request, format!("{error:#}").into()).await,
        Ok(mut session) => {
            bus.reply(request, Vec::new()).await;
            if let Err(error) =
                copy_bidirectional(&mut session.init, &mut session.coordinator).await
            {
                tracing::debug!("a session has ended: {error}");
            }
        }
    }
}

async fn open(request: &[u8], state_dir: &StateDir) -> anyhow::Result<Session> {
    let SessionRequest { attempt, endpoint: link } = serde_json::from_slice(request)?;
    let directory = state_dir.attempt(attempt).scratch("run");
    let connect = || connect_to_init(directory.clone());
    let init = connect
        .retry(WAIT_FOR_INIT)
        .when(|error| error.kind() == io::ErrorKind::NotFound)
        .await
        .context("the task takes no session, and has probably ended")?;
    let client = off_thread(|| Client::new(link)).await?;
    let coordinator = client.upgrade(routes::agent::answer_session(), SESSION_PROTOCOL).await?;
    Ok(Session { init, coordinator })
}

async fn connect_to_init(directory: PathBuf) -> io::Result<UnixStream> {
    let handle = off_thread(move || open_socket(&directory)).await?;
    UnixStream::connect(path_of(&handle)).await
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
