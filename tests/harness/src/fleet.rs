//! Simulated agents, for tests and benchmarks that need many nodes.
//!
//! Each agent has its own credential and connection to NATS, speaks the real protocol, and runs the
//! real reconciler. It starts no container: a task just lasts as many seconds as the last word of
//! its command says.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use async_nats::Client;
use futures_util::{StreamExt, stream};
use remuda_agent::{
    attempt::order::Order,
    control::reconciler::{Action, Reconciler},
};
use remuda_client::{Credential, bus};
use remuda_common::{
    VERSION,
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::{ending::Exit, resource_usage::ResourceUsage},
    node::{
        inventory::{Gpu, Inventory},
        state::NodeState,
    },
    protocol::{
        agent::{DesiredSet, Ended, LaunchReply, Observed, Report},
        enrollment::{MachineKind, ProtocolVersion},
        subjects::{self, PerNode},
        telemetry::{
            AgentId, AttemptUsage, GpuReading, GpuUse, Heartbeat, HostUsage, NodeEvent, NodeUsage,
            SCHEMA, TaskSample,
        },
    },
};
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{Instant, MissedTickBehavior, interval_at, sleep},
};

use crate::Cluster;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const HEARTBEATS_PER_USAGE: u64 = 3;
const STOPPED: Exit = Exit::Interrupted { code: Some(143) };

/// Simulated agents that have joined a cluster. They stop when this is dropped.
pub struct Fleet {
    /// The highest id of a job whose launch details any agent has received.
    pub latest_start: watch::Receiver<JobId>,
    counters: Arc<Counters>,
    _agents: JoinSet<()>,
}

struct Counters {
    latest_start: watch::Sender<JobId>,
    started: AtomicU64,
    ended: AtomicU64,
}

impl Fleet {
    pub fn start(cluster: &Cluster, nodes: u32, gpus: u32) -> Self {
        let admin = remuda_client::Client::new(cluster.admin_link()).unwrap();
        let issuer = cluster.keys().issuer_text();
        let counters = Arc::new(Counters {
            latest_start: watch::Sender::new(JobId::NONE),
            started: AtomicU64::new(0),
            ended: AtomicU64::new(0),
        });
        let join = async |number: u32| {
            let name: NodeName = format!("gpu{number:05}").parse().unwrap();
            let mut credential =
                Credential::new(MachineKind::Node, name.clone(), issuer.clone(), admin.endpoint())
                    .unwrap();
            credential.enroll(&admin).await.unwrap();
            let options = bus::options(None, move || credential.nats_credentials()).unwrap();
            let options = options.custom_inbox_prefix(subjects::NODE_INBOX.of(&name));
            let bus = options.retry_on_initial_connect().connect(cluster.nats_url()).await.unwrap();
            (number, Agent::new(name, gpus, bus, counters.clone()))
        };
        let mut agents = JoinSet::new();
        cluster.runtime.block_on(async {
            let mut joining = stream::iter(0..nodes).map(join).buffer_unordered(16);
            while let Some((number, agent)) = joining.next().await {
                agents.spawn(agent.run(HEARTBEAT_INTERVAL * number / nodes, number.into()));
            }
        });
        let fleet =
            Self { latest_start: counters.latest_start.subscribe(), counters, _agents: agents };
        crate::until("every node is ready", || cluster.get("status")["nodes"]["ready"] == nodes);
        fleet
    }

    pub fn running_tasks(&self) -> u64 {
        // The ends are read first, so that they cannot outnumber the starts.
        let ended = self.ended_tasks();
        self.counters.started.load(Relaxed) - ended
    }

    pub fn ended_tasks(&self) -> u64 {
        self.counters.ended.load(Relaxed)
    }

