//! A node. Its agent has the real reconciler and the real supervisors, around which this file plays the
//! main loop.
//!
//! - `runtime`: the fake container runtime, which fails as Docker does.
//! - `init`: PID 1 of each container, with the real guard of its fence.
//! - `host`: the rest of what a supervisor needs, such as the state directory and the clock.

mod host;
mod init;
mod runtime;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use remuda_agent::{
    attempt::{
        order::Order,
        supervisor::{Event, Supervisor},
    },
    control::{
        contact::Contact,
        reconciler::{Action, Reconciler},
    },
    failure::Failure,
    runtime::{ContainerRuntime, Owner, leftover_assignment},
};
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        units::{Bytes, Cpus},
    },
    node::inventory::{Gpu, Inventory},
    protocol::{
        agent::{Assignment, DesiredSet, Generation, LeaseRenewal, Report},
        enrollment::ProtocolVersion,
        telemetry::{AgentId, Heartbeat, SCHEMA},
    },
};
use tokio::{
    sync::{mpsc, watch},
    task::AbortHandle,
    time::{Instant, sleep},
};

use self::{
    host::{AttemptDirectory, SimulatedHost},
    runtime::{Container, FakeRuntime},
};
use super::world::{Shared, World};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const SURVEY_INTERVAL: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// One run of a node's agent. A crash loses all of this.
struct Agent {
    id: AgentId,
    /// The cluster is known once a desired set has come.
    owner: Option<Owner>,
    reconciler: Reconciler,
    contact: Contact,
    orders: BTreeMap<AttemptId, watch::Sender<Order>>,
    events: mpsc::Sender<Event>,
    tasks: Vec<AbortHandle>,
    last_report: Option<Report>,
    received_sets: BTreeMap<Generation, Vec<Assignment>>,
}

/// A simulated node. Its containers and directories outlive its agent.
pub struct Node {
    pub name: NodeName,
    inventory: Inventory,
    pub containers: BTreeMap<AttemptId, Container>,
    pub directories: BTreeMap<AttemptId, AttemptDirectory>,
    agent: Option<Agent>,
    boots: u32,
    runs: u32,
    /// How far the node's clock is off, in milliseconds.
    pub clock_error: i64,
    pub cut_off_until: Option<Instant>,
    pub docker_is_down_until: Option<Instant>,
    /// Until this time, whatever touches the shared disk hangs.
    pub disk_is_down_until: Option<Instant>,
}

fn is_in_effect(until: Option<Instant>) -> bool {
    until.is_some_and(|until| Instant::now() < until)
}

impl Node {
    pub fn new(number: usize, gpus: u32) -> Self {
        let gpu = |index| {
            let uuid = format!("g{number}-{index}").parse().unwrap();
            Gpu::new(uuid, index, None, Some(Bytes::gib(80)))
        };
        Self {
            name: format!("n{number}").parse().unwrap(),
            inventory: Inventory {
                cpus: Cpus::whole(16),
                memory: Bytes::gib(128),
                gpus: (0..gpus).map(gpu).collect(),
                ..Inventory::default()
            },
            containers: BTreeMap::new(),
            directories: BTreeMap::new(),
            agent: None,
            boots: 0,
            runs: 0,
            clock_error: 0,
            cut_off_until: None,
            docker_is_down_until: None,
            disk_is_down_until: None,
        }
    }
}

impl World {
    /// Only the agent's own tasks may call this, since they end with it.
    fn agent(&mut self, node: usize) -> &mut Agent {
        self.nodes[node].agent.as_mut().expect("the agent is running")
    }

    /// Starts a task that ends when the agent crashes.
    fn spawn_in_agent(&mut self, node: usize, task: impl Future<Output = ()> + Send + 'static) {
        let handle = self.tasks.spawn(task);
        self.agent(node).tasks.push(handle);
    }

