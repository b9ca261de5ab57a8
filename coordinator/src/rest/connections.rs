//! Takes connections: from the network, from the head's socket, and through login hosts.

use std::{fmt, future::pending, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::Router;
use hyper::{
    Request, body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use remuda_common::{ids::NodeName, joining::LocalUser};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener},
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::throttle::CONNECTIONS_PER_SOURCE;
use crate::{Services, accounts::TokenHash};

const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);
/// Longer than clients keep an idle connection.
const REQUEST_WITHIN: Duration = Duration::from_secs(120);
const LARGEST_HEAD: usize = 64 * 1024;

/// Where a connection comes from.
#[derive(Clone)]
pub(crate) enum Peer {
    Remote(IpAddr),
    /// By the kernel's word.
    Local {
        uid: u32,
    },
    /// By a login host's word.
    Relayed {
        host: NodeName,
        credential: TokenHash,
        user: LocalUser,
    },
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(address) => address.fmt(f),
            Self::Local { uid } => write!(f, "uid {uid} on the head"),
            Self::Relayed { host, user, .. } => write!(f, "uid {} on {host}", user.uid),
        }
    }
}

/// Connections that a login host has opened for one of its users each.
pub(crate) struct Relayed(pub(super) mpsc::Sender<(OnUpgrade, Peer)>);

impl Relayed {
    pub fn new() -> (Self, mpsc::Receiver<(OnUpgrade, Peer)>) {
        let (sender, receiver) = mpsc::channel(256);
        (Self(sender), receiver)
    }
}

async fn converse(
    router: Router,
    peer: Peer,
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<()> {
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        router.clone().call(request)
    });
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_WITHIN)
        .max_header_size(LARGEST_HEAD);
    Ok(server.serve_connection(TokioIo::new(io), service).with_upgrades().await?)
}

async fn from_network(
    router: Router,
    peer: Peer,
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
) -> anyhow::Result<()> {
    // Streams send small pieces, which Nagle's algorithm would hold back for 40 ms.
    stream.set_nodelay(true)?;
    match tls {
        Some(tls) => {
            converse(router, peer, timeout(HANDSHAKE_WITHIN, tls.accept(stream)).await??).await
        }
        None => converse(router, peer, stream).await,
    }
}

struct Open<'a> {
    services: &'a Services,
    tasks: JoinSet<()>,
}

impl Open<'_> {
    fn add(
        &mut self,
        peer: &Peer,
        serve: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) {
        let Some(place) = self.services.throttle.connection(peer.to_string()) else {
            return tracing::debug!("{peer} has {CONNECTIONS_PER_SOURCE} connections already");
        };
        let peer = peer.clone();
        self.tasks.spawn(async move {
            if let Err(error) = serve.await {
                tracing::debug!("a connection from {peer} has ended: {error:#}");
            }
            drop(place);
        });
    }
}

pub(super) async fn accept(
    router: Router,
    (listener, socket, mut relayed): (
        TcpListener,
        Option<UnixListener>,
        mpsc::Receiver<(OnUpgrade, Peer)>,
    ),
    services: Arc<Services>,
) -> anyhow::Result<()> {
    let mut open = Open { services: &services, tasks: JoinSet::new() };
    let accept_locally = async || {
        let Some(socket) = &socket else { return pending().await };
        let (stream, _) = socket.accept().await?;
        Ok::<_, std::io::Error>((Peer::Local { uid: stream.peer_cred()?.uid() }, stream))
    };
    loop {
        let router = router.clone();
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.map(|(stream, from)| {
                let tls = services.certificate.as_ref().map(|served| served.borrow().config.clone().into());
                let peer = Peer::Remote(from.ip().to_canonical());
                open.add(&peer, from_network(router, peer.clone(), stream, tls));
            }),
            accepted = accept_locally() => {
                accepted.map(|(peer, stream)| open.add(&peer, converse(router, peer.clone(), stream)))
            }
            next = relayed.recv() => {
                let (upgrade, peer) = next.context("the coordinator is stopping")?;
                open.add(&peer.clone(), async { converse(router, peer, TokioIo::new(upgrade.await?)).await });
                Ok(())
            }
            Some(ended) = open.tasks.join_next() => ended.map_err(std::io::Error::from),
        };
        if let Err(error) = accepted {
            tracing::warn!("a connection has failed: {error}");
            sleep(Duration::from_millis(100)).await;
        }
    }
}
