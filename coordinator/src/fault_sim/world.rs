//! The state of one simulated run: virtual time, the queue of events, and the random numbers.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use remuda_common::base::time::Timestamp;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    clients,
    faults::{self, Rates},
    head::{self, Head},
    node::Node,
    oracle::{self, Oracle},
    store::Stored,
};
use crate::config::Config;

/// For how long faults are injected.
pub const FAULT_PERIOD: Duration = Duration::from_secs(45);
/// The time in which every job must end. It is long, because a node that has been lost backs off
/// for a while, and because a clock may have gone back.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(1800);
/// Everything that is counted. The quick set of seeds must meet each of these at least once.
pub const ALL_KINDS: [&str; 39] = [
    "messages lost",
    "messages repeated",
    "messages late",
    "appends lost",
    "appends with their answer lost",
    "appends stored after their time-out",
    "appends acknowledged with sequence 0",
    "stale reads",
    "crashes of a head",
    "crashes within a step",
    "pauses of a head",
    "heads cut off",
    "outages of the store",
    "second leaders",
    "clock jumps",
    "damaged snapshots",
    "crashes of an agent",
    "reboots",
    "nodes cut off",
    "nodes cut off from the shared disk",
    "nodes declared lost",
    "outages of Docker",
    "calls to Docker lost",
    "answers from Docker lost",
    "calls to Docker carried out late",
    "late starts that ran nothing",
    "containers pruned",
    "terms",
    "steps of the clock",
    "leaders fenced",
    "nodes lost",
    "jobs acknowledged",
    "containers",
    "containers killed",
    "superseded containers stopped",
    "marks written",
    "containers killed by their marks",
    "containers frozen",
    "containers thawed",
];

/// How often each kind of thing has happened.
#[derive(Default, Clone)]
pub struct Statistics {
    pub counts: BTreeMap<&'static str, u64>,
    /// A checksum over every record that was stored.
    pub digest: u32,
}

impl Statistics {
    pub fn add(&mut self, other: &Self) {
        for (kind, count) in &other.counts {
            *self.counts.entry(kind).or_default() += count;
        }
    }
}

type Event = Box<dyn FnOnce(&mut World) + Send>;

/// Everything that is simulated, and the oracle that watches it.
pub struct World {
    pub rng: Pcg64,
    pub rates: Rates,
    pub config: Arc<Config>,
    pub has_three_heads: bool,
    pub heads: [Head; 3],
    pub nodes: Vec<Node>,
    /// The journal and the snapshots.
    pub logs: [Stored; 2],
    pub store_is_down_until: Instant,
    pub record_room: usize,
    /// The marks of superseded attempts on the shared disk.
    pub marks: BTreeSet<String>,
    pub oracle: Oracle,
    pub statistics: Statistics,
    pub tasks: JoinSet<()>,
    pub began: Instant,
    shared: std::sync::Weak<Mutex<World>>,
    /// Events by their time, and then by the order in which they were made.
    events: BTreeMap<(Instant, u64), Event>,
    events_made: u64,
    /// Wakes the event loop before the time that it has gone to sleep until.
    has_earlier_event: Arc<Notify>,
    violation: Option<String>,
    /// Whether to print the story of the run.
    is_verbose: bool,
}

/// A handle on the world, for tasks.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }
}

impl World {
    pub fn shared(&self) -> Shared {
        Shared(self.shared.upgrade().unwrap())
    }

    pub fn chance(&mut self, rate: f64) -> bool {
        rate > 0.0 && self.rng.random_bool(rate)
    }

    /// Decides whether a fault happens, and counts it if so.
    pub fn fault_happens(&mut self, rate: f64, kind: &'static str) -> bool {
        let happens = self.chance(rate);
        if happens {
            self.count(kind);
        }
        happens
    }

