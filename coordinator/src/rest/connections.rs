//! Takes connections: from the network, from the head's socket, and through login hosts.

use std::{fmt, future::pending, net::IpAddr, sync::Arc, time::Duration};

use axum::Router;
use hyper::{
    Request, body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use remuda_common::{ids::NodeName, joining::LocalUser};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::throttle::Place;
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

struct Connection {
    router: Router,
    peer: Peer,
    place: Arc<Place>,
}

impl Connection {
    async fn converse(
        self,
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> anyhow::Result<()> {
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(self.peer.clone());
            request.extensions_mut().insert(self.place.clone());
            self.router.clone().call(request)
        });
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_WITHIN)
            .max_header_size(LARGEST_HEAD);
        Ok(server.serve_connection(TokioIo::new(io), service).with_upgrades().await?)
    }

    async fn serve(self, way: Way) {
        let (peer, eviction) = (self.peer.clone(), self.place.eviction.clone());
        let conversation = async {
            match way {
                Way::Network(stream, tls) => {
                    // Streams send small pieces, which Nagle's algorithm would hold back for 40 ms.
                    stream.set_nodelay(true)?;
                    match tls {
                        Some(tls) => {
                            self.converse(timeout(HANDSHAKE_WITHIN, tls.accept(stream)).await??)
                                .await
                        }
                        None => self.converse(stream).await,
                    }
                }
                Way::Socket(stream) => self.converse(stream).await,
                Way::Relay(upgrade) => self.converse(TokioIo::new(upgrade.await?)).await,
            }
        };
        let ended = tokio::select! {
        ended = conversation => ended,
        () = eviction.notified() => Err(anyhow::anyhow!("too many newer ones have come")),
        };
        if let Err(error) = ended {
            tracing::debug!("a connection from {peer} has ended: {error:#}");
        }
    }
}

enum Way {
    Network(TcpStream, Option<TlsAcceptor>),
    Socket(UnixStream),
    Relay(OnUpgrade),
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
    let (crowd, mut open) = (Arc::default(), JoinSet::new());
    let accept_locally = async || {
        let Some(socket) = &socket else { return pending().await };
        let (stream, _) = socket.accept().await?;
        Ok::<_, std::io::Error>((
            Peer::Local { uid: stream.peer_cred()?.uid() },
            Way::Socket(stream),
        ))
    };
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.map(|(stream, from)| {
                let tls = services.certificate.as_ref().map(|it| it.borrow().config.clone().into());
                (Peer::Remote(from.ip().to_canonical()), Way::Network(stream, tls))
            }),
            accepted = accept_locally() => accepted,
            Some((upgrade, peer)) = relayed.recv() => Ok((peer, Way::Relay(upgrade))),
            Some(ended) = open.join_next() => match ended {
                Ok(()) => continue,
                Err(panic) => Err(std::io::Error::from(panic)),
            },
        };
        match accepted {
            Ok((peer, way)) => {
                let place = Place::new(&crowd, format!("from {peer}")).into();
                open.spawn(Connection { router: router.clone(), peer, place }.serve(way));
            }
            Err(error) => {
                tracing::warn!("a connection has failed: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
