//! A coordinator's process: it stands by, leads, and is crashed, paused and cut off.

use std::{
    pin::pin,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use rand::RngExt;
use remuda_common::{
    base::time::Timestamp,
    protocol::{
        agent::{DesiredSet, LeaseRenewal},
        enrollment::MachineKind,
        heads::{self, HeadId, Roster},
        subjects,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Notify, mpsc},
    task::AbortHandle,
    time::Instant,
};

use super::{
    store::{SimulatedLog, snapshots},
    world::{Shared, World},
};
use crate::{
    auth::accounts::{Machine, TokenHash},
    error::RunError,
    ha::standby::{self, Candidate, StandbyHooks, Takeover},
    journal::replica::Replica,
    leader::{Handle, Leader, Outputs},
    logs::{events::EventLog, traces},
    nats::connection::Publisher,
    util::unavailable::Unavailable,
};

/// One of the three machines that can run a coordinator.
#[derive(Default)]
pub struct Head {
    /// Set while the head takes itself for the leader.
    pub handle: Option<Handle>,
    /// By how many milliseconds the head's date is off.
    pub clock_error: i64,
    /// The head whose id this head's next process is to have.
    pub poses_as: Option<usize>,
    /// The number of the head's current process.
    process: u64,
    task: Option<AbortHandle>,
    paused_until: Option<Instant>,
    paused_task: Option<Waker>,
    partition: Option<Partition>,
    connections: u64,
    reconnected: Arc<Notify>,
}

/// A period in which a head reaches neither the store nor the nodes.
#[derive(Clone, Copy)]
struct Partition {
    until: Instant,
    /// Whether the head can tell. A server that is cut off from the others still answers its own head.
    is_noticed: bool,
}

/// One run of one head's coordinator.
#[derive(Clone)]
pub struct Process {
    pub world: Shared,
    slot: usize,
    number: u64,
}

fn id_of(slot: usize) -> HeadId {
    HeadId(slot.to_string())
}

pub fn start(world: &mut World, slot: usize) {
    stop(world, slot);
    let process = Process { world: world.shared(), slot, number: world.heads[slot].process };
    let id = id_of(world.heads[slot].poses_as.take().unwrap_or(slot));
    world.heads[slot].task = Some(world.tasks.spawn(process.run_unless_paused(id)));
}

fn stop(world: &mut World, slot: usize) {
    let head = &mut world.heads[slot];
    head.process += 1;
    head.handle = None;
    head.paused_until = None;
    if let Some(task) = head.task.take() {
        task.abort();
    }
}

/// Stops a head, and starts it again after `down_for` unless something else has started it by then.
pub fn crash(world: &mut World, slot: usize, down_for: Duration) {
    stop(world, slot);
    let process = world.heads[slot].process;
    world.after(down_for, move |world| {
        if world.heads[slot].process == process {
            start(world, slot);
        }
    });
}

pub fn pause(world: &mut World, slot: usize, length: Duration) {
    world.heads[slot].paused_until = Some(Instant::now() + length);
    world.after(length, move |world| {
        if let Some(task) = world.heads[slot].paused_task.take() {
            task.wake();
        }
    });
}

pub fn cut_off(world: &mut World, slot: usize, length: Duration, is_noticed: bool) {
    world.heads[slot].partition = Some(Partition { until: Instant::now() + length, is_noticed });
    world.after(length, move |world| {
        let head = &mut world.heads[slot];
        head.connections += u64::from(is_noticed);
        head.reconnected.notify_one();
    });
}

impl Head {
    fn is_cut_off(&self) -> bool {
        self.partition.is_some_and(|partition| Instant::now() < partition.until)
    }
}

impl World {
    /// Queues a command on every head that takes itself for the leader, as the subscriber does.
    pub fn send_to_leaders(&mut self, command: impl AsyncFn(&Handle) -> Result<(), Unavailable>) {
        for head in &self.heads {
            if !head.is_cut_off()
                && let Some(handle) = &head.handle
            {
                let _full_or_stopping = tokio::task::unconstrained(command(handle)).now_or_never();
            }
        }
    }

    fn roster(&self) -> Roster {
        let count = if self.has_three_heads { 3 } else { 0 };
        let head = |slot| heads::Head {
            id: id_of(slot),
            name: self.nodes[0].name.clone(),
            hostname: String::new(),
            url: String::new(),
            nats: None,
        };
        Roster { heads: (0..count).map(head).collect(), ..Roster::default() }
    }

    fn machines(&self) -> Vec<Machine> {
        let machines = self.nodes.iter().map(|node| Machine {
            kind: MachineKind::Node,
            name: node.name.clone(),
            hostname: String::new(),
            address: String::new(),
            nats_key: String::new(),
            token: TokenHash::of(""),
        });
        machines.collect()
    }
}

impl Process {
    /// A process that no fault touches, for the cold start at the end of a run.
    pub fn observer(world: &Shared) -> Self {
        let mut locked = world.lock();
        locked.heads[0].partition = None;
        Self { world: world.clone(), slot: 0, number: locked.heads[0].process }
    }

    pub fn is_cut_off(&self, world: &World) -> bool {
        world.heads[self.slot].is_cut_off()
    }

    /// A point at which the process may crash. After a crash, every task of the process hangs at its
    /// next step, so that none outlives it.
    pub async fn step(&self) {
        let is_dead = {
            let world = &mut *self.world.lock();
            if world.heads[self.slot].process == self.number
                && world.fault_happens(world.rates.crash, "crashes within a step")
            {
                let down_for = world.millis(0..5000);
                crash(world, self.slot, down_for);
            }
            world.heads[self.slot].process != self.number
        };
        if is_dead {
            std::future::pending().await
        }
    }

    async fn run_unless_paused(self, id: HeadId) {
        let mut process = pin!(self.run(id));
        let Err(end) = std::future::poll_fn(|context| {
            let mut world = self.world.lock();
            let head = &mut world.heads[self.slot];
            if head.paused_until.is_some_and(|until| Instant::now() < until) {
                head.paused_task = Some(context.waker().clone());
                return Poll::Pending;
            }
            drop(world);
            process.as_mut().poll(context)
        })
        .await
        else {
            return;
        };
        let world = &mut *self.world.lock();
        world.trace(|| format!("head {} ends: {end:#}", self.slot));
        match end {
            RunError::Superseded => world.count("leaders fenced"),
            RunError::CutOff(_) => {}
            _ => world.require(Err(format!("a head has stopped: {end:#}"))),
        }
        // A lone head exits, and it takes its service manager a while to start it again.
        let down_for = world.millis(if world.has_three_heads { 1..100 } else { 2000..20_000 });
        crash(world, self.slot, down_for);
    }

    async fn run(&self, head: HeadId) -> Result<(), RunError> {
        let config = self.world.lock().config.clone();
        let snapshots = snapshots(self);
        let candidate = Candidate {
            head,
            lease: config.limits.lease.duration(),
            may_start_journal: self.number == 1 && self.slot == 0,
            saved_time: None,
        };
        let Takeover { replica, clock } =
            standby::take_over(&snapshots, &candidate, &mut self.clone()).await?;
        let outputs = Outputs {
            publisher: self.clone(),
            traces: traces::Sender(mpsc::channel(1).0),
            events: EventLog::new(clock.now()),
        };
        let (mut leader, handle) = Leader::new(&config, replica, clock, snapshots, outputs)?;
        let process = self.clone();
        leader.own_date = Box::new(move || process.date());
        let roster = self.world.lock().roster();
        let machines = self.world.lock().machines();
        handle.seed_cluster(roster, machines).await?;
        self.world.lock().heads[self.slot].handle = Some(handle);
        leader.run().await
    }
}

impl StandbyHooks<SimulatedLog> for Process {
    async fn after_read(
        &mut self,
        replica: &mut Replica<SimulatedLog>,
        _is_fresh: bool,
    ) -> Result<(), RunError> {
        replica.state.forget_finished(self.world.lock().oracle.archived);
        Ok(())
    }

    fn report_trouble(&mut self, trouble: Option<&RunError>) {
        if let Some(error) = trouble {
            self.world.lock().trace(|| format!("standby {}: {error:#}", self.slot))
        }
    }

    fn date(&self) -> Timestamp {
        let world = self.world.lock();
        world.date(world.heads[self.slot].clock_error)
    }

    fn random(&mut self) -> u64 {
        self.world.lock().rng.random()
    }
}

fn as_received<T: DeserializeOwned>(message: &impl Serialize) -> T {
    serde_json::from_slice(&serde_json::to_vec(message).unwrap()).unwrap()
}

impl Publisher for Process {
    fn outage(&self) -> Option<String> {
        let head = &self.world.lock().heads[self.slot];
        (head.is_cut_off() && head.partition?.is_noticed).then(|| "NATS is down".to_owned())
    }

    fn times_connected(&self) -> u64 {
        self.world.lock().heads[self.slot].connections
    }

    async fn reconnected(&self) {
        let reconnected = self.world.lock().heads[self.slot].reconnected.clone();
        reconnected.notified().await;
    }

    async fn publish(&self, subject: String, message: &(impl Serialize + Sync)) {
        self.step().await;
        let world = &mut *self.world.lock();
        if self.is_cut_off(world) {
            return;
        }
        if let Some(name) = subjects::DESIRED.node_in(&subject) {
            let set: DesiredSet = as_received(message);
            let node = world.nodes.iter().position(|node| node.name == name).unwrap();
            world.send(move |world| world.receive_desired_set(node, set));
        } else if let Some(node) =
            world.nodes.iter().position(|node| subjects::lease_renewals(&node.name) == subject)
        {
            let renewal: LeaseRenewal = as_received(message);
            world.send(move |world| world.receive_renewal(node, renewal));
        } else if subject == subjects::ROLL_CALL {
            for node in 0..world.nodes.len() {
                world.send(move |world| world.send_report(node, true));
            }
        }
    }
}