    /// A random duration.
    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.random_range(range))
    }

    pub fn count(&mut self, kind: &'static str) {
        *self.statistics.counts.entry(kind).or_default() += 1;
        self.trace(|| kind.to_owned());
    }

    /// Prints a line of the story, if the run is verbose.
    pub fn trace(&self, what: impl FnOnce() -> String) {
        if self.is_verbose {
            println!("{:8.3} {}", self.began.elapsed().as_secs_f64(), what());
        }
    }

    /// Ends the run at the first violation.
    pub fn require(&mut self, verdict: Result<(), String>) {
        if let Err(violation) = verdict {
            self.violation.get_or_insert(format!(
                "at {:.3} s, {violation}",
                self.began.elapsed().as_secs_f64()
            ));
            self.has_earlier_event.notify_one();
        }
    }

    /// The uptime of every node.
    pub fn uptime(&self) -> Duration {
        self.began.elapsed()
    }

    /// The date by a clock that is off by `error` milliseconds.
    pub fn date(&self, error: i64) -> Timestamp {
        Timestamp::from_millis(1_900_000_000_000 + error) + self.began.elapsed()
    }

    pub fn after(&mut self, delay: Duration, event: impl FnOnce(&mut Self) + Send + 'static) {
        let at = Instant::now() + delay;
        if self.events.first_key_value().is_none_or(|((next, _), _)| at < *next) {
            self.has_earlier_event.notify_one();
        }
        self.events_made += 1;
        self.events.insert((at, self.events_made), Box::new(event));
    }

    /// Sends a message over the bus, which may lose, repeat or delay it.
    pub fn send(&mut self, arrive: impl FnOnce(&mut Self) + Clone + Send + 'static) {
        let copies = if self.fault_happens(self.rates.loss, "messages lost") {
            0
        } else if self.fault_happens(self.rates.repeat, "messages repeated") {
            2
        } else {
            1
        };
        for _ in 0..copies {
            let longest =
                if self.fault_happens(self.rates.lateness, "messages late") { 15_000 } else { 4 };
            let delay = self.millis(1..longest);
            self.after(delay, arrive.clone());
        }
    }

    /// Runs the events that are due. Returns the time of the next event, or the first violation.
    fn run_due_events(&mut self) -> Result<Instant, String> {
        while let Some(ended) = self.tasks.try_join_next() {
            // A task that was only aborted is a head that has crashed on purpose.
            if let Err(error) = ended
                && error.is_panic()
            {
                self.require(Err(error.to_string()));
            }
        }
        while self.violation.is_none()
            && let Some(due) =
                self.events.first_entry().filter(|next| next.key().0 <= Instant::now())
        {
            due.remove()(self);
        }
        let next =
            self.events.first_key_value().map_or(Instant::now() + FAULT_PERIOD, |((at, _), _)| *at);
        match self.violation.take() {
            Some(violation) => Err(violation),
            None => Ok(next),
        }
    }
}

fn config(rng: &mut Pcg64) -> Config {
    let snapshot_every = ["4K", "16K", "8M"][rng.random_range(0..3)];
    let most_silent = [25, 100][rng.random_range(0..2)];
    let limits = format!(
        "suspect_after = '6s'\nlost_after = '12s'\nsnapshot_every = '{snapshot_every}'\nmost_silent_percent = {most_silent}"
    );
    toml::from_str(&format!("state_dir = '/'\nnats = ''\n[limits]\n{limits}")).unwrap()
}

/// Runs one seed to its end, or to its first violation.
pub async fn run(seed: u64, is_verbose: bool) -> Result<Statistics, String> {
    let mut rng = Pcg64::seed_from_u64(seed);
    let wake = Arc::new(Notify::new());
    let world = Shared(Arc::new_cyclic(|shared| {
        Mutex::new(World {
            rates: Rates::default(),
            config: config(&mut rng).into(),
            has_three_heads: rng.random_bool(0.75),
            heads: Default::default(),
            nodes: (0..rng.random_range(2..=4))
                .map(|number| Node::new(number, rng.random_range(1..=2)))
                .collect(),
            logs: Default::default(),
            store_is_down_until: Instant::now(),
            // With little room, a round takes several records, and a crash can fall between them.
            record_room: [1, 600, 100_000][rng.random_range(0..3)],
            marks: BTreeSet::new(),
            oracle: Oracle::default(),
            statistics: Statistics::default(),
            tasks: JoinSet::new(),
            began: Instant::now(),
            shared: shared.clone(),
            events: BTreeMap::new(),
            events_made: 0,
            has_earlier_event: wake.clone(),
            violation: None,
            is_verbose,
            rng,
        })
    }));
    {
        let world = &mut *world.lock();
        head::start(world, 0);
        for node in 0..world.nodes.len() {
            world.start_agent(node);
        }
        world.after(Duration::from_secs(1), |world| {
            if world.has_three_heads {
                head::start(world, 1);
                head::start(world, 2);
            }
            clients::begin(world);
            faults::begin(world);
        });
    }
    let events = async {
        loop {
            let next = world.lock().run_due_events();
            tokio::select! {
                biased;
                () = wake.notified() => {}
                () = sleep_until(next?) => {}
            }
        }
    };
    let outcome = tokio::select! {
        biased;
        violation = events => violation,
        outcome = oracle::check_progress(&world, PROGRESS_TIMEOUT) => outcome,
    };
    // Tasks, events and heads hold the world, so they are taken out in order to free it. They are
    // dropped only after the lock has been released, since dropping one may take the lock.
    let statistics = world.lock().statistics.clone();
    let _tasks = std::mem::take(&mut world.lock().tasks);
    let _events = std::mem::take(&mut world.lock().events);
    let _heads = std::mem::take(&mut world.lock().heads);
    outcome.map(|()| statistics)
}
