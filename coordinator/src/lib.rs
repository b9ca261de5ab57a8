//! The coordinator: keeps the journal, hears the agents, runs the scheduler and serves REST.
//!
//! Internal to remuda.

mod accounts;
mod agents;
mod announcements;
mod bus;
mod cluster;
mod config;
mod event_log;
mod fold;
mod history;
mod inbox;
mod intake;
mod journal;
mod launch;
mod leader;
mod log_store;
mod metrics;
pub mod nats_config;
mod recent;
mod rest;
mod samples;
mod snapshots;
mod spending;
mod store;
mod stream;
mod traces;
mod vault;
mod webhooks;

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder},
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
};

use anyhow::Context;
use remuda_common::{
    api::{AccessRole, User},
    ids::{AttemptId, ClusterId, JobId, UserName},
    mistake::Mistake,
    spec::Identity,
    subjects,
    time::Timestamp,
    units::Bytes,
    web::WebUrl,
};
use remuda_scheduler::Scheduler;
use tokio::{net::TcpListener, task::JoinSet};

pub use crate::config::{Config, DEFAULT_PORT, Limits, StoreConfig};
use crate::{
    accounts::TokenHash,
    agents::Agents,
    bus::{Bus, Traffic},
    cluster::Cluster,
    event_log::EventLog,
    history::History,
    inbox::Inbox,
    leader::{Clock, Handle, Leader},
    log_store::LogStore,
    store::Store,
    traces::Traces,
    vault::Vault,
};

/// What request handlers share.
struct Services {
    config: Arc<Config>,
    cluster: ClusterId,
    /// The admin whose token is kept in the state folder.
    founder: UserName,
    bus: Bus,
    clock: Clock,
    leader: Handle,
    history: History,
    logs: Arc<LogStore>,
    store: Store,
    traces: Traces,
    events: EventLog,
    metrics: metrics::Latest,
    vault: Vault,
    dials: rest::Dials,
    /// How agents reach this coordinator.
    url: String,
    started_at: Timestamp,
    /// The attempts with files that were live then.
    found_running: BTreeSet<AttemptId>,
}

/// A running coordinator. Dropping it stops it, and no job notices.
pub struct Coordinator {
    pub address: SocketAddr,
    pub admin_token: String,
    tasks: JoinSet<anyhow::Result<()>>,
}

pub async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            let fault = format!("port {} is already in use on {}", address.port(), address.ip());
            Err(Mistake::new(fault).hint("stop what holds it, or choose another port").into())
        }
        other => other.with_context(|| format!("cannot listen on {address}")),
    }
}

impl Coordinator {
    /// `founder` becomes an admin, with the token that the state folder holds.
    pub async fn start(
        config: Config,
        listener: TcpListener,
        founder: Identity,
    ) -> anyhow::Result<Self> {
        config.check()?;
        let state_dir = config.state_dir.clone();
        let keys = tokio::task::spawn_blocking(move || {
            io::Result::Ok((
                kept_token(&state_dir, "admin.token")?,
                kept_token(&state_dir, vault::KEY_FILE)?,
            ))
        });
        let (admin_token, key) =
            keys.await?.with_context(|| format!("cannot use {}", config.state_dir.display()))?;

        let bus = Bus::connect(&config.nats, Traffic::Control).await?;
        let monitoring = Bus::connect(&config.nats, Traffic::Monitoring).await?;
        let found = journal::take_over(&bus).await?;
        let index = config.state_dir.join(format!("history-{}.sqlite", found.cluster));
        let history = History::open(&bus, &index).await?;
        let logs = Arc::new(LogStore::open(&bus, config.limits.log_store).await?);
        let (traces, trace_writer) = Traces::open(&bus).await?;
        let inbox = Inbox::open(&bus.client).await?;

        let (clock, limits, epoch) = (Clock::start(), config.limits, found.journal.sequence);
        let (events, event_writer) = EventLog::open(&monitoring, clock.now()).await?;
        let usage = monitoring.client.subscribe(subjects::NODE_USAGE.all()).await?;
        let with_files =
            found.state.jobs_after(JobId::NONE).filter(|job| !job.accepted.spec.files.is_empty());
        let found_running =
            with_files.flat_map(|job| job.live_attempts().map(|attempt| attempt.id)).collect();
        let scheduler = Scheduler::new(clock.now(), config.settings(), found.state);
        let agents = Agents::new(found.cluster.clone(), found.incarnation, limits.suspect_after);
        let cluster = Cluster::new(scheduler, found.registry, agents);
        let (leader, handle) =
            Leader::new(cluster, found.journal, clock, traces.sender.clone(), events.clone());
        let (config, address) = (Arc::new(config), listener.local_addr()?);
        let services = Arc::new(Services {
            store: Store::new(config.clone(), found.cluster.clone(), clock),
            traces,
            events,
            metrics: metrics::Latest::default(),
            vault: Vault::new(&key, &found.cluster)?,
            dials: rest::Dials::default(),
            url: config.url_for_agents(address),
            started_at: clock.now(),
            found_running,
            config,
            cluster: found.cluster,
            founder: founder.name.clone(),
            bus,
            clock,
            leader: handle.clone(),
            history,
            logs,
        });

        let mut tasks = JoinSet::new();
        tasks.spawn(leader.run(found.snapshots, limits.snapshot_every));
        tasks.spawn(inbox.run(services.clone(), epoch));
        let (admin, token) =
            (User { identity: founder, role: AccessRole::Admin }, TokenHash::of(&admin_token));
        if handle.accounts.borrow().holder_of(&token) != Some(&admin) {
            handle.change(|cluster, _| cluster.set_user(admin, token)).await?;
        }
        tasks.spawn(trace_writer);
        tasks.spawn(webhooks::call_all(services.clone()));
        tasks.spawn(store::upkeep::sweep_for_ever(services.clone()));
        tasks.spawn(event_writer);
        tasks.spawn(samples::hear(usage, services.clone()));
        tasks.spawn(announcements::publish_totals(monitoring, services.clone()));
        tasks.spawn(rest::serve(listener, services.clone()));
        tasks.spawn(async move { services.history.archive(&services.leader).await });
        Ok(Self { address, admin_token, tasks })
    }

    /// Waits until the coordinator cannot go on.
    pub async fn failure(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(Ok(Err(error))) => error,
            Some(Err(panic)) => panic.into(),
            _ => anyhow::anyhow!("the connection to NATS was closed"),
        }
    }
}

async fn free_space(folder: &Path) -> anyhow::Result<Bytes> {
    let folder = folder.to_owned();
    let disk = tokio::task::spawn_blocking(move || nix::sys::statvfs::statvfs(&folder)).await??;
    Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

/// Building it reads the machine's certificates, if the URL needs them, and so blocks.
fn web_client(url: &WebUrl) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().connect_timeout(std::time::Duration::from_secs(10));
    if url.is_encrypted() { builder } else { builder.tls_certs_only([]) }
}

/// It is made if it is not there.
fn kept_token(state_dir: &Path, name: &str) -> io::Result<String> {
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    let path = state_dir.join(name);
    if !path.try_exists()? {
        let mut file = tempfile::NamedTempFile::new_in(state_dir)?;
        file.write_all(accounts::new_token().as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
    }
    Ok(fs::read_to_string(path)?.trim().to_owned())
}
