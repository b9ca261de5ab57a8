//! The coordinator: keeps the journal, hears the agents, runs the scheduler and serves REST.
//!
//! Internal to remuda.

mod accounts;
mod agents;
mod announcements;
mod audit;
pub mod backup;
mod bus;
mod cluster;
mod config;
mod directory;
mod event_log;
mod fold;
pub mod founding;
mod history;
mod inbox;
mod intake;
mod journal;
pub mod keys;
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
mod system;
pub mod tls;
mod traces;
mod vault;
mod webhooks;

use std::{
    collections::BTreeSet, fs, io, net::SocketAddr, os::unix::fs::PermissionsExt, path::Path,
    sync::Arc,
};

use anyhow::Context;
use remuda_common::{
    control::Link,
    ids::{AttemptId, ClusterId, JobId},
    mistake::Mistake,
    secrets::Secret,
    spec::Identity,
    subjects,
    time::Timestamp,
    units::Bytes,
    web::WebUrl,
};
use remuda_link::files;
use remuda_scheduler::Scheduler;
use tokio::{
    net::{TcpListener, UnixListener},
    sync::watch,
    task::JoinSet,
};

use crate::{
    accounts::{Mint, random_secret},
    agents::Agents,
    audit::Audit,
    bus::{Bus, Login, Traffic},
    cluster::Cluster,
    directory::Directory,
    event_log::EventLog,
    history::History,
    inbox::Inbox,
    leader::{Clock, Handle, Leader},
    log_store::LogStore,
    store::Store,
    system::System,
    traces::Traces,
    vault::Vault,
};
pub use crate::{
    config::{Config, DEFAULT_PORT, Limits, SiteCertificate, StoreConfig},
    keys::Keys,
};

/// In the state folder.
const ADMIN_TOKEN: &str = "admin.token";

/// What request handlers share.
struct Services {
    config: Arc<Config>,
    cluster: ClusterId,
    /// The admin whose token is kept in the state folder.
    founder: Identity,
    keys: Keys,
    mint: Mint,
    certificate: Option<watch::Sender<tls::Served>>,
    login: Login,
    system: System,
    directory: Directory,
    audit: Audit,
    throttle: rest::Throttle,
    relayed: rest::Relayed,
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
    started_at: Timestamp,
    /// The attempts with files that were live then.
    found_running: BTreeSet<AttemptId>,
}

impl Services {
    fn link(&self, token: Secret) -> Link {
        Link {
            url: self.mint.url.clone(),
            authority: self.mint.authority.clone(),
            token: Some(token),
        }
    }
}

