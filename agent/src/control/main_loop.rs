//! The agent's main loop. It receives desired sets, carries out the reconciler's actions, and sends
//! heartbeats and reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Context;
use futures_util::StreamExt;
use remuda_common::{
    VERSION,
    base::{
        ids::{AttemptId, ClusterId, JobId, NodeName},
        units::{Bytes, Seconds},
    },
    node::inventory::Inventory,
    protocol::{
        agent::{Assignment, DesiredSet, LastSet, LeaseRenewal, Report},
        enrollment::ProtocolVersion,
        subjects,
        telemetry::{AgentId, Heartbeat, SCHEMA},
    },
};
use remuda_wire::uptime::Uptime;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

use super::{
    contact::Contact,
    reconciler::{Action, Reconciler},
    survey::{Survey, Surveyor},
};
use crate::{
    attempt::{
        fence::leases::Granted,
        local_host::{AttemptSteps, LocalHost},
        order::Order,
        supervisor::{Event, Supervisor},
    },
    base::{now, off_thread, send_if_changed},
    bus::Bus,
    failure::Failure,
    gpu::{incidents::IncidentLog, task_usage::RunningTask},
    logs::KeptLogs,
    runtime::{ContainerRuntime, Owner},
    state_dir::StateDir,
};

const EVENT_QUEUE_LENGTH: usize = 256;

/// What the main loop publishes to the agent's other tasks. Nothing else writes these.
#[derive(Default)]
pub struct Published {
    pub running: watch::Sender<Vec<RunningTask>>,
    /// The attempts that hold resources, whether or not they are running.
    pub live_attempts: watch::Sender<BTreeSet<AttemptId>>,
    /// The jobs that have a task here, or are about to. `None` until that is known.
    pub jobs: watch::Sender<Option<BTreeSet<JobId>>>,
    /// Receivers are woken only by a new lease, and not by a change of its attempts.
    pub grants: watch::Sender<Granted>,
    pub shared_directories: watch::Sender<Vec<PathBuf>>,
    /// The revision of the list of heads.
    pub roster_revision: watch::Sender<u64>,
}

/// What the main loop uses.
pub struct MainLoop {
    pub node: NodeName,
    pub agent: AgentId,
    pub protocol: ProtocolVersion,
    pub heartbeat_interval: Seconds,
    pub bus: Bus,
    pub uptime: Arc<Uptime>,
    pub runtime: Arc<dyn ContainerRuntime>,
    pub state_dir: Arc<StateDir>,
    pub steps: Arc<AttemptSteps>,
    pub incidents: IncidentLog,
    pub kept_logs: Arc<KeptLogs>,
    pub log_limit: Bytes,
    pub inventory: watch::Receiver<Option<Inventory>>,
    pub published: Published,
}

/// What the main loop changes as it runs.
struct State {
    /// The cluster is known once a coordinator has sent a desired set.
    owner: Option<Owner>,
    reconciler: Reconciler,
    contact: Contact,
    /// The way to each attempt's supervisor.
    orders: BTreeMap<AttemptId, watch::Sender<Order>>,
    /// The supervisors, and the surveyor.
    tasks: JoinSet<()>,
    events: mpsc::Sender<Event>,
    surveys: mpsc::Sender<Survey>,
    /// Why the latest survey that failed has failed.
    survey_error: String,
    last_report: Option<Report>,
    /// What the agent's earlier run has saved, until this run gets a desired set.
    before_restart: Option<LastSet>,
}

impl State {
    fn on_event(&mut self, event: Event) {
        match event {
            Event::Observed(id, observed) => self.reconciler.observe(id, observed),
            Event::Removed(id) => {
                self.reconciler.removed(id);
                self.orders.remove(&id);
            }
        }
    }

    fn on_survey(&mut self, survey: Survey) {
        match survey {
            Ok(found) => self.reconciler.survey(found),
            Err(error) => {
                self.survey_error = format!("{error:#}");
                self.reconciler.fail_survey();
            }
        }
    }

    fn running_tasks(&self) -> Vec<RunningTask> {
        let Some(owner) = &self.owner else { return Vec::new() };
        let tasks = self.reconciler.running().map(|(assignment, since)| RunningTask {
            container: owner.container_name(assignment.id),
            assignment: assignment.clone(),
            since,
        });
        tasks.collect()
    }
}

