//! Virtual time, the events that wait for it, and the seed's luck.

use std::{
    collections::BTreeMap,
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

pub const FAULTS_FOR: Duration = Duration::from_secs(45);
/// Nodes that have been lost rest for a while, and a clock may have gone back.
const PROGRESS_WITHIN: Duration = Duration::from_secs(1800);
pub const ALL_KINDS: [&str; 26] = [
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
    "outages of Docker",
    "terms",
    "leaders fenced",
    "nodes lost",
    "jobs acknowledged",
    "containers",
    "superseded containers stopped",
];

#[derive(Default, Clone)]
pub struct Tally {
    pub counts: BTreeMap<&'static str, u64>,
    /// Of every record that was stored.
    pub digest: u32,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        for (kind, count) in &other.counts {
            *self.counts.entry(kind).or_default() += count;
        }
    }
}

type Event = Box<dyn FnOnce(&mut World) + Send>;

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
    pub oracle: Oracle,
    pub tally: Tally,
    pub tasks: JoinSet<()>,
    pub began: Instant,
    shared: std::sync::Weak<Mutex<World>>,
    events: BTreeMap<(Instant, u64), Event>,
    events_made: u64,
    has_earlier_event: Arc<Notify>,
    violation: Option<String>,
    is_told: bool,
}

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

    /// Counts it too.
    pub fn befalls(&mut self, rate: f64, kind: &'static str) -> bool {
        self.chance(rate).then(|| self.count(kind)).is_some()
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.random_range(range))
    }

    pub fn count(&mut self, kind: &'static str) {
        *self.tally.counts.entry(kind).or_default() += 1;
        self.tell(|| kind.to_owned());
    }

    pub fn tell(&self, what: impl FnOnce() -> String) {
        if self.is_told {
            println!("{:8.3} {}", self.began.elapsed().as_secs_f64(), what());
        }
    }

    pub fn require(&mut self, verdict: Result<(), String>) {
        if let Err(violation) = verdict {
            self.violation.get_or_insert(format!(
                "at {:.3} s, {violation}",
                self.began.elapsed().as_secs_f64()
            ));
            self.has_earlier_event.notify_one();
        }
    }

    /// By a clock that is off by so many milliseconds.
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

    /// Over the bus.
    pub fn send(&mut self, arrive: impl FnOnce(&mut Self) + Clone + Send + 'static) {
        let copies = match () {
            () if self.befalls(self.rates.loss, "messages lost") => 0,
            () if self.befalls(self.rates.repeat, "messages repeated") => 2,
            () => 1,
        };
        for _ in 0..copies {
            let longest =
                if self.befalls(self.rates.lateness, "messages late") { 15_000 } else { 4 };
            let delay = self.millis(1..longest);
            self.after(delay, arrive.clone());
        }
    }

    /// Gives the time of the next.
    fn run_due_events(&mut self) -> Result<Instant, String> {
        while let Some(ended) = self.tasks.try_join_next() {
            self.require(
                ended.or_else(
                    |error| if error.is_panic() { Err(error.to_string()) } else { Ok(()) },
                ),
            );
        }
        while self.violation.is_none()
            && let Some(due) =
                self.events.first_entry().filter(|next| next.key().0 <= Instant::now())
        {
            due.remove()(self);
        }
        let next =
            self.events.first_key_value().map_or(Instant::now() + FAULTS_FOR, |((at, _), _)| *at);
        self.violation.take().map_or(Ok(next), Err)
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

pub async fn run(seed: u64, is_told: bool) -> Result<Tally, String> {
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
            oracle: Oracle::default(),
            tally: Tally::default(),
            tasks: JoinSet::new(),
            began: Instant::now(),
            shared: shared.clone(),
            events: BTreeMap::new(),
            events_made: 0,
            has_earlier_event: wake.clone(),
            violation: None,
            is_told,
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
            for slot in (1..3).filter(|_| world.has_three_heads).collect::<Vec<_>>() {
                head::start(world, slot);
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
        outcome = oracle::see_it_end(&world, PROGRESS_WITHIN) => outcome,
    };
    // Its tasks and events hold it in turn.
    let (tally, _leftovers) = {
        let world = &mut *world.lock();
        (
            world.tally.clone(),
            (
                std::mem::take(&mut world.tasks),
                std::mem::take(&mut world.events),
                std::mem::take(&mut world.heads),
            ),
        )
    };
    outcome.map(|()| tally)
}
