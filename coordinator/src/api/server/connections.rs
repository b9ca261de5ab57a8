//! Takes connections: from the network, from the head's socket, and through login hosts and other heads.
//! A head that does not lead passes each on to the one that does.

use std::{fmt, future::pending, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Router, response::Response};
use backon::BackoffBuilder;
use hyper::{
    Request, body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use remuda_client::{Client, routes};
use remuda_common::{
    base::ids::NodeName,
    protocol::{
        enrollment::{LocalUser, RELAY_PROTOCOL},
        heads::{ConnectionSource, HEADS_HEADER, NO_LEADER_HEADER},
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::connection_limit::Place;
use crate::{
    api::{ApiError, routes::jobs::sessions::switched},
    auth::{
        accounts::TokenHash,
        nss::{self, Key},
        tls,
    },
    ha::{Endpoints, HeadStatus, Role, RoleTracker},
    util::retry::backoff,
};

/// Most changes of leader are over by then.
const LEADER_WITHIN: Duration = Duration::from_secs(8);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);
/// Longer than clients keep an idle connection.
const REQUEST_WITHIN: Duration = Duration::from_secs(120);
const MAX_HEAD: usize = 64 * 1024;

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
    /// By the word of a head that does not lead.
    OnOtherHead {
        hostname: String,
        user: LocalUser,
    },
}

impl From<ConnectionSource> for Peer {
    fn from(ConnectionSource { address, hostname, uid, name }: ConnectionSource) -> Self {
        address.map_or(Self::OnOtherHead { hostname, user: LocalUser { uid, name } }, Self::Remote)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(address) => address.fmt(f),
            Self::Local { uid } => write!(f, "uid {uid} on the head"),
            Self::Relayed { host, user, .. } => write!(f, "uid {} on {host}", user.uid),
            Self::OnOtherHead { hostname, user } => write!(f, "uid {} on {hostname}", user.uid),
        }
    }
}

/// Connections that a login host or another head has opened, each for one client.
#[derive(Clone)]
pub(crate) struct Relayed(mpsc::Sender<(OnUpgrade, Peer)>);
pub(crate) type Arrivals = mpsc::Receiver<(OnUpgrade, Peer)>;

impl Relayed {
    pub fn new() -> (Self, Arrivals) {
        let (sender, receiver) = mpsc::channel(256);
        (Self(sender), receiver)
    }

    /// What follows the upgrade is HTTP again, as from that peer.
    pub(crate) async fn admit(
        &self,
        request: &mut axum::extract::Request,
        peer: Peer,
    ) -> Result<Response, ApiError> {
        self.0
            .send((hyper::upgrade::on(request), peer))
            .await
            .ok()
            .context("the coordinator is stopping")?;
        Ok(switched(RELAY_PROTOCOL))
    }
}

/// What a head needs in order to serve a connection, whether it leads or not.
pub(crate) struct Frontend {
    pub roles: RoleTracker,
    pub status: HeadStatus,
    pub endpoints: Endpoints,
    pub certificate: Option<watch::Receiver<tls::Served>>,
}

/// Where a head's connections come from.
pub(crate) struct Listeners {
    pub network: TcpListener,
    pub socket: Option<UnixListener>,
    pub relayed: Arrivals,
}

struct Connection {
    head: Arc<Frontend>,
    peer: Peer,
    place: Arc<Place>,
}

enum Onward {
    Here(Router),
    Leader(reqwest::Upgraded),
}

impl Connection {
    async fn open_to(&self, leader: &Client) -> anyhow::Result<reqwest::Upgraded> {
        let source = match self.peer {
            Peer::Remote(address) => {
                ConnectionSource { address: Some(address), ..ConnectionSource::default() }
            }
            Peer::Local { uid } => {
                let found =
                    tokio::task::spawn_blocking(move || nss::look_up(&Key::Uid(uid))).await??;
                let hostname = gethostname::gethostname().to_string_lossy().into_owned();
                ConnectionSource {
                    address: None,
                    hostname,
                    uid,
                    name: found.map(|it| it.identity.name.to_string()),
                }
            }
            _ => anyhow::bail!("this head no longer leads"),
        };
        Ok(leader.upgrade(routes::agent::forward(&source), RELAY_PROTOCOL).await?)
    }

    async fn converse(
        self,
        mut io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut roles = self.head.roles.subscribe();
        let mut delays = backoff(MAX_RETRY_DELAY).build();
        let mut cause = None;
        let find = async {
            loop {
                let role = roles.borrow_and_update().clone();
                let opened = async {
                    match role {
                        Role::Waiting => return pending().await,
                        Role::Leading(router) => return Some(Onward::Here(router)),
                        Role::Following(_, leader) => match self.open_to(&leader).await {
                            Ok(upgraded) => return Some(Onward::Leader(upgraded)),
                            Err(error) => cause = Some(format!("{error:#}")),
                        },
                    }
                    sleep(delays.next().unwrap_or(MAX_RETRY_DELAY)).await;
                    None
                };
                tokio::select! {
                    onward = opened => if let Some(onward) = onward { return onward },
                    Ok(()) = roles.changed() => {}
                }
            }
        };
        let router = match timeout(LEADER_WITHIN, find).await {
            Ok(Onward::Here(router)) => router,
            Ok(Onward::Leader(mut leader)) => {
                return tokio::select! {
                    copied = copy_bidirectional(&mut io, &mut leader) => Ok(copied.map(drop)?),
                    // A leader that is paused or cut off closes nothing.
                    _ = roles.changed() => Err(anyhow::anyhow!("another head leads now")),
                };
            }
            Err(_) => {
                let cause = self
                    .head
                    .status
                    .report()
                    .trouble
                    .or(cause)
                    .unwrap_or("it is starting".to_owned());
                let heads = self.head.endpoints.membership.get().roster.urls().join(",");
                let headers = [
                    (NO_LEADER_HEADER, "1".to_owned()),
                    (HEADS_HEADER, heads),
                    ("connection", "close".to_owned()),
                ];
                let refusal = format!("{} knows no leader: {cause}", self.head.endpoints.url);
                Router::new().fallback(async move || (headers, ApiError::no_leader(refusal)))
            }
        };
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(self.peer.clone());
            request.extensions_mut().insert(self.place.clone());
            router.clone().call(request)
        });
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_WITHIN)
            .max_header_size(MAX_HEAD);
        Ok(server.serve_connection(TokioIo::new(io), service).with_upgrades().await?)
    }

    async fn serve(self, way: Way) {
        let peer = self.peer.clone();
        let eviction = self.place.eviction.clone();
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

pub(crate) async fn accept(head: Arc<Frontend>, listeners: Listeners) -> anyhow::Result<()> {
    let Listeners { network: listener, socket, mut relayed } = listeners;
    let crowd = Arc::default();
    let mut open = JoinSet::new();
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
                let tls = head.certificate.as_ref().map(|it| it.borrow().config.clone().into());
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
                open.spawn(Connection { head: head.clone(), peer, place }.serve(way));
            }
            Err(error) => {
                tracing::warn!("a connection has failed: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
