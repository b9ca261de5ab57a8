//! The agent: probes a machine, runs its share of the cluster's work in Docker, and reports.
//!
//! Internal to remuda.

pub mod attempt;
pub mod base;
mod bus;
mod config;
pub mod control;
mod failure;
mod files;
pub mod gpu;
mod logs;
pub mod node;
pub mod runtime;
mod sessions;
mod state_dir;
pub mod telemetry;
mod trace;
pub mod user;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Duration, SystemTime},
};

use anyhow::Context;
use remuda_client::Credential;
use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, NodeName},
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::ending::NextTry,
    node::inventory::Inventory,
    protocol::{agent::ApiEndpoint, subjects, telemetry::NodeUsage},
};
use tokio::sync::{Notify, OnceCell, Semaphore, watch};

pub use crate::{
    attempt::network::likely_address,
    config::{Config, Limits},
    runtime::docker::request::resource,
};
use crate::{
    attempt::{cpusets, shared_memory},
    control::{commands, main_loop, renewal},
    failure::Failure,
    gpu::{
        monitor,
        nvidia::{devices::Devices, toolkit, xid_listener},
    },
    node::{disks, health_script, image_gc, status},
    runtime::docker::{self, request::EngineFacts},
    telemetry::{metrics, usage},
};

/// A node's reason for having no GPUs, until its first probe has ended.
pub const STILL_PROBING: &str = "the first probe of the GPUs has not ended yet";

const TRANSFERS_AT_ONCE: usize = 8;
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(15);

/// What the agent's tasks share.
struct Node {
    name: NodeName,
    config: Config,
    store: state_dir::Store,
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
    probe: watch::Sender<Option<gpu::Probe>>,
    probes_begun: AtomicU64,
    probe_now: Notify,
    incidents: watch::Sender<gpu::incidents::Incidents>,
    /// Why Xid events are not heard, and why the admin's check does not pass.
    deafness: watch::Sender<Option<String>>,
    check_failure: watch::Sender<Option<String>>,
    running: watch::Sender<usage::Running>,
    /// The attempts that have not ended, whether or not they run.
    present: watch::Sender<BTreeSet<AttemptId>>,
    /// The attempts whose containers have exited, until they are removed.
    exited: watch::Sender<BTreeSet<AttemptId>>,
    inventory: watch::Sender<Option<Inventory>>,
    toolkit: toolkit::Toolkit,
    cpusets: cpusets::CpuSets,
    shared_memory: shared_memory::SharedMemory,
    gpu_tests: gpu::test::Tests,
    /// Why the driver did not take the latest limit on a task's GPU memory.
    hard_limit_failure: watch::Sender<Option<String>>,
    usage: watch::Sender<Option<NodeUsage>>,
    outside: watch::Sender<(Cpus, Bytes)>,
    /// A task has been given GPUs in a way that systemd can undo.
    has_fragile_gpus: AtomicBool,
    /// The ids of the images that tasks are about to use.
    images_in_hand: watch::Sender<Vec<std::sync::Weak<String>>>,
    engine_facts: OnceCell<EngineFacts>,
    memlock_refused: AtomicBool,
    pinning_refused: AtomicBool,
    /// Asks for the node's health to be checked at once.
    recheck: Notify,
    /// New at each start.
    run: String,
}

impl Node {
    /// The heads may have changed since an attempt was given its link.
    fn with_current_heads(&self, link: &ApiEndpoint) -> ApiEndpoint {
        let mut link = link.clone();
        link.set_heads(self.credential.borrow().link().heads);
        link
    }

    async fn engine_facts(&self) -> Result<EngineFacts, docker::Error> {
        let ask = async || Ok(EngineFacts::new(&self.config, &self.engine.info().await?));
        self.engine_facts.get_or_try_init(ask).await.copied()
    }

    async fn run_known_good(&self, devices: &Devices) -> Result<(), Failure> {
        let security = self.engine_facts().await?.security;
        self.engine.run_known_good(&self.store.init, security, devices).await
    }

    /// Waits until the inventory shows why a start has failed, so that the job is not sent straight back.
    async fn announce(&self, shows_the_cause: impl Fn(&Inventory) -> bool) -> NextTry {
        self.recheck.notify_one();
        let mut inventory = self.inventory.subscribe();
        let shown =
            inventory.wait_for(|inventory| inventory.as_ref().is_some_and(&shows_the_cause));
        match tokio::time::timeout(INVENTORY_TIMEOUT, shown).await {
            Ok(Ok(_)) => NextTry::ByInventory,
            _ => NextTry::Later,
        }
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
        let cannot_use = || format!("cannot use {}", state_dir.display());
        let store = state_dir::Store::open(&state_dir).with_context(cannot_use)?;
        let cpusets = cpusets::CpuSets::open(&store).with_context(cannot_use)?;
        anyhow::Ok((store, cpusets))
    });
    let measure = || usage::Host::new().map(|mut host| (host.size(), host));
    let (size, host) = off_thread(measure).await?;
    let capacity = match (&config.fake_gpus, size) {
        (Some(fake), _) => fake.capacity(),
        (None, (cpus, memory)) => status::after_reserve(cpus, memory, &config.limits),
    };
    let (store, cpusets) = store.await?;
    let cache_size = config.limits.cache_size;
    let cache = store.root.join("cache");
    let root = store.root.clone();
    let incidents = off_thread(move || gpu::incidents::Incidents::open(&root)).await;
    let node = Arc::new(Node {
        shared_memory: shared_memory::SharedMemory::new(&store),
        store,
        cpusets,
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
        check_failure: watch::Sender::new(
            config.check.as_ref().map(|_| health_script::NOT_YET.to_owned()),
        ),
        running: watch::Sender::default(),
        present: watch::Sender::default(),
        exited: watch::Sender::default(),
        inventory: watch::Sender::new(None),
        toolkit: toolkit::Toolkit::default(),
        gpu_tests: gpu::test::Tests::default(),
        hard_limit_failure: watch::Sender::new(None),
        usage: watch::Sender::new(None),
        outside: watch::Sender::default(),
        has_fragile_gpus: AtomicBool::new(false),
        images_in_hand: watch::Sender::default(),
        engine_facts: OnceCell::new(),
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
    tokio::try_join!(
        status::watch(&node, capacity),
        usage::publish(&node, host, size, capacity),
        monitor::run(&node, capacity.1),
        xid_listener::listen(&node),
        gpu::incidents::keep_on_disk(&node),
        health_script::run_for_ever(&node),
        metrics::serve(&node),
        main_loop::run(&node),
        toolkit::watch(&node),
        shared_memory::sweep(&node),
        gpu::test::retest_failed(&node),
        logs::serve(&node, log_requests),
        node.logs.wake_followers(),
        sessions::serve(&node, dials),
        files::forget_unsaved(&node),
        commands::serve(&node, errands),
        renewal::run(&node),
        node.bus.follow_the_heads(node.credential.subscribe()),
        disks::watch(&node),
        image_gc::run(&node),
    )?;
    Ok(())
}

pub fn is_running(state_dir: &std::path::Path) -> bool {
    std::fs::File::open(state_dir.join(state_dir::LOCK))
        .is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// The host name, without its domain.
pub fn default_node_name() -> Result<NodeName, UserError> {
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
