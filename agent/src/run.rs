//! Starts the agent: opens its state, builds its parts, connects them, and runs their tasks.
//!
//! This is the only file that knows every part. A `watch::Sender` goes to the one part that writes that
//! state, and each part that reads the state gets a receiver.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use remuda_client::Credential;
use remuda_common::{
    base::units::Bytes,
    protocol::{subjects, telemetry::AgentId},
};
use remuda_wire::uptime::Uptime;
use sd_notify::NotifyState;
use tokio::sync::watch;

use crate::{
    attempt::{
        cpusets::CpuSets,
        diagnosis::Diagnoser,
        fence::{leases, marks::Marker, old_init::OldInits},
        finish::Finisher,
        handover::HandoverWatch,
        layout::Layouts,
        local_host::AttemptSteps,
        prepare::Preparer,
        shared_memory::SharedMemory,
    },
    base::{Capacity, Trigger, off_thread},
    bus::Bus,
    config::Config,
    control::{
        commands::Commands,
        main_loop::{MainLoop, Published},
        renewal::Renewal,
    },
    files::{self, Cache, Transfers},
    gpu::{
        WatchContext,
        incidents::IncidentLog,
        memory_limit::MemoryLimiter,
        monitor::{Monitor, ProcessAttributor, probe_channel},
        testing::{GpuTests, Tester},
    },
    logs::{KeptLogs, LogServer},
    node::{
        disks::{Disks, MountChecker},
        health_script::HealthScript,
        image_gc,
        images::Images,
        inventory::InventoryWatch,
        process_limit::ProcessLimits,
        status::{HealthInputs, NodeSize, StatusTask},
    },
    runtime::{firewall::Firewall, trial::KnownGoodContainer},
    scratch::{DiskGuard, ScratchOffer},
    sessions,
    state_dir::{CACHE, StateDir, UNSAVED},
    telemetry::{
        host::HostSampler,
        metrics::{self, MetricSources},
        usage::UsageTask,
    },
};

/// What an earlier run of the agent has left on disk.
struct SavedState {
    credential: Credential,
    state_dir: Arc<StateDir>,
    cpusets: Arc<CpuSets>,
    cache: Arc<Cache>,
    incidents: IncidentLog,
}

impl SavedState {
    /// This blocks.
    fn open(root: &Path, cache_size: Bytes) -> anyhow::Result<Self> {
        let credential = Credential::require(root)?;
        let cannot_use = || format!("cannot use {}", root.display());
        let state_dir = StateDir::open(root).with_context(cannot_use)?;
        let cpusets = CpuSets::open(&state_dir).with_context(cannot_use)?;
        let cache =
            Cache::open(state_dir.root.join(CACHE), cache_size).context("cannot use the cache")?;
        Ok(Self {
            credential,
            incidents: IncidentLog::open(&state_dir.root),
            state_dir: Arc::new(state_dir),
            cpusets: Arc::new(cpusets),
            cache: Arc::new(cache),
        })
    }
}

