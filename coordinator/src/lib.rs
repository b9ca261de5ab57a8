//! The coordinator: keeps the journal, hears the agents, runs the scheduler, and serves REST.
//!
//! Internal to remuda.

mod agents;
mod api;
mod artifacts;
pub mod auth;
pub mod bootstrap;
mod config;
#[cfg(test)]
mod fault_sim;
pub mod ha;
mod history;
mod journal;
mod leader;
mod logs;
mod monitoring;
pub mod nats;
pub mod portal_backend;
pub mod recovery;
mod run;
mod util;

use std::{
    collections::BTreeSet, fs, io, net::SocketAddr, os::unix::fs::PermissionsExt, path::Path,
    sync::Arc,
};

use anyhow::Context;
use remuda_client::files;
use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, ClusterId},
        secrets::Secret,
        time::Timestamp,
        units::Bytes,
        url::WebUrl,
    },
    job::spec::Identity,
    protocol::agent::ApiEndpoint,
};
use tokio::{
    net::{TcpListener, UnixListener},
    task::JoinSet,
};

use crate::{
    artifacts::Store,
    auth::{nss::Directory, tls, vault::Vault},
    ha::{Role, StartAfresh, ThisHead},
    history::{archive::History, audit::Audit},
    journal::{append_log::Superseded, high_water_mark},
    leader::{CutOff, Handle},
    logs::{events::EventLog, store::LogStore, traces::Traces},
    monitoring::metrics,
    nats::{connection::Bus, system_account::System},
    portal_backend::PortalRouter,
    recovery::repair,
    run::term,
    util::{cache, clock::Clock, unavailable::Unavailable},
};
pub use crate::{
    auth::keys::Keys,
    config::{Config, DEFAULT_PORT, Limits, SiteCertificate, StoreConfig},
};

/// In the state directory.
const ADMIN_TOKEN: &str = "admin.token";

/// What a leader's request handlers share.
struct Services {
    head: Arc<ThisHead>,
    config: Arc<Config>,
    cluster: ClusterId,
    /// The admin whose token is kept in the state directory.
    founder: Identity,
    system: System,
    others: ha::Others,
    directory: Directory,
    audit: Audit,
    throttle: api::Throttle,
    bus: Bus,
    clock: Clock,
    leader: Handle,
    history: History,
    logs: Arc<LogStore>,
    store: Store,
    traces: Traces,
    events: EventLog,
    metrics: metrics::Latest,
    forecast: cache::Cache<(), remuda_scheduler::StartForecast>,
    vault: Vault,
    dials: api::Dials,
    links: api::Links,
    started_at: Timestamp,
    had_disk_space_at: tokio::sync::watch::Sender<Option<std::time::Instant>>,
    /// The attempts with files that were live then.
    found_running: BTreeSet<AttemptId>,
}

impl Services {
    fn link(&self, token: Secret) -> ApiEndpoint {
        self.head.link(token)
    }

    /// Those that have the cluster today.
    fn nats_urls(&self) -> String {
        let roster = self.leader.roster();
        let all = roster.nats_urls().filter(|_| roster.is_replicated);
        all.unwrap_or_else(|| self.config.nats.clone())
    }
}

/// A running coordinator. Dropping it stops it, and no job notices.
pub struct Coordinator {
    /// The founder's. It works once this head has led.
    pub admin: ApiEndpoint,
    head: Arc<ThisHead>,
    tasks: JoinSet<anyhow::Result<()>>,
}

/// Why a coordinator has stopped.
pub enum End {
    /// Another is to start in its place, once nothing of this one runs any more.
    Again(anyhow::Error),
    ForGood(anyhow::Error),
}

pub async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            let fault = format!("port {} is already in use on {}", address.port(), address.ip());
            Err(UserError::new(fault).hint("stop what holds it, or choose another port").into())
        }
        other => other.with_context(|| format!("cannot listen on {address}")),
    }
}

/// Any user may connect.
pub fn listen_locally(socket: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        anyhow::ensure!(
            std::os::unix::net::UnixStream::connect(socket).is_err(),
            "another of remuda's services has it"
        );
        fs::create_dir_all(files::directory_of(socket))?;
        files::if_present(fs::remove_file(socket))?;
        let listener = UnixListener::bind(socket)?;
        fs::set_permissions(socket, fs::Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", socket.display()))
}

impl Coordinator {
    /// `founder` becomes an admin, with the token that the state directory holds.
    pub async fn start(
        config: Config,
        listener: TcpListener,
        founder: Identity,
        portal: PortalRouter,
    ) -> anyhow::Result<Self> {
        config.check()?;
        let directory = config.state_dir.clone();
        let bound = listener.local_addr()?;
        let socket = config.socket.as_deref().map(listen_locally).transpose()?;
        let opened = tokio::task::spawn_blocking(move || ThisHead::open(config, bound));
        let (head, relayed) =
            opened.await?.with_context(|| format!("cannot use {}", directory.display()))?;
        let head = Arc::new(head);
        let mut tasks = JoinSet::new();
        tasks.spawn(api::accept(head.clone(), (listener, socket, relayed)));
        tasks.spawn(ha::keep_in_touch(head.clone()));
        tasks.spawn(high_water_mark::keep_on_disk(head.clone()));
        tasks.spawn(tls::keep_renewed(head.clone()));
        tasks.spawn(term::run(head.clone(), founder, portal));
        Ok(Self { admin: head.link(head.admin_token.clone()), head, tasks })
    }

    /// Waits until it leads, or knows who does.
    pub async fn until_it_serves(&mut self) -> Result<(), End> {
        let mut role = self.head.role.subscribe();
        tokio::select! {
            end = self.end() => Err(end),
            Ok(_) = async { role.wait_for(|role| !matches!(role, Role::Waiting)).await.map(drop) } => Ok(()),
        }
    }

    pub async fn end(&mut self) -> End {
        let error = first_failure(&mut self.tasks).await;
        let gives_way =
            error.is::<Superseded>() || error.is::<CutOff>() || error.is::<Unavailable>();
        if error.is::<StartAfresh>() || (gives_way && self.head.seat().roster.is_shared()) {
            return End::Again(error);
        }
        End::ForGood(repair::if_damage(&self.head.config, error).await)
    }
}

async fn first_failure(tasks: &mut JoinSet<anyhow::Result<()>>) -> anyhow::Error {
    match tasks.join_next().await {
        Some(Ok(Err(error))) => error,
        Some(Err(panic)) => panic.into(),
        _ => anyhow::anyhow!("the connection to NATS was closed"),
    }
}

async fn free_space(directory: &Path) -> anyhow::Result<Bytes> {
    let directory = directory.to_owned();
    let disk =
        tokio::task::spawn_blocking(move || nix::sys::statvfs::statvfs(&directory)).await??;
    Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

/// Building it reads the machine's certificates, if the URL needs them, and so blocks.
fn web_client(url: &WebUrl) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().connect_timeout(std::time::Duration::from_secs(10));
    if url.is_encrypted() { builder } else { builder.tls_certs_only([]) }
}
