//! A node: the real reconciler, with stand-ins for its supervisors and for Docker.

use std::{collections::BTreeMap, time::Duration};

use rand::RngExt;
use remuda_agent::{
    attempt::order::Order,
    control::reconciler::{Action, Reconciler},
};
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::ending::Exit,
    node::inventory::{Gpu, Inventory},
    protocol::{
        agent::{Assignment, DesiredSet, Ended, Observed, Report},
        enrollment::Protocol,
        telemetry::{AgentId, Heartbeat, SCHEMA},
    },
};
use tokio::time::Instant;

use super::world::World;

const BEAT_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub struct Container {
    pub labels: Assignment,
    since: Timestamp,
    /// None while it runs.
    pub exit: Option<Exit>,
    is_signalled: bool,
}

struct Agent {
    id: AgentId,
    reconciler: Reconciler,
    /// Each with whether it has told of its end.
    supervisors: BTreeMap<AttemptId, (Assignment, Order, bool)>,
    last_report: Option<Report>,
}

pub struct Node {
    pub name: NodeName,
    inventory: Inventory,
    pub containers: BTreeMap<AttemptId, Container>,
    agent: Option<Agent>,
    boots: u32,
    runs: u32,
    pub clock_error: i64,
    pub cut_off_until: Option<Instant>,
    pub docker_is_down_until: Option<Instant>,
}

fn lasts(until: Option<Instant>) -> bool {
    until.is_some_and(|until| Instant::now() < until)
}

impl Node {
    pub fn new(number: usize, gpus: u32) -> Self {
        let gpu = |index| {
            Gpu::new(
                format!("g{number}-{index}").parse().unwrap(),
                index,
                None,
                Some(Bytes::gib(80)),
            )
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
            agent: None,
            boots: 0,
            runs: 0,
            clock_error: 0,
            cut_off_until: None,
            docker_is_down_until: None,
        }
    }
}

impl World {
    /// Unless the agent has ended by then.
    fn on_agent(
        &mut self,
        node: usize,
        delay: Duration,
        event: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let run = self.nodes[node].runs;
        self.after(delay, move |world| {
            if world.nodes[node].runs == run && world.nodes[node].agent.is_some() {
                event(world);
            }
        });
    }

    pub fn start_agent(&mut self, node: usize) {
        let own = &mut self.nodes[node];
        own.runs += 1;
        let id = AgentId { boot: own.boots.to_string(), run: own.runs.to_string() };
        own.agent = Some(Agent {
            id,
            reconciler: Reconciler::default(),
            supervisors: BTreeMap::new(),
            last_report: None,
        });
        self.beat(node);
        let delay = self.millis(1..300);
        self.on_agent(node, delay, move |world| world.survey(node));
    }

    pub fn stop_agent(&mut self, node: usize, down_for: Duration, reboots: bool) {
        let own = &mut self.nodes[node];
        if own.agent.take().is_none() {
            return;
        }
        own.boots += u32::from(reboots);
        for id in own.containers.keys().copied().filter(|_| reboots).collect::<Vec<_>>() {
            self.end_container(node, id, Exit::Interrupted { code: Some(255) });
        }
        self.after(down_for, move |world| world.start_agent(node));
    }

    fn beat(&mut self, node: usize) {
        self.speak(node, true);
        self.on_agent(node, BEAT_EVERY, move |world| world.beat(node));
    }

    fn survey(&mut self, node: usize) {
        let own = &mut self.nodes[node];
        if lasts(own.docker_is_down_until) {
            return self.on_agent(node, RETRY_AFTER, move |world| world.survey(node));
        }
        let found = own.containers.values().map(|container| container.labels.clone()).collect();
        own.agent.as_mut().unwrap().reconciler.survey(found);
        self.act(node);
        self.on_agent(node, Duration::from_secs(20), move |world| world.survey(node));
    }

    pub fn hear_set(&mut self, node: usize, set: DesiredSet) {
        let own = &mut self.nodes[node];
        if let Some(agent) =
            own.agent.as_mut().filter(|agent| agent.id == set.agent && !lasts(own.cut_off_until))
        {
            let said =
                (set.generation.sequence, set.attempts.iter().map(|it| it.id).collect::<Vec<_>>());
            agent.reconciler.desire(set);
            self.trace(|| format!("node {node} hears {said:?}"));
            self.act(node);
        }
    }

    fn act(&mut self, node: usize) {
        let Some(agent) = &mut self.nodes[node].agent else { return };
        let mut stirred = Vec::new();
        for action in agent.reconciler.plan() {
            match action {
                Action::Supervise(assignment) => {
                    stirred.push(assignment.id);
                    agent.supervisors.insert(assignment.id, (assignment, Order::Run, false));
                }
                Action::Order(id, order) => {
                    stirred.push(id);
                    agent.supervisors.get_mut(&id).unwrap().1 = order;
                }
            }
        }
        for id in stirred {
            self.wake_supervisor(node, id);
        }
        self.speak(node, false);
    }