/// Runs the agent until it is dropped or cannot go on. Either way, containers are left running.
pub async fn run(config: Config) -> anyhow::Result<()> {
    config.check()?;
    let config = Arc::new(config);
    let limits = config.limits;
    let root = config.state_dir.clone();
    let SavedState { credential, state_dir, cpusets, cache, incidents } =
        off_thread(move || SavedState::open(&root, limits.cache_size)).await?;
    let node = credential.name.clone();
    let run_id = uuid::Uuid::new_v4().to_string();

    // The state that tasks share.
    let published = Published::default();
    if let Some(enrollment) = &credential.enrollment {
        published.shared_directories.send_replace(enrollment.shared.clone());
    }
    let credential = watch::Sender::new(credential);
    let inventory = watch::Sender::new(None);
    let usage = watch::Sender::new(None);
    let external_load = watch::Sender::new(Capacity::default());
    let exited = watch::Sender::default();
    let recheck_health = Trigger::default();
    let inventory_watch =
        InventoryWatch { latest: inventory.subscribe(), recheck: recheck_health.clone() };
    let (probe_sender, probes) = probe_channel();
    let kept_logs = Arc::new(KeptLogs::default());

    // The outside world. Nothing here waits for the container engine, the driver or a head.
    let engine = config.container_engine()?;
    let gpu_backend = config.gpu_backend(&node);
    let bus = Bus::connect(credential.subscribe()).await?;
    let uptime = Arc::new(Uptime::open().context("cannot read the machine's uptime")?);
    let known_good = KnownGoodContainer { engine: engine.clone(), init: state_dir.init.clone() };
    let backend = gpu_backend.clone();
    let measure = move || HostSampler::new(backend).map(|host| (host.total(), host));
    let (total, host_sampler) = off_thread(measure).await?;
    let size = NodeSize::new(total, gpu_backend.pretended_capacity(), &limits);

    // The GPUs.
    let memory_limiter = Arc::new(MemoryLimiter::new(gpu_backend.clone(), probes.clone()));
    let tester = Tester {
        node: node.clone(),
        state_dir: state_dir.root.clone(),
        backend: gpu_backend.clone(),
        engine: engine.clone(),
        node_devices: config.node_devices(),
    };
    let gpu_tests = Arc::new(GpuTests::new(tester, probes.clone()));
    let gpu_monitor = Monitor {
        backend: gpu_backend.clone(),
        runtime: engine.clone(),
        state_dir: state_dir.clone(),
        attributor: ProcessAttributor::new(
            node.clone(),
            engine.clone(),
            config.gpu_services.clone(),
        ),
        incidents: incidents.clone(),
        probes: probe_sender,
        running: published.running.subscribe(),
        exited: exited.subscribe(),
        memory_limit_failure: memory_limiter.failure(),
        node_memory: size.offered.memory,
        interval: limits.usage_every,
    };
    let watch_context = WatchContext {
        probes: probes.clone(),
        incidents: incidents.clone(),
        known_good: known_good.clone(),
        recheck_health: recheck_health.clone(),
    };

    // The node's disks and files.
    let disks = Arc::new(Disks::new(
        MountChecker::new(limits.mount_deadline),
        published.shared_directories.subscribe(),
        config.not_mounted.clone(),
        inventory_watch.clone(),
    ));
    let disk_guard =
        DiskGuard::open(state_dir.clone(), engine.clone(), cache.clone(), uptime.clone(), limits)
            .await?;
    let scratch_offer = ScratchOffer::open(state_dir.root.clone(), limits).await?;
    let images = Arc::new(Images::new(engine.clone(), state_dir.images(), limits));
    let shared_memory = Arc::new(SharedMemory::new(&state_dir, published.jobs.subscribe()));
    let hidden = config.hidden_with(&state_dir.root);
    let transfers = Transfers::new(cache.clone(), hidden, limits, credential.subscribe());
    let transfers = Arc::new(transfers.context("cannot watch for changes to checkpoints")?);
    let checkpoints = files::watch_checkpoints(
        transfers.clone(),
        state_dir.clone(),
        published.running.subscribe(),
    );
    let log_server = LogServer::new(bus.clone(), state_dir.clone(), kept_logs.clone())
        .context("cannot watch log files")?;

    // The steps of an attempt.
    let diagnoser = Diagnoser {
        known_good,
        gpu_backend: gpu_backend.clone(),
        node_devices: config.node_devices(),
        recheck_health: recheck_health.clone(),
        is_cpuset_refused: watch::Sender::new(false),
        is_memlock_refused: watch::Sender::new(false),
    };
    let is_memlock_refused = diagnoser.is_memlock_refused.subscribe();
    let steps = AttemptSteps {
        preparer: Preparer {
            node: node.clone(),
            bus: bus.clone(),
            scripts: config.scripts.clone(),
            disks: disks.clone(),
            images: images.clone(),
            gpu_backend: gpu_backend.clone(),
            probes: probes.clone(),
            transfers: transfers.clone(),
            log_limit: limits.log_buffer,
        },
        marker: Marker {
            hidden: config.hidden_with(&state_dir.root),
            timeout: limits.mount_deadline,
        },
        grants: published.grants.subscribe(),
        handover: HandoverWatch {
            usage: usage.subscribe(),
            live_attempts: published.live_attempts.subscribe(),
        },
        layouts: Arc::new(Layouts {
            config: config.clone(),
            state_dir: state_dir.clone(),
            engine: engine.clone(),
            gpu_backend: gpu_backend.clone(),
            probes: probes.clone(),
            gpu_tests: gpu_tests.clone(),
            memory_limiter: memory_limiter.clone(),
            cpusets: cpusets.clone(),
            shared_memory: shared_memory.clone(),
            process_limits: ProcessLimits::new(size, limits.processes),
            inventory: inventory_watch,
            is_cpuset_refused: diagnoser.is_cpuset_refused.subscribe(),
            is_memlock_refused: is_memlock_refused.clone(),
        }),
        diagnoser,
        firewall: Firewall { engine: engine.clone(), init: state_dir.init.clone() },
        memory_limiter: memory_limiter.clone(),
        disk_guard: disk_guard.clone(),
        finisher: Finisher {
            cpusets,
            probes: probes.clone(),
            transfers: transfers.clone(),
            scripts: config.scripts.clone(),
            kept_logs: kept_logs.clone(),
            exited,
        },
        recheck_health: recheck_health.clone(),
    };

    // Health and telemetry.
    let health_script = HealthScript::new(config.check.clone());
    let status_task = StatusTask {
        config: config.clone(),
        size,
        state_dir: state_dir.root.clone(),
        engine: engine.clone(),
        gpu_backend: gpu_backend.clone(),
        probes: probes.clone(),
        credential: credential.subscribe(),
        inputs: HealthInputs {
            check_failure: health_script.failure(),
            shared_directory_fault: disks.fault(),
            failed_homes: disks.failed_homes(),
            memory_limit_failure: memory_limiter.failure(),
            is_memlock_refused,
            scratch: scratch_offer.subscribe(),
            external_load: external_load.subscribe(),
        },
        recheck: recheck_health.clone(),
        inventory,
    };
    let metric_sources = MetricSources {
        node: node.clone(),
        gpu_backend: gpu_backend.clone(),
        usage: usage.subscribe(),
        running: published.running.subscribe(),
        incidents: incidents.subscribe(),
        external_load: external_load.subscribe(),
    };
    let usage_task = UsageTask {
        size,
        limits,
        bus: bus.clone(),
        engine: engine.clone(),
        state_dir: state_dir.clone(),
        cache: cache.clone(),
        probes,
        running: published.running.subscribe(),
        recheck_health: recheck_health.clone(),
        usage,
        external_load,
    };

    // The conversation with the coordinator.
    let heads = credential.subscribe();
    let renewal = Renewal {
        state_dir: state_dir.root.clone(),
        bus: bus.clone(),
        roster_revision: published.roster_revision.subscribe(),
        credential,
    };
    let commands = Commands {
        node: &node,
        run: &run_id,
        bus: &bus,
        gpu_tests: &gpu_tests,
        set_log_level: config.set_log_level,
    };
    let lease_task = leases::pass_on(published.grants.subscribe(), state_dir.clone());
    let old_inits = OldInits {
        bus: bus.clone(),
        runtime: engine.clone(),
        state_dir: state_dir.clone(),
        uptime: uptime.clone(),
        grants: published.grants.subscribe(),
    };
    let old_init_task = old_inits.run(published.running.subscribe());
    let main_loop = MainLoop {
        node: node.clone(),
        agent: AgentId { boot: state_dir.boot_id.clone(), run: run_id.clone() },
        protocol: config.protocol,
        heartbeat_interval: limits.heartbeat_every,
        bus: bus.clone(),
        uptime,
        runtime: engine,
        state_dir: state_dir.clone(),
        steps: Arc::new(steps),
        incidents: incidents.clone(),
        kept_logs,
        log_limit: limits.log_size,
        inventory: status_task.inventory.subscribe(),
        published,
    };

    let log_requests = bus.subscribe_as_node(subjects::LOG).await?;
    let session_requests = bus.subscribe_as_node(subjects::SESSION).await?;
    let command_requests = bus.subscribe_as_node(subjects::COMMAND).await?;
    let metrics_listener = metrics::listen(config.metrics).await?;
    notify_systemd();
    tokio::try_join!(
        main_loop.run(),
        commands.serve(command_requests),
        renewal.run(),
        lease_task,
        old_init_task,
        bus.follow_heads(heads),
        status_task.run(&node),
        health_script.run(&node, &recheck_health),
        disks.watch(limits.heartbeat_every),
        disk_guard.run(),
        scratch_offer.run(),
        image_gc::run(&images, &cache, limits),
        checkpoints,
        files::unsaved::store_when_possible(
            transfers,
            state_dir.root.join(UNSAVED),
            limits.usage_every.duration() * 2
        ),
        shared_memory.release_when_unused(),
        gpu_monitor.run(),
        gpu_backend.watch(watch_context),
        gpu_tests.retest_failed(),
        incidents.persist(),
        usage_task.run(&node, host_sampler),
        metrics::serve(metrics_listener, metric_sources),
        log_server.run(log_requests),
        sessions::serve(session_requests, &bus, &state_dir),
    )?;
    Ok(())
}

/// Tells systemd, if that has started the agent, that the agent is ready. The agent is ready even while
/// the container engine or the heads are down, since it waits for both.
fn notify_systemd() {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that the agent is ready: {error}");
    }
}