impl MainLoop {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut desired_sets = self.bus.subscribe_as_node(subjects::DESIRED).await?;
        let mut renewals = self.bus.subscribe(subjects::lease_renewals(&self.node)).await?;
        let mut roll_calls = self.bus.subscribe(subjects::ROLL_CALL.to_owned()).await?;
        let mut inventory = self.inventory.clone();
        let mut incidents = self.incidents.subscribe();
        let (event_sender, mut events) = mpsc::channel(EVENT_QUEUE_LENGTH);
        let (survey_sender, mut surveys) = mpsc::channel(1);
        let state_dir = self.state_dir.clone();
        let before_restart = off_thread(move || state_dir.last_set()).await?;
        let mut state = State {
            owner: None,
            reconciler: Reconciler::default(),
            contact: Contact::default(),
            orders: BTreeMap::new(),
            tasks: JoinSet::new(),
            events: event_sender,
            surveys: survey_sender,
            survey_error: String::new(),
            last_report: None,
            before_restart,
        };
        let mut heartbeats = interval(self.heartbeat_interval.duration());
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut is_heartbeat_due = false;
            tokio::select! {
                Some(message) = desired_sets.next() => {
                    self.on_desired_set(&mut state, &message.payload).await?;
                }
                Some(message) = renewals.next() => self.on_renewal(&mut state, &message.payload),
                Some(event) = events.recv() => state.on_event(event),
                Some(survey) = surveys.recv() => state.on_survey(survey),
                Some(ended) = state.tasks.join_next() => ended.context("a supervisor failed")?,
                Ok(()) = incidents.changed() => {}
                Some(_) = roll_calls.next() => is_heartbeat_due = true,
                Ok(()) = inventory.changed() => is_heartbeat_due = true,
                () = self.bus.reconnected() => is_heartbeat_due = true,
                _ = heartbeats.tick() => is_heartbeat_due = true,
            }
            while let Ok(event) = events.try_recv() {
                state.on_event(event);
            }
            // The jobs are published before a supervisor starts, or its gang's /dev/shm could be freed.
            send_if_changed(&self.published.jobs, state.reconciler.jobs());
            self.publish_lease(&mut state);
            self.carry_out_plan(&mut state);
            self.published.running.send_replace(state.running_tasks());
            self.published.live_attempts.send_replace(state.reconciler.live_attempts());

