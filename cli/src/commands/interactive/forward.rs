//! `--port`: a port on this machine's loopback that leads into a job.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use remuda_client::Client;
use remuda_common::{api::jobs::SessionQuery, base::ids::JobId};
use remuda_wire::session::Message;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{client::session::Session, local::loopback::require_own_account, output};

const MAX_CONNECTIONS_PER_PORT: usize = 256;
/// `accept` fails at once for as long as, say, the process has no file descriptor to spare.
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// Forwards the ports until the result is dropped. If a port is taken on this machine, a free one is
/// used instead.
pub async fn start(
    client: &Client,
    job: JobId,
    ports: &BTreeSet<u16>,
) -> anyhow::Result<JoinSet<Infallible>> {
    let mut listeners = JoinSet::new();
    for &port in ports {
        let same_or_free = [port, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let listener = TcpListener::bind(same_or_free.as_slice()).await?;
        let local_port = listener.local_addr()?.port();
        // The URL says `localhost` because the portal of `remuda dev` is on 127.0.0.1, and a browser
        // would send the portal's cookie to every port of that address.
        output::note(format_args!("port {port} of job {job} is at http://localhost:{local_port}"));
        listeners.spawn(serve(client.clone(), job, port, listener));
    }
    Ok(listeners)
}

async fn serve(client: Client, job: JobId, port: u16, listener: TcpListener) -> Infallible {
    let mut connections = JoinSet::new();
    let mut last_error = String::new();
    loop {
        let error = tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS_PER_PORT => match accepted {
                Ok((local, _)) => {
                    connections.spawn(forward_connection(client.clone(), job, port, local));
                    continue;
                }
                Err(error) => {
                    tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                    error.to_string()
                }
            },
            Some(ended) = connections.join_next() => match ended {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => format!("{error:#}"),
                Err(error) => error.to_string(),
            },
        };
        // A browser tries again and again, so a repeated error is printed only once.
        if error != last_error {
            output::note(format_args!("port {port}: {error}"));
            last_error = error;
        }
    }
}

async fn forward_connection(
    client: Client,
    job: JobId,
    port: u16,
    local: TcpStream,
) -> anyhow::Result<()> {
    require_own_account(&local).await?;
    local.set_nodelay(true)?;
    let query = SessionQuery { task: None, as_owner: true };
    let session = Session::open(&client, job, &query, &Message::Connect(port)).await?;
    // An error here means that one end has reset the connection, which browsers do all the time. The
    // other end sees the close, and reports it if it matters. If the cluster is the cause, the next
    // connection fails to open, and that is reported.
    drop(session.tunnel(local).await);
    Ok(())
}
