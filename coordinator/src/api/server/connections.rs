//! Accepts connections: from the network, from the head's Unix socket, and relayed by login hosts and
//! other heads. A head that does not lead forwards each connection to the leader.

use std::{fmt, future::pending, io, net::IpAddr, sync::Arc, time::Duration};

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
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::connection_limit::ConnectionPermit;
use crate::{
    api::{ApiError, routes::jobs::sessions::switched},
    auth::{
        accounts::TokenHash,
        nss::{self, Key},
        tls,
    },
    ha::{Endpoints, HeadStatus, KeyHandover, Role, RoleTracker},
    util::retry::backoff,
};

/// How long a connection waits for a leader. Most failovers take less.
const LEADER_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a request's headers. It is longer than clients keep an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 64 * 1024;

/// Where a connection comes from.
#[derive(Clone)]
pub(crate) enum Peer {
    /// The network.
    Remote(IpAddr),
    /// The head's own socket. The kernel vouches for the uid.
    Local { uid: u32 },
    /// A login host's socket. That host vouches for the user.
    Relayed { host: NodeName, credential: TokenHash, user: LocalUser },
    /// The socket of a head that does not lead. That head vouches for the user.
    OnOtherHead { hostname: String, user: LocalUser },
}

impl From<ConnectionSource> for Peer {
    fn from(ConnectionSource { address, hostname, uid, name }: ConnectionSource) -> Self {
        match address {
            Some(address) => Self::Remote(address),
            None => Self::OnOtherHead { hostname, user: LocalUser { uid, name } },
        }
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
/// The receiving end of [`Relayed`].
pub(crate) type Arrivals = mpsc::Receiver<(OnUpgrade, Peer)>;

impl Relayed {
    pub fn new() -> (Self, Arrivals) {
        let (sender, receiver) = mpsc::channel(256);
        (Self(sender), receiver)
    }

    /// Upgrades a request's connection. What follows on it is HTTP again, and counts as coming from
    /// `peer`.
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
    pub certificate: Option<watch::Receiver<tls::ServedCertificate>>,
    pub handover: Arc<KeyHandover>,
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
    permit: Arc<ConnectionPermit>,
}

/// What handles a connection's requests.
enum Destination {
    /// This head, which leads.
    Here(Router),
    /// Another head, over this connection to it.
    Leader(reqwest::Upgraded),
}

impl Connection {
    /// Opens a connection to the leader, which takes it as coming from this connection's peer.
    async fn connect_to_leader(&self, leader: &Client) -> anyhow::Result<reqwest::Upgraded> {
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
                    name: found.map(|person| person.identity.name.to_string()),
                }
            }
            // A connection is relayed only to a leader, and is not relayed a second time.
            _ => anyhow::bail!("this head no longer leads"),
        };
        Ok(leader.upgrade(routes::agent::forward(&source), RELAY_PROTOCOL).await?)
    }

    /// Waits until this head leads, or has connected to the head that does. Meanwhile `last_error`
    /// says why the latest try to connect has failed.
    async fn find_destination(
        &self,
        roles: &mut watch::Receiver<Role>,
        last_error: &mut Option<String>,
    ) -> Destination {
        let mut delays = backoff(MAX_RETRY_DELAY).build();
        loop {
            let role = roles.borrow_and_update().clone();
            let attempt = async {
                let leader = match role {
                    Role::Waiting => return pending().await,
                    Role::Leading(router) => return Some(Destination::Here(router)),
                    Role::Following(_, leader) => leader,
                };
                match self.connect_to_leader(&leader).await {
                    Ok(upgraded) => return Some(Destination::Leader(upgraded)),
                    Err(error) => *last_error = Some(format!("{error:#}")),
                }
                sleep(delays.next().unwrap_or(MAX_RETRY_DELAY)).await;
                None
            };
            tokio::select! {
                found = attempt => if let Some(destination) = found { return destination },
                Ok(()) = roles.changed() => {}
            }
        }
    }

    /// A router that answers every request with "no leader", and lists the other heads to try.
    fn no_leader_router(&self, last_error: Option<String>) -> Router {
        let endpoints = &self.head.endpoints;
        let cause = self.head.status.report().trouble.or(last_error);
        let cause = cause.as_deref().unwrap_or("it is starting");
        let error = ApiError::no_leader(format!("{} knows no leader: {cause}", endpoints.url));
        let headers = [
            (NO_LEADER_HEADER, "1".to_owned()),
            (HEADS_HEADER, endpoints.membership.get().roster.urls().join(",")),
            ("connection", "close".to_owned()),
        ];
        Router::new().fallback(async move || (headers, error))
    }

    /// Serves HTTP on `io`, or forwards its bytes to the leader.
    async fn serve_io(
        self,
        mut io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut roles = self.head.roles.subscribe();
        let mut last_error = None;
        let found =
            timeout(LEADER_TIMEOUT, self.find_destination(&mut roles, &mut last_error)).await;
        let router = match found {
            Ok(Destination::Here(router)) => router,
            Ok(Destination::Leader(mut leader)) => {
                return tokio::select! {
                    copied = copy_bidirectional(&mut io, &mut leader) => Ok(copied.map(drop)?),
                    // A leader that is paused or cut off would never close the connection itself.
                    _ = roles.changed() => Err(anyhow::anyhow!("another head leads now")),
                };
            }
            Err(_) => self.no_leader_router(last_error),
        };
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(self.peer.clone());
            request.extensions_mut().insert(self.permit.clone());
            router.clone().call(request)
        });
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_header_size(MAX_HEADER_BYTES);
        Ok(server.serve_connection(TokioIo::new(io), service).with_upgrades().await?)
    }

    async fn serve_transport(self, transport: Transport) -> anyhow::Result<()> {
        match transport {
            Transport::Network(stream, tls) => {
                // Streams send small pieces, which Nagle's algorithm would hold back for 40 ms.
                stream.set_nodelay(true)?;
                let Some(tls) = tls else { return self.serve_io(stream).await };
                let mut stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
                if stream.get_ref().1.alpn_protocol() == Some(tls::KEYS_PROTOCOL) {
                    stream.write_all(&serde_json::to_vec(&self.head.handover.report())?).await?;
                    return Ok(stream.shutdown().await?);
                }
                self.serve_io(stream).await
            }
            Transport::Socket(stream) => self.serve_io(stream).await,
            Transport::Relay(upgrade) => self.serve_io(TokioIo::new(upgrade.await?)).await,
        }
    }

    /// Serves the connection until it ends, or is evicted to make room for newer ones.
    async fn serve(self, transport: Transport) {
        let peer = self.peer.clone();
        let eviction = self.permit.eviction.clone();
        let result = tokio::select! {
            result = self.serve_transport(transport) => result,
            () = eviction.notified() => Err(anyhow::anyhow!("too many newer ones have come")),
        };
        if let Err(error) = result {
            tracing::debug!("a connection from {peer} has ended: {error:#}");
        }
    }
}

