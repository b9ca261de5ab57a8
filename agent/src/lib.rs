//! The agent: probes a machine, runs its share of the cluster's work in Docker, and reports.
//!
//! Internal to remuda.

mod account;
mod bus;
mod check;
pub mod checkup;
mod cleanup;
mod config;
mod devices;
mod disks;
mod dispatch;
mod docker;
mod errands;
mod failure;
mod files;
pub mod gpus;
mod handover;
mod health;
mod launcher;
mod logs;
mod lookup;
mod meter;
mod metrics;
mod mounts;
mod network;
mod outside;
pub mod reconciler;
mod renewal;
mod scripts;
mod sessions;
mod shell;
mod slurm;
mod store;
mod supervisor;
mod trace;
mod usage;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::SystemTime,
};

use anyhow::Context;
use remuda_common::{
    control::Link,
    ids::{AttemptId, NodeName},
    mistake::Mistake,
    subjects,
    telemetry::NodeUsage,
    time::Timestamp,
    units::{Bytes, Cpus},
};
use remuda_link::Credential;
use tokio::sync::{Notify, OnceCell, Semaphore, watch};

pub use crate::{
    config::{Config, Limits},
    network::likely_address,
};

/// A node's reason for having no GPUs, until its first probe has ended.
pub const STILL_PROBING: &str = "the first probe of the GPUs has not ended yet";

const TRANSFERS_AT_ONCE: usize = 8;

/// What the agent's tasks share.
struct Node {
    name: NodeName,
    config: Config,
    store: store::Store,
    credential: watch::Sender<Credential>,
    /// The revision of the list of heads, by the latest set.
    roster: AtomicU64,
    bus: bus::Bus,
    disks: disks::Disks,
    engine: docker::Engine,
    logs: logs::Logs,
    cache: files::Cache,
    /// Each transfer to or from the store holds a few chunks in memory.
    transfers: Semaphore,
    probe: watch::Sender<Option<gpus::Probe>>,
    probes_begun: AtomicU64,
    probe_now: Notify,
    incidents: watch::Sender<gpus::incidents::Incidents>,
    /// Why Xid events are not heard, and why the admin's check does not pass.
    deafness: watch::Sender<Option<String>>,
    check_failure: watch::Sender<Option<String>>,
    running: watch::Sender<usage::Running>,
    /// The attempts that have not ended, whether or not they run.
    present: watch::Sender<BTreeSet<AttemptId>>,
    usage: watch::Sender<Option<NodeUsage>>,
    outside: watch::Sender<(Cpus, Bytes)>,
    /// A task has been given GPUs in a way that systemd can undo.
    has_fragile_gpus: AtomicBool,
    /// The ids of the images that tasks are about to use.
    images_in_hand: watch::Sender<Vec<std::sync::Weak<String>>>,
    engine_cpus: OnceCell<Cpus>,
    memlock_refused: AtomicBool,
    pinning_refused: AtomicBool,
    /// Asks for the node's health to be checked at once.
    recheck: Notify,
    /// New at each start.
    run: String,
}

impl Node {
    /// The heads may have changed since an attempt was given its link.
    fn with_current_heads(&self, link: &Link) -> Link {
        let mut link = link.clone();
        link.set_heads(self.credential.borrow().link().heads);
        link
    }

    /// What no job may see.
    fn hidden(&self) -> Vec<PathBuf> {
        self.config.hidden.iter().chain([&self.store.root]).cloned().collect()
    }
}

/// Runs until it is dropped or cannot go on. Either way, containers are left running.
pub async fn run(config: Config) -> anyhow::Result<()> {
    config.check()?;
    let state_dir = config.state_dir.clone();
    let credential = watch::Sender::new(off_thread(move || Credential::require(&state_dir)).await?);
    let name = credential.borrow().name.clone();
    let state_dir = config.state_dir.clone();
    let store = off_thread(move || {
        store::Store::open(&state_dir)
            .with_context(|| format!("cannot use {}", state_dir.display()))
    });
    let host = off_thread(usage::Host::new).await?;
    let capacity = match (&config.fake_gpus, host.size()) {
        (Some(fake), _) => fake.capacity(),
        (None, (cpus, memory)) => health::after_reserve(cpus, memory, &config.limits),
    };
    let (store, cache_size) = (store.await?, config.limits.cache_size);
    let cache = store.root.join("cache");
    let root = store.root.clone();
    let incidents = off_thread(move || gpus::incidents::Incidents::open(&root)).await;
    let node = Arc::new(Node {
        store,
        cache: off_thread(move || files::Cache::open(cache, cache_size))
            .await
            .context("cannot use the cache")?,
        transfers: Semaphore::new(TRANSFERS_AT_ONCE),
        engine: docker::Engine::new(config.docker_socket()?),
        bus: bus::Bus::connect(credential.subscribe()).await?,
        credential,
        roster: AtomicU64::new(0),
        disks: disks::Disks::default(),
        logs: logs::Logs::new().context("cannot watch log files")?,
        probe: watch::Sender::new(None),
        probes_begun: AtomicU64::new(0),
        probe_now: Notify::new(),
        incidents: watch::Sender::new(incidents),
        deafness: watch::Sender::new(None),
        check_failure: watch::Sender::new(config.check.as_ref().map(|_| check::NOT_YET.to_owned())),
        running: watch::Sender::default(),
        present: watch::Sender::default(),
        usage: watch::Sender::new(None),
        outside: watch::Sender::default(),
        has_fragile_gpus: AtomicBool::new(false),
        images_in_hand: watch::Sender::default(),
        engine_cpus: OnceCell::new(),
        memlock_refused: AtomicBool::new(false),
        pinning_refused: AtomicBool::new(false),
        recheck: Notify::new(),
        run: uuid::Uuid::new_v4().to_string(),
        name,
        config,
    });
    let log_requests = node.bus.subscribe(subjects::LOG.of(&node.name)).await?;
    let dials = node.bus.subscribe(subjects::DIAL.of(&node.name)).await?;
    let errands = node.bus.subscribe(subjects::ERRAND.of(&node.name)).await?;
    let inventory = watch::Sender::new(None);
    tokio::try_join!(
        health::watch(&node, capacity, &inventory),
        usage::publish(&node, host, capacity),
        gpus::lookout::run(&node, capacity.1),
        gpus::events::listen(&node),
        gpus::incidents::keep_on_disk(&node),
        check::run_for_ever(&node),
        metrics::serve(&node),
        dispatch::run(&node, inventory.subscribe()),
        logs::serve(&node, log_requests),
        node.logs.wake_followers(),
        sessions::serve(&node, dials),
        files::forget_unsaved(&node),
        errands::serve(&node, errands),
        renewal::run(&node),
        node.bus.follow_the_heads(node.credential.subscribe()),
        disks::watch(&node),
        cleanup::run(&node),
    )?;
    Ok(())
}

pub fn is_running(state_dir: &std::path::Path) -> bool {
    std::fs::File::open(state_dir.join(store::LOCK))
        .is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// The host name, without its domain.
pub fn default_node_name() -> Result<NodeName, Mistake> {
    let hostname = gethostname::gethostname();
    hostname.to_string_lossy().split('.').next().unwrap_or_default().parse()
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Runs work that blocks away from the async runtime.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_runtime_is_stopping)) => std::future::pending().await,
    }
}