/// A running coordinator. Dropping it stops it, and no job notices.
pub struct Coordinator {
    /// The founder's.
    pub admin: Link,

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

/// None until a coordinator has run there. This blocks.
pub fn admin_token(state_dir: &Path) -> io::Result<Option<Secret>> {
    Ok(files::if_present(fs::read_to_string(state_dir.join(ADMIN_TOKEN)))?.map(Secret))
}

/// Any user may connect.
pub fn listen_locally(socket: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        anyhow::ensure!(
            std::os::unix::net::UnixStream::connect(socket).is_err(),
            "another of remuda's services has it"
        );
        fs::create_dir_all(files::folder_of(socket))?;
        files::if_present(fs::remove_file(socket))?;
        let listener = UnixListener::bind(socket)?;
        fs::set_permissions(socket, fs::Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", socket.display()))
}

async fn connect(
    config: &Config,
    keys: &Keys,
    own_authority: Option<String>,
    clock: Clock,
) -> anyhow::Result<(Login, System, Bus)> {
    let authority = if keys.uses_site_nats() { keys.site_authority.clone() } else { own_authority };
    let login = Login { urls: config.nats.clone(), authority, pass: keys.coordinator_pass()? };
    let system = System::connect(&Login { pass: keys.system_pass()?, ..login.clone() }).await?;
    let bus = match Bus::connect(&login, Traffic::Control).await {
        // A site's NATS has yet to hear of remuda's account. Sending that each time would undo revocations.
        Err(error) if error.is::<bus::Refused>() => {
            system.set_account(keys, clock.latest(), &[]).await?;
            Bus::connect(&login, Traffic::Control).await?
        }
        other => other?,
    };
    Ok((login, system, bus))
}

impl Coordinator {
    /// `founder` becomes an admin, with the token that the state folder holds.
    pub async fn start(
        config: Config,
        listener: TcpListener,
        founder: Identity,
    ) -> anyhow::Result<Self> {
        config.check()?;
        let (config, clock) = (Arc::new(config), Clock::start());
        let own = config.clone();
        let opened = tokio::task::spawn_blocking(move || {
            let keys = Keys::open(&own.state_dir)?;
            let secret = |name| files::kept(&own.state_dir.join(name), || Ok(random_secret()));
            let tls = (tls::authority(&own)?, tls::Served::open(&own, clock.latest())?);
            anyhow::Ok((keys, secret(ADMIN_TOKEN)?, secret(vault::KEY_FILE)?, tls))
        });
        let (keys, admin_token, key, (authority, certificate)) =
            opened.await?.with_context(|| format!("cannot use {}", config.state_dir.display()))?;
        let (login, system, bus) = connect(&config, &keys, authority.clone(), clock).await?;
        journal::is_blank(&bus).await?;
        let restored = backup::restoring::run(&config, &bus, &login, clock)
            .await
            .context("cannot restore the backup")?;
        let monitoring = Bus::connect(&login, Traffic::Monitoring).await?;
        let found = journal::take_over(&bus).await?;
        let index = history::index_file(&config.state_dir, &found.cluster, found.incarnation);
        let (audit, audit_writer) = Audit::open(&bus).await?;
        let history = History::open(&bus, &index).await?;
        let logs = Arc::new(LogStore::open(&bus, config.limits.log_store).await?);
        let (traces, trace_writer) = Traces::open(&bus).await?;
        let inbox = Inbox::open(&bus.client).await?;

        let (limits, epoch) = (config.limits, found.journal.sequence);
        let (events, event_writer) = EventLog::open(&monitoring, clock.now()).await?;
        let usage = monitoring.client.subscribe(subjects::NODE_USAGE.all()).await?;
        let with_files =
            found.state.jobs_after(JobId::NONE).filter(|job| !job.accepted.spec.files.is_empty());
        let found_running =
            with_files.flat_map(|job| job.live_attempts().map(|attempt| attempt.id)).collect();
        let scheduler = Scheduler::new(clock.now(), config.settings(), found.state);
        let agents = Agents::new(
            found.cluster.clone(),
            found.incarnation,
            config.shared.clone(),
            limits.suspect_after,
        );
        let mut cluster = Cluster::new(scheduler, found.registry, agents);
        if found.is_restored {
            cluster.settle_until(clock.now() + limits.lost_after);
        }
        let (leader, handle) =
            Leader::new(cluster, found.journal, clock, traces.sender.clone(), events.clone());
        let mint = Mint {
            issuer: keys.issuer(),
            url: config.public_url(listener.local_addr()?),
            authority,
        };
        let (relayed, from_login_hosts) = rest::Relayed::new();
        let services = Arc::new(Services {
            store: Store::new(
                config.clone(),
                login.clone(),
                store::part_of(&found.cluster, found.incarnation)?,
                clock,
            ),
            traces,
            events,
            metrics: metrics::Latest::default(),
            vault: Vault::new(&key, &found.cluster)?,
            dials: rest::Dials::default(),
            throttle: rest::Throttle::new(limits.requests_per_second),
            directory: Directory::default(),
            keys,
            mint,
            certificate,
            login,
            system,
            audit,
            relayed,
            started_at: clock.now(),
            found_running,
            config,
            cluster: found.cluster,
            founder: founder.clone(),
            bus,
            clock,
            leader: handle,
            history,
            logs,
        });

        let mut tasks = JoinSet::new();
        tasks.spawn(leader.run(found.snapshots, limits.snapshot_every));
        tasks.spawn(inbox.run(services.clone(), epoch));
        tasks.spawn(audit_writer);
        founding::admit_founder(&services, founder, &admin_token).await?;
        founding::take_up(&services).await?;
        if let Some(what) = restored {
            founding::note_on_the_head(&services, "restore a backup", "remuda restore", what).await;
            tokio::fs::remove_file(services.config.state_dir.join(backup::PENDING)).await?;
        }
        tasks.spawn(system::keep_revocations_enforced(services.clone()));
        tasks.spawn(tls::keep_renewed(services.clone()));
        tasks.spawn(trace_writer);
        tasks.spawn(webhooks::call_all(services.clone()));
        tasks.spawn(store::upkeep::sweep_for_ever(services.clone()));
        tasks.spawn(event_writer);
        tasks.spawn(samples::hear(usage, services.clone()));
        tasks.spawn(announcements::publish_totals(monitoring, services.clone()));
        let socket = services.config.socket.as_deref().map(listen_locally).transpose()?;
        tasks.spawn(rest::serve(listener, socket, from_login_hosts, services.clone()));
        let admin = services.link(Secret(admin_token));
        tasks.spawn(async move { services.history.archive(&services.leader).await });
        Ok(Self { admin, tasks })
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