    pub fn start_agent(&mut self, node: usize) {
        let (event_sender, events) = mpsc::channel(256);
        let state = &mut self.nodes[node];
        state.runs += 1;
        state.agent = Some(Agent {
            id: AgentId { boot: state.boots.to_string(), run: state.runs.to_string() },
            owner: None,
            reconciler: Reconciler::default(),
            contact: Contact::default(),
            orders: BTreeMap::new(),
            events: event_sender,
            tasks: Vec::new(),
            last_report: None,
            received_sets: BTreeMap::new(),
        });
        self.spawn_in_agent(node, send_heartbeats(self.shared(), node));
        self.spawn_in_agent(node, receive_events(self.shared(), node, events));
    }

    /// Crashes the agent wherever its supervisors happen to be, and starts a new one later.
    pub fn stop_agent(&mut self, node: usize, down_for: Duration, reboots: bool) {
        let Some(agent) = self.nodes[node].agent.take() else { return };
        for task in agent.tasks {
            task.abort();
        }
        if reboots {
            self.nodes[node].boots += 1;
            self.interrupt_containers(node);
        }
        self.after(down_for, move |world| world.start_agent(node));
    }

    pub fn receive_desired_set(&mut self, node: usize, set: DesiredSet) {
        let state = &mut self.nodes[node];
        let Some(agent) = &mut state.agent else { return };
        if agent.id != set.agent || is_in_effect(state.cut_off_until) {
            return;
        }
        let owner = Owner { cluster: set.cluster.clone(), node: state.name.clone() };
        if agent.owner.replace(owner.clone()).is_none() {
            self.spawn_in_agent(node, take_surveys(self.shared(), node, owner));
        }
        self.trace(|| {
            let ids: Vec<_> = set.attempts.iter().map(|attempt| attempt.id.to_string()).collect();
            format!("node {node} receives set {}: {ids:?}", set.generation.sequence)
        });
        // An agent reports only the generation, so the loss of the second set would go unnoticed.
        let earlier = self.agent(node).received_sets.insert(set.generation, set.attempts.clone());
        if earlier.is_some_and(|earlier| earlier != set.attempts) {
            let sequence = set.generation.sequence;
            self.require(Err(format!(
                "node {node} has had two different sets numbered {sequence}"
            )));
        }
        self.agent(node).reconciler.desire(set);
        self.pass_on_lease(node);
        self.carry_out_plan(node);
    }

    pub fn receive_renewal(&mut self, node: usize, renewal: LeaseRenewal) {
        let state = &mut self.nodes[node];
        let Some(agent) = &mut state.agent else { return };
        if agent.id == renewal.agent && !is_in_effect(state.cut_off_until) {
            agent.contact.on_renewal(renewal);
            self.pass_on_lease(node);
        }
    }

    /// Writes the latest lease to the directory of each attempt that is still wanted.
    fn pass_on_lease(&mut self, node: usize) {
        let agent = self.agent(node);
        let Some(lease) = agent.contact.lease(agent.reconciler.generation()) else { return };
        for id in agent.reconciler.desired_attempts() {
            if let Some(directory) = self.nodes[node].directories.get_mut(&id) {
                directory.lease = lease;
            }
        }
    }

    fn carry_out_plan(&mut self, node: usize) {
        for action in self.agent(node).reconciler.plan() {
            match action {
                Action::Supervise(assignment) => self.spawn_supervisor(node, assignment),
                Action::Order(id, order) => {
                    self.agent(node).orders[&id].send_replace(order);
                }
            }
        }
        self.send_report(node, false);
    }

