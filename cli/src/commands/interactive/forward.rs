//! `--port`: a port on this machine's loopback that leads into a job.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use remuda_common::{api::jobs::SessionQuery, base::ids::JobId};
use remuda_wire::session::Message;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    client::{Client, session::Session},
    local::loopback::require_own_account,
    output,
};

const AT_ONCE: usize = 256;

/// It goes on until the result is dropped. A port that is taken here is replaced by a free one.
pub async fn start(
    client: &Client,
    job: JobId,
    ports: &BTreeSet<u16>,
) -> anyhow::Result<JoinSet<Infallible>> {
    let mut listeners = JoinSet::new();
    for &port in ports {
        let listener = TcpListener::bind(
            &[port, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))[..],
        )
        .await?;
        // By name, since a dev's portal is on 127.0.0.1, and its cookie would go to this page too.
        output::note(format_args!(
            "port {port} of job {job} is at http://localhost:{}",
            listener.local_addr()?.port()
        ));
        listeners.spawn(serve(client.clone(), job, port, listener));
    }
    Ok(listeners)
}

async fn serve(client: Client, job: JobId, port: u16, listener: TcpListener) -> Infallible {
    let mut connections = JoinSet::new();
    let mut last_trouble = String::new();
    loop {
        let trouble = tokio::select! {
            accepted = listener.accept(), if connections.len() < AT_ONCE => match accepted {
                Ok((local, _)) => {
                    connections.spawn(join(client.clone(), job, port, local));
                    continue;
                }
                Err(error) => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    error.to_string()
                }
            },
            Some(ended) = connections.join_next() => match ended {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => format!("{error:#}"),
                Err(error) => error.to_string(),
            },
        };
        // A browser tries again and again.
        if std::mem::replace(&mut last_trouble, trouble) != last_trouble {
            output::note(format_args!("port {port}: {last_trouble}"));
        }
    }
}

async fn join(client: Client, job: JobId, port: u16, local: TcpStream) -> anyhow::Result<()> {
    require_own_account(&local).await?;
    local.set_nodelay(true)?;
    let session = Session::open(
        &client,
        job,
        &SessionQuery { task: None, as_owner: true },
        &Message::Connect(port),
    )
    .await?;
    // Either end may drop a connection at any time, and each tells its own user.
    drop(session.carry(local).await);
    Ok(())
}
