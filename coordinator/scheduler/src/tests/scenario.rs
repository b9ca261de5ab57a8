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
    spec::{Accepted, Identity, JobSpec, RoleSpec},
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
    why::Why,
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

pub fn gang(roles: &[RoleSpec]) -> JobSpec {
    let roles = roles.iter().zip(0..).map(|(role, number)| RoleSpec {
        name: format!("r{number}").parse().unwrap(),
        command: vec!["true".into()],
        ..role.clone()
    });
    JobSpec { name: "test".into(), grace: Span(0), roles: roles.collect(), ..JobSpec::default() }
}

pub fn job(role: RoleSpec) -> JobSpec {
    gang(&[role])
}

pub fn tasks(replicas: u32, gpus: u64) -> RoleSpec {
    RoleSpec { replicas, gpus: Gpus::whole(gpus), ..RoleSpec::default() }
}

pub fn gpus(gpus: u64) -> JobSpec {
    job(tasks(1, gpus))
}

pub fn limited(spec: JobSpec, seconds: u64) -> JobSpec {
    JobSpec { time_limit: Some(Span(seconds)), ..spec }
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
        Self::under(Settings::default(), counts)
    }

    pub fn under(settings: Settings, counts: &[u32]) -> Self {
        let now = Timestamp::from_millis(0);
        let mut scenario = Self {
            scheduler: Scheduler::new(now, settings, State::default()),
            now,
            beating: BTreeMap::new(),
            journal: Vec::new(),
            replayed: State::default(),
        };
        for (node, &count) in ["a", "b", "c", "d", "e", "f"].iter().zip(counts) {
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

    pub fn report_task(&mut self, job: JobId, task: usize, observed: Observed) {
        if let Some(attempt) = self.scheduler.state().job(job).and_then(|j| j.attempts.get(task)) {
            let node = attempt.grant.node.clone();
            self.input(Input::Report { node, attempts: vec![(attempt.id, observed)] });
        }
    }

    /// Every node of the job's latest attempts reports on them.
    pub fn report(&mut self, job: JobId, observed: Observed) {
        for attempt in
            self.scheduler.state().job(job).map(|job| job.attempts.clone()).unwrap_or_default()
        {
            self.input(Input::Report {
                node: attempt.grant.node,
                attempts: vec![(attempt.id, observed.clone())],
            });
        }
    }

    pub fn run(&mut self, spec: JobSpec) -> JobId {
        let job = self.submit(spec);
        assert_eq!(self.state(job), JobState::Starting);
        self.start(job);
        job
    }

    pub fn finish(&mut self, job: JobId) {
        self.exit(job, Exit::Finished { code: 0 });
    }

    /// Teaches the scheduler that such a job takes so long.
    pub fn has_run(&mut self, spec: JobSpec, seconds: u64) {
        let job = self.run(spec);
        self.pass(seconds);
        self.finish(job);
    }

    pub fn why(&self, job: JobId) -> Why {
        self.scheduler.clone().why(self.now, job).unwrap()
    }

    /// The node of each task, with nothing between them.
    pub fn nodes_of(&self, job: JobId) -> String {
        self.view(job)
            .tasks
            .iter()
            .filter_map(|task| Some(task.node.as_ref()?.to_string()))
            .collect()
    }

    pub fn start(&mut self, job: JobId) {
        self.report(job, Observed::Running { since: self.now });
    }

    pub fn exit(&mut self, job: JobId, exit: Exit) {
        self.report(job, Observed::Ended(Ended::without_running(exit)));
    }

    pub fn pass(&mut self, seconds: u64) {
        let end = self.now + Span(seconds);
        while self.now < end {
            let next = self.scheduler.next_deadline(self.now).unwrap_or(end);
            self.now = next.min(end).min(self.now + Span(15));
            for (node, inventory) in self.beating.clone() {
                self.scheduler.handle(self.now, Input::Heartbeat { node, inventory });
            }
            self.settle();
        }
    }

    /// A new coordinator takes over from the journal.
    pub fn restart(&mut self) {
        self.scheduler = Scheduler::new(self.now, self.scheduler.settings, self.replayed.clone());
        self.settle();
    }

    pub fn view(&self, job: JobId) -> JobView {
        self.scheduler.viewer(self.now).view(self.scheduler.state().job(job).unwrap())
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
        let jobs = || state.records().jobs.values();
        let waiting = jobs().filter(|job| job.state() == JobState::Pending).map(|job| job.id);
        assert_eq!(self.scheduler.queue.check(&self.scheduler.fleet), Vec::from_iter(waiting));
        let fresh = Scheduler::new(self.now, self.scheduler.settings, state.clone()).fleet;
        for machine in &self.scheduler.fleet.machines {
            let (kept, fresh) =
                (&machine.room, &fresh.machines[fresh.position(&machine.name).unwrap()].room);
            assert_eq!(
                (kept.cpus, kept.memory, kept.tasks),
                (fresh.cpus, fresh.memory, fresh.tasks)
            );
            assert!(kept.gpus.iter().map(|gpu| gpu.free).eq(fresh.gpus.iter().map(|gpu| gpu.free)));
        }

        let mut held = BTreeMap::<_, Gpus>::new();
        for grant in jobs().flat_map(|job| job.live_attempts()).map(|attempt| &attempt.grant) {
            grant.gpus.iter().for_each(|gpu| *held.entry(gpu).or_default() += grant.gpu_share);
        }
        assert!(held.values().all(|share| *share <= Gpus::whole(1)), "a GPU is overcommitted");
        for job in jobs().filter(|job| !job.attempts.is_empty()) {
            for (position, role) in job.accepted.spec.roles.iter().enumerate() {
                let grants = job
                    .attempts
                    .iter()
                    .map(|attempt| &attempt.grant)
                    .filter(|grant| grant.role == position);
                let nodes: Vec<&NodeName> = grants.map(|grant| &grant.node).collect();
                assert!(
                    (role.replicas..=role.most_replicas()).contains(&(nodes.len() as u32)),
                    "a gang is partial"
                );
                assert!(!role.one_per_node || BTreeSet::from_iter(&nodes).len() == nodes.len());
                assert!(nodes.iter().all(|node| !role.exclude.contains(node)));
            }
        }
        for host in self.scheduler.hosts() {
            assert!(host.ledger.cpus <= host.inventory().cpus, "CPUs are overcommitted");
            assert!(host.ledger.memory <= host.inventory().memory, "memory is overcommitted");
        }
    }
}