    /// Counts the events, from now on, that mark a node as suspect or lost.
    pub fn count_suspicions(&self, cluster: &Cluster) -> watch::Receiver<u64> {
        let options = cluster.nats_options("monitor");
        let url = cluster.nats_url();
        let bus = cluster.runtime.block_on(options.connect(url)).unwrap();
        let mut events =
            cluster.runtime.block_on(bus.subscribe(subjects::NODE_EVENTS.all())).unwrap();
        let (count, counted) = watch::channel(0);
        cluster.runtime.spawn(async move {
            while let Some(message) = events.next().await {
                let NodeEvent { state, .. } = serde_json::from_slice(&message.payload).unwrap();
                if matches!(state, NodeState::Suspect | NodeState::Lost) {
                    count.send_modify(|count| *count += 1);
                }
            }
        });
        counted
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// What has happened to a simulated container.
enum ContainerEvent {
    /// The container has started, and will run for this long.
    Started(AttemptId, Duration),
    Exited(AttemptId),
}

struct Container {
    /// When the container started, if it has.
    since: Option<Timestamp>,
    /// The task that waits for the container's next event.
    step: AbortHandle,
}

struct Agent {
    name: NodeName,
    id: AgentId,
    inventory: Inventory,
    bus: Client,
    reconciler: Reconciler,
    containers: BTreeMap<AttemptId, Container>,
    steps: JoinSet<ContainerEvent>,
    counters: Arc<Counters>,
}

/// Asks for an attempt's launch details until they come, as a real agent does.
async fn launch(bus: Client, node: NodeName, id: AttemptId) -> ContainerEvent {
    loop {
        if let Ok(answer) = bus.request(subjects::LAUNCH.of(&node), id.to_string().into()).await
            && let Some(LaunchReply::Accepted(launch)) =
                serde_json::from_slice(&answer.payload).unwrap()
        {
            let seconds = launch.role.command.last().and_then(|word| word.parse().ok());
            return ContainerEvent::Started(id, Duration::from_secs_f64(seconds.unwrap_or(0.0)));
        }
        sleep(Duration::from_millis(500)).await;
    }
}

impl Agent {
    fn new(name: NodeName, gpus: u32, bus: Client, counters: Arc<Counters>) -> Self {
        let gpu = |index| {
            let uuid = format!("GPU-{name}-{index}").parse().unwrap();
            Gpu::new(uuid, index, Some("NVIDIA H100 80GB HBM3".to_owned()), Some(Bytes::gib(80)))
        };
        let inventory = Inventory {
            hostname: name.to_string(),
            address: Some([127, 0, 0, 1].into()),
            cpus: Cpus::whole(128),
            memory: Bytes::gib(1024),
            gpus: (0..gpus).map(gpu).collect(),
            ..Inventory::default()
        };
        let mut reconciler = Reconciler::default();
        reconciler.survey(Vec::new());
        let id = AgentId { boot: name.to_string(), run: "1".to_owned() };
        Self {
            name,
            id,
            inventory,
            bus,
            reconciler,
            containers: BTreeMap::new(),
            steps: JoinSet::new(),
            counters,
        }
    }

    async fn publish(&self, family: PerNode, message: &impl serde::Serialize) {
        let payload = serde_json::to_vec(message).unwrap();
        self.bus.publish(family.of(&self.name), payload.into()).await.unwrap();
    }

    /// `offset` and `heartbeat_count` differ between agents, to spread their messages evenly.
    async fn run(mut self, offset: Duration, mut heartbeat_count: u64) {
        let mut desired_sets = self.bus.subscribe(subjects::DESIRED.of(&self.name)).await.unwrap();
        let mut roll_calls = self.bus.subscribe(subjects::ROLL_CALL).await.unwrap();
        let mut heartbeat_timer = interval_at(Instant::now() + offset, HEARTBEAT_INTERVAL);
        let mut last_report = None;
        heartbeat_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut is_heartbeat_due = false;
            tokio::select! {
                Some(message) = desired_sets.next() => {
                    self.reconciler.desire(serde_json::from_slice::<DesiredSet>(&message.payload).unwrap());
                }
                Some(step) = self.steps.join_next() => {
                    // A step that was aborted has no event.
                    if let Ok(event) = step {
                        self.on_event(event);
                    }
                }
                Some(_) = roll_calls.next() => is_heartbeat_due = true,
                _ = heartbeat_timer.tick() => {
                    is_heartbeat_due = true;
                    heartbeat_count += 1;
                }
            }
            self.act();
            if is_heartbeat_due {
                self.publish(subjects::HEARTBEAT, &self.heartbeat()).await;
            }
            let report = Some(self.report());
            if is_heartbeat_due || report != last_report {
                self.publish(subjects::REPORT, &report).await;
                last_report = report;
            }
            if is_heartbeat_due && heartbeat_count.is_multiple_of(HEARTBEATS_PER_USAGE) {
                self.publish(subjects::NODE_USAGE, &self.usage()).await;
            }
        }
    }

    fn on_event(&mut self, event: ContainerEvent) {
        match event {
            ContainerEvent::Started(id, length) => {
                let Some(container) = self.containers.get_mut(&id) else { return };
                let since = *container.since.insert(now());
                container.step = self.steps.spawn(async move {
                    if !length.is_zero() {
                        sleep(length).await;
                    }
                    ContainerEvent::Exited(id)
                });
                self.counters.started.fetch_add(1, Relaxed);
                self.counters.latest_start.send_if_modified(|latest| {
                    let before = std::mem::replace(latest, id.job.max(*latest));
                    before != *latest
                });
                self.reconciler.observe(id, Observed::Running { since });
            }
            ContainerEvent::Exited(id) => self.end(id, Exit::SUCCESS),
        }
    }

    fn end(&mut self, id: AttemptId, exit: Exit) {
        if let Some(Container { since, step }) = self.containers.remove(&id) {
            step.abort();
            self.counters.ended.fetch_add(since.is_some().into(), Relaxed);
            let ran = since.map(|since| (since, now()));
            self.reconciler
                .observe(id, Observed::Ended(Ended { ran, ..Ended::without_running(exit) }));
        }
    }

    fn act(&mut self) {
        while let actions = self.reconciler.plan()
            && !actions.is_empty()
        {
            for action in actions {
                match action {
                    Action::Supervise(assignment) => {
                        let step = self.steps.spawn(launch(
                            self.bus.clone(),
                            self.name.clone(),
                            assignment.id,
                        ));
                        self.containers.insert(assignment.id, Container { since: None, step });
                        if assignment.stop.is_some() {
                            self.end(assignment.id, Exit::Interrupted { code: None });
                        }
                    }
                    Action::Order(id, Order::Stop(_)) => self.end(id, STOPPED),
                    Action::Order(id, Order::Remove) => {
                        self.end(id, STOPPED);
                        self.reconciler.removed(id);
                    }
                    Action::Order(_, Order::Run | Order::Warn) => {}
                }
            }
        }
    }

    fn heartbeat(&self) -> Heartbeat {
        Heartbeat {
            schema: SCHEMA,
            node: self.name.clone(),
            time: now(),
            cluster_time: None,
            version: VERSION.to_owned(),
            protocol: ProtocolVersion::CURRENT,
            agent: self.id.clone(),
            inventory: self.inventory.clone(),
        }
    }

    fn report(&self) -> Report {
        Report {
            protocol: ProtocolVersion::CURRENT,
            agent: self.id.clone(),
            generation: self.reconciler.generation(),
            before_restart: None,
            attempts: self.reconciler.report(),
            incidents: Vec::new(),
            logs: Vec::new(),
            log_limit: None,
            strays: self.reconciler.is_informed().then(Vec::new),
            asked_at_ms: None,
        }
    }

    fn usage(&self) -> NodeUsage {
        // An arbitrary utilisation that differs between jobs, and is mostly high.
        let percent = |id: AttemptId| (100 - (id.job.0 * 37 % 100).pow(2) / 100) as u32;
        let reading = |gpu: &Gpu| {
            let task = self
                .reconciler
                .running()
                .find(|(assignment, _)| assignment.gpus.contains(&gpu.uuid));
            GpuReading {
                utilization_percent: Some(task.map_or(0, |(assignment, _)| percent(assignment.id))),
                memory_used_bytes: Some(Bytes::gib(task.map_or(0, |_| 60))),
                temperature_celsius: Some(60),
                power_watts: Some(400.0),
                ..GpuReading::unmeasured(gpu.clone())
            }
        };
        let attempts = self.reconciler.running().map(|(assignment, _)| {
            let on_gpu =
                GpuUse { utilization_percent: Some(percent(assignment.id)), ..GpuUse::default() };
            AttemptUsage {
                job: assignment.id.job,
                task: assignment.id.task,
                attempt: assignment.id.number,
                gpus: assignment.gpus.clone(),
                now: TaskSample {
                    cpus_used: Some(Cpus::whole(1)),
                    memory_used_bytes: Some(Bytes::gib(1)),
                    on_gpus: vec![on_gpu; assignment.gpus.len()],
                    ..TaskSample::default()
                },
                remaining_work: None,
                so_far: ResourceUsage::default(),
            }
        });
        NodeUsage {
            schema: SCHEMA,
            node: self.name.clone(),
            time: now(),
            host: HostUsage { memory_total_bytes: self.inventory.memory, ..HostUsage::default() },
            gpus: self.inventory.gpus.iter().map(reading).collect(),
            attempts: attempts.collect(),
            cached: Vec::new(),
        }
    }
}
