//! The vocabulary of the scheduler's tests. Every step checks the invariants.

use std::{
    collections::BTreeMap,
    fs::File,
    hash::{DefaultHasher, Hasher},
    io::Write,
};

use remuda_common::{
    api::{explanation::Explanation, jobs::JobView},
    base::{
        error::UserError,
        ids::{JobId, NodeName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        ending::{Exit, StartFailureKind},
        resource_usage::ResourceUsage,
        spec::{Accepted, Identity, JobSpec, RoleSpec},
        state::JobState,
    },
    node::{
        gpu_fault::{GpuFault, Incident},
        inventory::{Gpu, Inventory},
        maintenance::DrainRequest,
    },
    policy::{Policy, PolicyEffect},
    protocol::{
        agent::{Ended, Observed},
        telemetry::{AttemptUsage, GpuUse, TaskSample},
    },
};

use crate::{Attempt, Event, Input, Load, Scheduler, Settings, State};

pub const UNBRAKED: &str =
    "classes.default.brakes = { initial_cap = 0, doubling = false, predict = false }";

pub fn name(node: &str) -> NodeName {
    node.parse().unwrap()
}

/// A node with four CPUs and 32 GiB for each GPU, or in all if it has no GPU.
pub fn inventory_of(node: &str, model: &str, gpus: u32) -> Inventory {
    let gpu = |index| {
        Gpu::new(
            format!("{node}-{index}").parse().unwrap(),
            index,
            Some(model.to_owned()),
            Some(Bytes::gib(80)),
        )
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
    JobSpec { name: "test".into(), grace: Seconds(0), roles: roles.collect(), ..JobSpec::default() }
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
    JobSpec { time_limit: Some(Seconds(seconds)), ..spec }
}

pub fn of_class(class: &str, spec: JobSpec) -> JobSpec {
    JobSpec { class: class.parse().ok(), ..spec }
}

pub fn array(indexes: &str, spec: JobSpec) -> JobSpec {
    JobSpec { array: Some(indexes.parse().unwrap()), ..spec }
}

pub fn elastic(min: u32, max: u32) -> JobSpec {
    job(RoleSpec { max_replicas: Some(max), elastic: true, ..tasks(min, 1) })
}

pub fn opportunistic(spec: JobSpec) -> JobSpec {
    JobSpec { opportunistic: true, ..spec }
}

pub fn node_fault() -> Exit {
    Exit::NodeFault { detail: "no runtime".into(), lapse: StartFailureKind::Fault }
}

pub fn usage_of(attempt: &Attempt, now: TaskSample) -> AttemptUsage {
    let id = attempt.id;
    let gpus = attempt.grant.gpus.clone();
    AttemptUsage {
        job: id.job,
        task: id.task,
        attempt: id.number,
        gpus,
        now,
        remaining_work: None,
        so_far: ResourceUsage::default(),
    }
}

/// A scheduler, a clock and stand-ins for the agents.
pub struct Scenario {
    pub scheduler: Scheduler,
    pub now: Timestamp,
    /// The nodes that send heartbeats as time passes.
    pub heartbeating: BTreeMap<NodeName, Inventory>,
    pub journal: Vec<Event>,
    pub(super) replayed: State,
    /// The user who submits the next jobs.
    user: String,
}

impl Scenario {
    /// Nodes `a`, `b`, ... with so many GPUs each.
    pub fn with_gpus(counts: &[u32]) -> Self {
        Self::under("", counts)
    }

    pub fn under(policy: &str, counts: &[u32]) -> Self {
        let now = Timestamp::from_millis(0);
        let mut scenario = Self {
            scheduler: Scheduler::new(now, Settings::default(), State::default()),
            now,
            heartbeating: BTreeMap::new(),
            journal: Vec::new(),
            replayed: State::default(),
            user: "user".to_owned(),
        };
        scenario.apply(policy).unwrap();
        for (node, &count) in ('a'..='z').map(String::from).zip(counts) {
            scenario.describe(&node, inventory_of(&node, "NVIDIA A100", count));
        }
        scenario
    }

    /// Makes `user` the submitter of the next jobs.
    pub fn by(&mut self, user: &str) -> &mut Self {
        user.clone_into(&mut self.user);
        self
    }

    pub fn apply(&mut self, text: &str) -> Result<PolicyEffect, UserError> {
        let (policy, lines) = Policy::read(text)?;
        let effect =
            self.scheduler.set_policy(self.now, policy, true).map_err(|fault| lines.locate(fault));
        self.settle();
        effect
    }

    pub fn set(&mut self, key: &str, value: &str) -> PolicyEffect {
        let mut policy = self.scheduler.state().policy().clone();
        policy.set(key, value).unwrap();
        self.apply(&policy.to_toml()).unwrap()
    }

    pub fn live(&self) -> Vec<Attempt> {
        self.scheduler
            .state()
            .records()
            .jobs
            .values()
            .flat_map(|job| job.live_attempts().cloned())
            .collect()
    }

    pub fn tasks_of(&self, job: JobId) -> usize {
        self.scheduler.state().attempts_of(job, None).count()
    }

    pub fn report_on(&mut self, attempt: &Attempt, observed: Observed) {
        self.input(Input::Report {
            node: attempt.grant.node.clone(),
            attempts: vec![(attempt.id, observed)],
        });
    }

    /// Agents start all that is placed, and stop all that they are told to, until nothing is left
    /// to do.
    pub fn obey(&mut self) {
        for _ in 0..1000 {
            let Some(attempt) = self
                .live()
                .into_iter()
                .find(|attempt| attempt.stop.is_some() || attempt.started_at.is_none())
            else {
                return;
            };
            let stopped =
                Observed::Ended(Ended::without_running(Exit::Interrupted { code: Some(143) }));
            self.report_on(
                &attempt,
                if attempt.stop.is_some() {
                    stopped
                } else {
                    Observed::Running { since: self.now }
                },
            );
        }
        panic!("decisions do not settle");
    }

    /// Lets time pass with agents that obey at once.
    pub fn run_for(&mut self, seconds: u64) {
        self.obey();
        for _ in 0..seconds.div_ceil(10) {
            self.advance_by(10);
            self.obey();
        }
    }

    /// The jobs that have a task that has been told to stop.
    pub fn stopping(&self) -> Vec<JobId> {
        let mut jobs: Vec<_> = self
            .live()
            .iter()
            .filter(|attempt| attempt.stop.is_some())
            .map(|attempt| attempt.id.job)
            .collect();
        jobs.dedup();
        jobs
    }

    pub fn preemptions(&self) -> u32 {
        self.scheduler.state().records().jobs.values().map(|job| job.preemptions).sum()
    }

    /// The whole GPUs that a user holds.
    pub fn held_by(&self, user: &str) -> u64 {
        let jobs = self
            .scheduler
            .state()
            .records()
            .jobs
            .values()
            .filter(|job| job.accepted.user.name.as_str() == user);
        jobs.map(|job| job.live.granted.gpus.0).sum::<u64>() / 1000
    }

    pub fn describe(&mut self, node: &str, inventory: Inventory) {
        self.heartbeating.insert(name(node), inventory.clone());
        self.input(Input::Heartbeat { node: name(node), inventory });
    }

    pub fn input(&mut self, input: Input) {
        self.scheduler.handle(self.now, input);
        self.settle();
    }

    /// The job as the current user would submit it.
    pub fn accepted(&self, spec: JobSpec) -> Accepted {
        let user = Identity { name: self.user.parse().unwrap(), uid: 1000, gid: 1000, home: None };
        Accepted::new(user, spec)
    }

    pub fn try_submit(&mut self, spec: JobSpec, wait_for_nodes: bool) -> Result<JobId, UserError> {
        let id = self.scheduler.submit(self.now, self.accepted(spec), wait_for_nodes);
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
        if let Some(attempt) =
            self.scheduler.state().job(job).and_then(|job| job.latest_attempt(task as u32)).cloned()
        {
            self.report_on(&attempt, observed);
        }
    }

    /// Every node of the job's latest attempts reports on them.
    pub fn report(&mut self, job: JobId, observed: Observed) {
        let attempts =
            self.scheduler.state().job(job).into_iter().flat_map(|job| job.attempts().cloned());
        for attempt in attempts.collect::<Vec<_>>().iter() {
            self.report_on(attempt, observed.clone());
        }
    }

    /// Submits a job that must be placed at once, and reports it as running.
    pub fn run(&mut self, spec: JobSpec) -> JobId {
        let job = self.submit(spec);
        assert_eq!(self.state(job), JobState::Starting);
        self.start(job);
        job
    }

    pub fn finish(&mut self, job: JobId) {
        self.exit(job, Exit::SUCCESS);
    }

    /// Teaches the scheduler that such a job takes so long.
    pub fn teach_run_time(&mut self, spec: JobSpec, seconds: u64) {
        let job = self.run(spec);
        self.advance_by(seconds);
        self.finish(job);
    }

    /// Nodes say that each GPU of these jobs is so busy.
    pub fn sample(&mut self, jobs: &[JobId], utilization_percent: Option<u32>) {
        for node in self.heartbeating.keys().cloned().collect::<Vec<_>>() {
            let on_node = self
                .live()
                .into_iter()
                .filter(|attempt| attempt.grant.node == node && jobs.contains(&attempt.id.job));
            let attempts = on_node.map(|attempt| {
                let on_gpus = vec![
                    GpuUse { utilization_percent, ..GpuUse::default() };
                    attempt.grant.gpus.len()
                ];
                usage_of(&attempt, TaskSample { on_gpus, ..TaskSample::default() })
            });
            let load = Load { attempts: attempts.collect(), ..Load::default() };
            self.input(Input::Load { node, load });
        }
    }

    pub fn xid(&mut self, gpu: &str, xid: u32) {
        let incident = Incident {
            number: self.journal.len() as u64,
            card: gpu.parse().unwrap(),
            slice: None,
            symptom: GpuFault::Xid(xid),
        };
        self.input(Input::Incident { node: name(&gpu[..1]), incident });
    }

    /// `target` is a node, or one GPU such as `a:1`.
    pub fn drain(&mut self, target: &str, after_s: u64) -> Result<(), UserError> {
        let (node, gpu) = target
            .split_once(':')
            .map_or((target, None), |(node, gpu)| (node, Some(gpu.to_owned())));
        let request = DrainRequest {
            gpu,
            at: Some(self.now + Seconds(after_s)),
            reason: Some("driver".to_owned()),
        };
        let outcome = self.scheduler.drain(self.now, &name(node), "op".parse().unwrap(), request);
        self.settle();
        outcome
    }

    pub fn remove(&mut self, node: &str) {
        self.heartbeating.remove(&name(node));
        self.scheduler.remove_node(self.now, &name(node));
        self.settle();
    }

    pub fn why(&self, job: JobId) -> Explanation {
        self.scheduler.clone().why(self.now, job).unwrap()
    }

    /// The names of the nodes of the job's tasks, joined with nothing between them.
    pub fn nodes_of(&self, job: JobId) -> String {
        self.view(job)
            .tasks
            .iter()
            .filter_map(|task| Some(task.node.as_ref()?.to_string()))
            .collect()
    }

    /// One task's latest attempt ends of its own accord.
    pub fn end_task(&mut self, job: JobId, task: usize, code: i32) {
        self.report_task(job, task, Observed::Ended(Ended::without_running(Exit::with_code(code))));
    }

    pub fn task_states(&self, job: JobId) -> Vec<JobState> {
        self.view(job).tasks.iter().map(|task| task.state).collect()
    }

    pub fn start(&mut self, job: JobId) {
        self.report(job, Observed::Running { since: self.now });
    }

    pub fn exit(&mut self, job: JobId, exit: Exit) {
        self.report(job, Observed::Ended(Ended::without_running(exit)));
    }

    /// Lets time pass, with heartbeats but no other reports.
    pub fn advance_by(&mut self, seconds: u64) {
        let end = self.now + Seconds(seconds);
        while self.now < end {
            let next = self.scheduler.next_deadline(self.now).unwrap_or(end);
            self.now = next.min(end).min(self.now + Seconds(15));
            for (node, inventory) in self.heartbeating.clone() {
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

    pub fn restore(&mut self) {
        let mut records = self.replayed.records().clone();
        records.skip_job_ids(Seconds(60).duration());
        records.await_review();
        self.replayed = records.into();
        self.restart();
    }

    pub fn confirm_review(&mut self, release_jobs: bool) {
        let confirmation = remuda_common::api::review::ReviewConfirmation { release_jobs };
        self.scheduler.confirm_review(self.now, confirmation);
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

    /// Runs the scheduler until nothing is due, replays its decisions, and checks the invariants.
    pub fn settle(&mut self) {
        let mut rounds = 0..10_000;
        while self.scheduler.next_deadline(self.now).is_some_and(|at| at <= self.now) {
            assert!(rounds.next().is_some(), "the scheduler spins");
            self.scheduler.advance(self.now);
        }
        assert_eq!(self.scheduler.take_invariant_errors(), []);
        let events: Vec<_> =
            self.scheduler.take_decisions().into_iter().map(|decision| decision.event).collect();
        for event in &events {
            let stored = serde_json::to_string(event).unwrap();
            self.replayed.apply(&serde_json::from_str(&stored).unwrap()).unwrap();
        }
        if !events.is_empty() {
            self.check();
        }
        self.journal.extend(events);
    }
}

/// For `tests/run --digests`: appends a digest of this scenario's decisions to the file that it
/// names.
impl Drop for Scenario {
    fn drop(&mut self) {
        let Some(path) = std::env::var_os("REMUDA_SCENARIO_DIGESTS") else {
            return;
        };
        let mut hasher = DefaultHasher::new();
        hasher.write(&serde_json::to_vec(&self.journal).unwrap());
        let line = format!("{:016x}\n", hasher.finish());
        let mut file = File::options().append(true).open(path).unwrap();
        file.write_all(line.as_bytes()).unwrap();
    }
}