/// A connection that has just been accepted.
enum Transport {
    Network(TcpStream, Option<TlsAcceptor>),
    Socket(UnixStream),
    Relay(OnUpgrade),
}

async fn accept_from_network(
    listener: &TcpListener,
    head: &Frontend,
) -> io::Result<(Peer, Transport)> {
    let (stream, address) = listener.accept().await?;
    // The certificate is read for each connection, so a renewed one is used at once.
    let tls = head.certificate.as_ref().map(|served| served.borrow().config.clone().into());
    Ok((Peer::Remote(address.ip().to_canonical()), Transport::Network(stream, tls)))
}

/// Without a socket, this waits for ever.
async fn accept_from_socket(socket: Option<&UnixListener>) -> io::Result<(Peer, Transport)> {
    let Some(socket) = socket else { return pending().await };
    let (stream, _) = socket.accept().await?;
    let uid = stream.peer_cred()?.uid();
    Ok((Peer::Local { uid }, Transport::Socket(stream)))
}

/// Accepts connections for ever, and serves each in a task of its own.
pub(crate) async fn accept(head: Arc<Frontend>, listeners: Listeners) -> anyhow::Result<()> {
    let Listeners { network, socket, mut relayed } = listeners;
    let connection_table = Arc::default();
    let mut tasks = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = accept_from_network(&network, &head) => accepted,
            accepted = accept_from_socket(socket.as_ref()) => accepted,
            Some((upgrade, peer)) = relayed.recv() => Ok((peer, Transport::Relay(upgrade))),
            Some(ended) = tasks.join_next() => match ended {
                Ok(()) => continue,
                Err(panic) => Err(io::Error::from(panic)),
            },
        };
        match accepted {
            Ok((peer, transport)) => {
                let permit =
                    Arc::new(ConnectionPermit::new(&connection_table, format!("from {peer}")));
                tasks.spawn(Connection { head: head.clone(), peer, permit }.serve(transport));
            }
            Err(error) => {
                tracing::warn!("a connection has failed: {error}");
                // An error such as a lack of file descriptors would otherwise make this loop spin.
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