    fn spawn_supervisor(&mut self, node: usize, assignment: Assignment) {
        let world = self.shared();
        let agent = self.agent(node);
        let owner = agent.owner.clone().expect("a plan follows a desired set");
        let (order_sender, orders) = watch::channel(Order::Run);
        agent.orders.insert(assignment.id, order_sender);
        let runtime = Arc::new(FakeRuntime { world: world.clone(), node });
        let host =
            SimulatedHost { world, node, owner: owner.clone(), assignment: assignment.clone() };
        let events = agent.events.clone();
        let mut supervisor = Supervisor::new(runtime, host, &owner, assignment, orders, events);
        if !agent.reconciler.is_informed() {
            supervisor =
                supervisor.without_starting(Failure::Unreachable("no survey yet".to_owned()));
        }
        self.spawn_in_agent(node, supervisor.run());
    }

    /// Sends a report if it has changed. With `with_heartbeat`, sends a heartbeat and a report in any case.
    pub fn send_report(&mut self, node: usize, with_heartbeat: bool) {
        let time = self.date(self.nodes[node].clock_error);
        let uptime = self.uptime();
        let shared = self.shared();
        let Node { name, inventory, agent: Some(agent), cut_off_until, .. } = &mut self.nodes[node]
        else {
            return;
        };
        let name = name.clone();
        let mut report = Report {
            protocol: ProtocolVersion::CURRENT,
            agent: agent.id.clone(),
            generation: agent.reconciler.generation(),
            before_restart: None,
            attempts: agent.reconciler.report(),
            incidents: Vec::new(),
            logs: Vec::new(),
            log_limit: None,
            strays: agent.reconciler.is_informed().then(Vec::new),
            asked_at_ms: None,
        };
        let has_changed = agent.last_report.as_ref() != Some(&report);
        agent.last_report = Some(report.clone());
        if is_in_effect(*cut_off_until) || !(with_heartbeat || has_changed) {
            return;
        }
        if with_heartbeat {
            report.asked_at_ms = Some(uptime.as_millis() as u64);
            let heartbeat = Heartbeat {
                schema: SCHEMA,
                node: name.clone(),
                time,
                cluster_time: agent.contact.cluster_time(uptime),
                version: String::new(),
                protocol: ProtocolVersion::CURRENT,
                agent: agent.id.clone(),
                inventory: inventory.clone(),
            };
            self.send(move |world| {
                world.send_to_leaders(async |leader| {
                    let shared = shared.clone();
                    let node = heartbeat.node.clone();
                    let note_heartbeat = move |term, now| {
                        shared.lock().oracle.last_heartbeats.insert((term, node), now);
                    };
                    leader.observe_round(note_heartbeat).await?;
                    leader.on_heartbeat(heartbeat.node.clone(), heartbeat.clone(), None).await
                });
            });
        }
        self.send(move |world| {
            world.send_to_leaders(async |leader| {
                leader.on_report(name.clone(), report.clone()).await
            })
        });
    }
}

async fn send_heartbeats(world: Shared, node: usize) {
    loop {
        world.lock().send_report(node, true);
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

async fn receive_events(world: Shared, node: usize, mut events: mpsc::Receiver<Event>) {
    while let Some(event) = events.recv().await {
        let mut world = world.lock();
        let agent = world.agent(node);
        match event {
            Event::Observed(id, observed) => agent.reconciler.observe(id, observed),
            Event::Removed(id) => {
                agent.reconciler.removed(id);
                agent.orders.remove(&id);
            }
        }
        world.carry_out_plan(node);
    }
}

async fn take_surveys(world: Shared, node: usize, owner: Owner) {
    let runtime = FakeRuntime { world: world.clone(), node };
    loop {
        let listed = runtime.list(&owner).await;
        let delay = if listed.is_ok() { SURVEY_INTERVAL } else { RETRY_DELAY };
        {
            let mut world = world.lock();
            match listed {
                Ok(mut found) => {
                    found.extend(
                        world.nodes[node].directories.keys().copied().map(leftover_assignment),
                    );
                    world.agent(node).reconciler.survey(found);
                }
                Err(_) => world.agent(node).reconciler.fail_survey(),
            }
            world.carry_out_plan(node);
        }
        sleep(delay).await;
    }
}
