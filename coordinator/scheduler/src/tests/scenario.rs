//! The vocabulary of the scheduler's tests. Every step checks the invariants.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    api::{JobState, JobView},
    control::{Ended, Observed},
    ending::Exit,
    ids::{JobId, NodeName},
    inventory::{Gpu, Inventory},
    mistake::Mistake,
    spec::{Accepted, DEFAULT_GRACE, Identity, JobSpec, RoleSpec},
    time::Timestamp,
    units::{Bytes, Cpus, Span},
};

use crate::{Event, Input, Scheduler, Settings, State};

pub fn name(node: &str) -> NodeName {
    node.parse().unwrap()
}

/// Four CPUs and 32 GiB for each GPU, or for none.
pub fn machine(node: &str, model: &str, gpus: u32) -> Inventory {
    let gpu = |index| Gpu {
        uuid: format!("{node}-{index}").parse().unwrap(),
        index,
        model: Some(model.to_owned()),
        memory: Some(Bytes::gib(80)),
        fault: None,
    };
    Inventory {
        cpus: Cpus::whole(4 * u64::from(gpus.max(1))),
        memory: Bytes::gib(32 * u64::from(gpus.max(1))),
        gpus: (0..gpus).map(gpu).collect(),
        ..Inventory::default()
    }
}

pub fn job(role: RoleSpec) -> JobSpec {
    let roles = vec![RoleSpec { command: vec!["true".into()], ..role }];
    JobSpec { name: "test".into(), time_limit: None, grace: DEFAULT_GRACE, output: None, roles }
}

pub fn gpus(gpus: u32) -> JobSpec {
    job(RoleSpec { gpus, ..RoleSpec::default() })
}

pub struct Scenario {
    pub scheduler: Scheduler,
    pub now: Timestamp,
    /// The nodes that send heartbeats as time passes.
    pub beating: BTreeMap<NodeName, Inventory>,
    pub journal: Vec<Event>,
    replayed: State,
}

impl Scenario {
    /// Nodes `a`, `b`, ... with so many GPUs each.
    pub fn with_gpus(counts: &[u32]) -> Self {
        let now = Timestamp::from_millis(0);
        let mut scenario = Self {
            scheduler: Scheduler::new(now, Settings::default(), State::default()),
            now,
            beating: BTreeMap::new(),
            journal: Vec::new(),
            replayed: State::default(),
        };
        for (node, &count) in ["a", "b", "c", "d"].iter().zip(counts) {
            scenario.describe(node, machine(node, "NVIDIA A100", count));
        }
        scenario
    }

    pub fn describe(&mut self, node: &str, inventory: Inventory) {
        self.beating.insert(name(node), inventory.clone());
        self.input(Input::Heartbeat { node: name(node), inventory });
    }

    pub fn input(&mut self, input: Input) {
        self.scheduler.handle(self.now, input);
        self.settle();
    }

    pub fn try_submit(&mut self, spec: JobSpec, wait_for_nodes: bool) -> Result<JobId, Mistake> {
        let user = Identity { name: "user".parse().unwrap(), uid: 1000, gid: 1000, home: None };
        let accepted = Arc::new(Accepted { user, spec, inherited_env: BTreeMap::new() });
        let id = self.scheduler.submit(self.now, accepted, wait_for_nodes);
        self.settle();
        id
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        self.try_submit(spec, false).unwrap()
    }

    pub fn cancel(&mut self, job: JobId) {
        self.input(Input::Cancel { job, by: "admin".parse().unwrap() });
    }

    /// The node of the job's latest attempt reports on it, if it has had one.
    pub fn report(&mut self, job: JobId, observed: Observed) {
        if let Some(attempt) = self.scheduler.state().job(job).and_then(|j| j.attempts.first()) {
            let node = attempt.grant.node.clone();
            self.input(Input::Report { node, attempts: vec![(attempt.id, observed)] });
        }
    }

    pub fn start(&mut self, job: JobId) {
        self.report(job, Observed::Running { since: self.now });
    }

    pub fn exit(&mut self, job: JobId, exit: Exit) {
        self.report(job, Observed::Ended(Ended::without_running(exit)));
    }

    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now = self.now + Span(1);
            for (node, inventory) in self.beating.clone() {
                self.scheduler.handle(self.now, Input::Heartbeat { node, inventory });
            }
            self.settle();
        }
    }

    /// A new coordinator takes over from the journal.
    pub fn restart(&mut self) {
        self.scheduler = Scheduler::new(self.now, Settings::default(), self.replayed.clone());
        self.settle();
    }

    pub fn view(&self, job: JobId) -> JobView {
        self.scheduler.viewer().view(self.scheduler.state().job(job).unwrap())
    }

    pub fn state(&self, job: JobId) -> JobState {
        self.view(job).summary.state
    }

    pub fn reason(&self, job: JobId) -> String {
        self.view(job).summary.reason.unwrap()
    }

    pub fn held(&self, job: JobId) -> Vec<String> {
        self.view(job).tasks[0].gpus.iter().map(ToString::to_string).collect()
    }

    pub fn node_of(&self, job: JobId) -> String {
        self.view(job).tasks[0].node.as_ref().unwrap().to_string()
    }

    pub fn settle(&mut self) {
        while self.scheduler.next_deadline(self.now).is_some_and(|at| at <= self.now) {
            self.scheduler.advance(self.now);
        }
        let events = self.scheduler.take_events();
        for event in &events {
            let stored = serde_json::to_string(event).unwrap();
            self.replayed.apply(&serde_json::from_str(&stored).unwrap()).unwrap();
        }
        if !events.is_empty() {
            self.check();
        }
        self.journal.extend(events);
    }

    fn check(&self) {
        let state = self.scheduler.state();
        assert_eq!(*state, self.replayed, "the journal replays to the same state");
        assert_eq!(*state, State::from(state.records().clone()), "indexes agree with records");
        let mut held = BTreeSet::new();
        for attempt in state.records().jobs.values().flat_map(|job| job.live_attempts()) {
            assert!(attempt.grant.gpus.iter().all(|gpu| held.insert(gpu)), "a GPU has two holders");
        }
        for host in self.scheduler.hosts() {
            assert!(host.ledger.cpus <= host.inventory().cpus, "CPUs are overcommitted");
            assert!(host.ledger.memory <= host.inventory().memory, "memory is overcommitted");
        }
    }
}