            // A change of the inventory may explain an attempt's end, so it is sent before the report.
            is_heartbeat_due |= inventory.has_changed()?;
            let Some(current) = inventory.borrow_and_update().clone() else { continue };
            self.send_updates(&mut state, current, is_heartbeat_due).await;
        }
    }

    async fn on_desired_set(&self, state: &mut State, payload: &[u8]) -> anyhow::Result<()> {
        let set: DesiredSet = match serde_json::from_slice(payload) {
            Ok(set) => set,
            Err(error) => {
                tracing::warn!("cannot read a desired set: {error}");
                return Ok(());
            }
        };
        if set.agent != self.agent || Some(set.generation) < state.reconciler.generation() {
            return Ok(());
        }
        if state.owner.as_ref().is_none_or(|owner| owner.cluster != set.cluster) {
            self.bind_to_cluster(state, &set.cluster).await?;
        }
        self.incidents.acknowledge(set.last_journaled_incident);
        self.published.shared_directories.send_replace(set.shared.clone());
        self.published.roster_revision.send_replace(set.roster);
        if Some(set.generation) != state.reconciler.generation() {
            self.save_last_set(&set).await;
        }
        state.before_restart = None;
        state.reconciler.desire(set);
        Ok(())
    }

    /// A failure is only logged. Even on a full disk, the set's orders must be carried out.
    async fn save_last_set(&self, set: &DesiredSet) {
        let state_dir = self.state_dir.clone();
        let last_set = LastSet { cluster: set.cluster.clone(), generation: set.generation };
        if let Err(error) = off_thread(move || state_dir.save_last_set(&last_set)).await {
            tracing::warn!("cannot save which desired set is the newest: {error}");
        }
    }

    fn on_renewal(&self, state: &mut State, payload: &[u8]) {
        match serde_json::from_slice::<LeaseRenewal>(payload) {
            Ok(renewal) if renewal.agent == self.agent => state.contact.on_renewal(renewal),
            Ok(_for_another_run) => {}
            Err(error) => tracing::warn!("cannot read the renewal of a lease: {error}"),
        }
    }

    fn publish_lease(&self, state: &mut State) {
        let lease = state.contact.lease(state.reconciler.generation());
        let attempts = state.reconciler.desired_attempts();
        self.published.grants.send_if_modified(|granted| {
            let is_renewed = granted.lease != lease;
            *granted = Granted { lease, attempts };
            is_renewed
        });
    }

    /// Fails if the node belongs to another cluster. Otherwise the surveys can begin.
    async fn bind_to_cluster(&self, state: &mut State, cluster: &ClusterId) -> anyhow::Result<()> {
        let state_dir = self.state_dir.clone();
        let to_record = cluster.clone();
        off_thread(move || state_dir.bind_to_cluster(&to_record)).await?;
        let owner = Owner { cluster: cluster.clone(), node: self.node.clone() };
        let surveyor = Surveyor {
            runtime: self.runtime.clone(),
            state_dir: self.state_dir.clone(),
            kept_logs: self.kept_logs.clone(),
            owner: owner.clone(),
        };
        state.tasks.spawn(surveyor.run(state.surveys.clone()));
        state.owner = Some(owner);
        Ok(())
    }

    fn carry_out_plan(&self, state: &mut State) {
        let Some(owner) = state.owner.clone() else { return };
        for action in state.reconciler.plan() {
            match action {
                Action::Supervise(assignment) => self.spawn_supervisor(state, &owner, assignment),
                Action::Order(id, order) => {
                    if let Some(orders) = state.orders.get(&id) {
                        orders.send_replace(order);
                    }
                }
            }
        }
    }

    fn spawn_supervisor(&self, state: &mut State, owner: &Owner, assignment: Assignment) {
        let (order_sender, orders) = watch::channel(Order::Run);
        state.orders.insert(assignment.id, order_sender);
        let host = LocalHost {
            steps: self.steps.clone(),
            owner: owner.clone(),
            assignment: assignment.clone(),
            directory: self.state_dir.attempt(assignment.id),
        };
        let events = state.events.clone();
        let mut supervisor =
            Supervisor::new(self.runtime.clone(), host, owner, assignment, orders, events);
        // Until the runtime has listed its containers, any GPU may be in use.
        if !state.reconciler.is_informed() {
            supervisor =
                supervisor.without_starting(Failure::Unreachable(state.survey_error.clone()));
        }
        state.tasks.spawn(supervisor.run());
    }

    /// Sends a report if it has changed. A heartbeat is always followed by a report.
    async fn send_updates(&self, state: &mut State, inventory: Inventory, is_heartbeat_due: bool) {
        let report = self.report(state);
        // The heartbeat withholds the GPUs of strays, so it is due when those change.
        let strays_before = state.last_report.as_ref().map(strays).unwrap_or_default();
        let sends_heartbeat = is_heartbeat_due || strays(&report) != strays_before;
        if sends_heartbeat {
            self.bus.publish(subjects::HEARTBEAT, &self.heartbeat(state, inventory)).await;
        }
        if sends_heartbeat || state.last_report.as_ref() != Some(&report) {
            let asked_at_ms = sends_heartbeat.then(|| self.uptime.now().as_millis() as u64);
            self.bus.publish(subjects::REPORT, &Report { asked_at_ms, ..report.clone() }).await;
            state.last_report = Some(report);
        }
    }

    fn heartbeat(&self, state: &State, mut inventory: Inventory) -> Heartbeat {
        for stray in state.reconciler.strays() {
            for gpu in inventory.gpus.iter_mut().filter(|gpu| stray.gpus.contains(&gpu.uuid)) {
                gpu.withheld =
                    Some(format!("in use by job {}, which began after the backup", stray.id.job));
            }
        }
        Heartbeat {
            protocol: self.protocol,
            schema: SCHEMA,
            node: self.node.clone(),
            time: now(),
            cluster_time: state.contact.cluster_time(self.uptime.now()),
            version: VERSION.to_owned(),
            agent: self.agent.clone(),
            inventory,
        }
    }

    fn report(&self, state: &State) -> Report {
        let reconciler = &state.reconciler;
        let strays = reconciler.strays().map(|stray| stray.id);
        Report {
            agent: self.agent.clone(),
            generation: reconciler.generation(),
            before_restart: state.before_restart.clone(),
            attempts: reconciler.report(),
            incidents: self.incidents.subscribe().borrow().to_report(),
            logs: self.kept_logs.to_report(),
            log_limit: Some(self.log_limit),
            protocol: self.protocol,
            strays: reconciler.is_informed().then(|| strays.collect()),
            asked_at_ms: None,
        }
    }
}

fn strays(report: &Report) -> &[AttemptId] {
    report.strays.as_deref().unwrap_or_default()
}