    pub fn speak(&mut self, node: usize, speaks_up: bool) {
        let time = self.date(self.nodes[node].clock_error);
        let world = self.shared();
        let Node { name, inventory, agent: Some(agent), cut_off_until, .. } = &mut self.nodes[node]
        else {
            return;
        };
        let reconciler = &agent.reconciler;
        let name = name.clone();
        let protocol = Protocol::CURRENT;
        let report = Report {
            protocol,
            agent: agent.id.clone(),
            generation: reconciler.generation(),
            attempts: reconciler.report(),
            incidents: Vec::new(),
            logs: Vec::new(),
            strays: reconciler.is_informed().then(Vec::new),
        };
        let is_news = agent.last_report.replace(report.clone()).as_ref() != Some(&report);
        if lasts(*cut_off_until) || !(speaks_up || is_news) {
            return;
        }
        if speaks_up {
            let beat = Heartbeat {
                schema: SCHEMA,
                node: name.clone(),
                time,
                version: String::new(),
                protocol,
                agent: agent.id.clone(),
                inventory: inventory.clone(),
            };
            self.send(move |own| {
                own.send_to_leaders(async |leader| {
                    let world = world.clone();
                    let node = beat.node.clone();
                    let note_heartbeat = move |term, now| {
                        world.lock().oracle.last_heartbeats.insert((term, node), now);
                    };
                    leader.observe_round(note_heartbeat).await?;
                    leader.on_heartbeat(beat.node.clone(), beat.clone(), None).await
                });
            });
        }
        self.send(move |own| {
            own.send_to_leaders(async |leader| leader.on_report(name.clone(), report.clone()).await)
        });
    }

    fn wake_supervisor(&mut self, node: usize, id: AttemptId) {
        let delay = self.millis(1..400);
        self.on_agent(node, delay, move |world| world.supervise(node, id));
    }

    fn end_container(&mut self, node: usize, id: AttemptId, exit: Exit) {
        if let Some(container) =
            self.nodes[node].containers.get_mut(&id).filter(|it| it.exit.is_none())
        {
            container.exit = Some(exit.clone());
            self.trace(|| format!("container {id} ends: {exit:?}"));
            self.oracle.exits.insert(id, Some(exit));
            self.wake_supervisor(node, id);
        }
    }

    /// One step, from whatever state the container is in.
    fn supervise(&mut self, node: usize, id: AttemptId) {
        let since = self.date(self.nodes[node].clock_error);
        let own = &mut self.nodes[node];
        if lasts(own.docker_is_down_until) {
            return self.on_agent(node, RETRY_AFTER, move |world| world.supervise(node, id));
        }
        let agent = own.agent.as_mut().unwrap();
        let Some((assignment, order, has_ended)) = agent.supervisors.get_mut(&id) else { return };
        let is_stopped = assignment.stop.or(order.halt()).is_some();
        let exit = match own.containers.get_mut(&id) {
            _ if *has_ended && *order == Order::Remove => {
                own.containers.remove(&id);
                agent.supervisors.remove(&id);
                agent.reconciler.removed(id);
                return self.act(node);
            }
            _ if *has_ended => return,
            None if is_stopped || assignment.started => Exit::Interrupted { code: None },
            None => {
                let labels = assignment.clone();
                self.on_container_start(node, &labels);
                self.nodes[node]
                    .containers
                    .insert(id, Container { labels, since, exit: None, is_signalled: false });
                let longest = if self.chance(0.15) { 70_000 } else { 12_000 };
                let length = self.millis(100..longest);
                let code = i32::from(self.rng.random_bool(0.1));
                self.after(length, move |world| {
                    world.end_container(node, id, Exit::with_code(code))
                });
                return self.wake_supervisor(node, id);
            }
            Some(Container { exit: Some(exit), .. }) => exit.clone(),
            Some(running) => {
                agent.reconciler.observe(id, Observed::Running { since: running.since });
                if order.halt().is_some() && !std::mem::replace(&mut running.is_signalled, true) {
                    self.on_container_stop(id);
                    let grace = self.millis(1..3000);
                    self.after(grace, move |world| {
                        world.end_container(node, id, Exit::with_code(143))
                    });
                }
                return self.act(node);
            }
        };
        *has_ended = true;
        let ran = own.containers.get(&id).map(|container| (container.since, since));
        agent
            .reconciler
            .observe(id, Observed::Ended(Ended { ran, ..Ended::without_running(exit) }));
        self.act(node);
    }
}
