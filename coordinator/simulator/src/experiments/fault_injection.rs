//! A cluster in which some nodes fail part of their starts for a while, and are then repaired.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use rand::{RngExt, SeedableRng, seq::SliceRandom};
use rand_pcg::Pcg64;
use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
        units::{Gpus, Seconds},
    },
    job::{
        ending::{Exit, StartFailureKind},
        spec::{Accepted, RoleSpec},
    },
    node::score::Points,
    policy::Policy,
    protocol::agent::{Ended, Observed},
};
use remuda_scheduler::{Event, Input, Scheduler, TRUSTED_ABOVE};
use serde::Serialize;

use crate::{
    replay::player::{accepted, scheduler_of, settle},
    traces::{
        model::{MAX_ROWS, Part},
        nodes::{copies, gpu_box},
    },
};

const GPUS_PER_NODE: u64 = 8;
/// Equally likely.
const SIZES: [u64; 10] = [1, 1, 1, 1, 1, 1, 2, 2, 4, 8];
/// The jobs of the first all exit 1.
const USERS: u32 = 10;
/// Whether it then fails or not.
const START_TAKES: Seconds = Seconds(3);
const WATCHED_AFTER_REPAIR: Seconds = Seconds::minutes(180);
/// With less than all, packing would leave some nodes empty whatever their scores.
const LOAD_AFTER_REPAIR: u32 = 120;

const LOOK_EVERY: Seconds = Seconds(10);

pub struct FaultInjection {
    pub nodes: u32,
    pub faulty_percent: u32,
    /// Of a faulty node's starts.
    pub failing_percent: u32,
    /// The work that arrives, as a part of what all the GPUs could do.
    pub load_percent: u32,
    pub mean_run: Seconds,
    pub repair_after: Seconds,
    pub seed: u64,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct FaultInjectionResult {
    pub faulty_nodes: usize,
    /// Before the repair, as is their wait.
    pub jobs_started: u64,
    pub failed_starts: u64,
    /// Those that ended because too many of their starts had failed.
    pub jobs_lost: u64,
    pub mean_wait_s: f64,
    /// From the repair until the last repaired node has run as many GPUs as the mean sound node, with
    /// no back-off and a score that is not held against it. Null if one had not within three hours.
    pub back_in_full_use_s: Option<Seconds>,
    pub jobs_that_exited_1: u64,
    pub lowest_score_of_a_sound_node: Points,
}

struct Arrival {
    at: Timestamp,
    job: Accepted,
    run: Seconds,
    code: i32,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Exit(AttemptId),
    Start(AttemptId),
    Look,
}

impl FaultInjection {
    fn workload(&self, repair: Timestamp, random: &mut Pcg64) -> Result<Vec<Arrival>, UserError> {
        let mean_size = SIZES.iter().sum::<u64>() as f64 / SIZES.len() as f64;
        let mean_gap_ms = |load_percent: u32| {
            let busy_gpus =
                f64::from(self.nodes) * GPUS_PER_NODE as f64 * f64::from(load_percent) / 100.0;
            mean_size * self.mean_run.0 as f64 * 1000.0 / busy_gpus
        };
        let [before, after] = [self.load_percent, LOAD_AFTER_REPAIR].map(mean_gap_ms);
        let repair_ms = repair.millis() as f64;
        let until_ms = (repair + WATCHED_AFTER_REPAIR).millis() as f64;
        if repair_ms / before + (until_ms - repair_ms) / after > MAX_ROWS as f64 {
            let fault = format!("that makes more than the {MAX_ROWS} jobs that can be simulated");
            return Err(
                UserError::new(fault).hint("take fewer nodes, longer runs or an earlier repair")
            );
        }
        let mut arrivals = Vec::new();
        let mut at_ms = 0.0;
        while at_ms < until_ms {
            let [gap, run] = [(); 2].map(|()| random.sample::<f64, _>(rand_distr::Exp1));
            let user = random.random_range(0..USERS);
            let size = SIZES[random.random_range(0..SIZES.len())];
            let role = RoleSpec { gpus: Gpus::whole(size), ..RoleSpec::default() };
            arrivals.push(Arrival {
                at: Timestamp::from_millis(at_ms as i64),
                job: accepted(
                    format!("user{user}").parse()?,
                    Part::new("job", vec![role], None, 0).spec,
                ),
                run: Seconds((run * self.mean_run.0 as f64).ceil() as u64),
                code: (user == 0).into(),
            });
            at_ms += gap * if at_ms < repair_ms { before } else { after };
        }
        Ok(arrivals)
    }

    /// The same seed gives the same jobs and faulty nodes under any policy.
    pub fn run(&self, policy: &Policy) -> Result<FaultInjectionResult, UserError> {
        if self.mean_run.0 == 0 || self.mean_run.max(self.repair_after) > Seconds::days(30) {
            return Err(UserError::new(
                "the mean run must be from 1s to 30d, and the repair within 30d",
            ));
        }
        let machines = copies("node", self.nodes as usize, &gpu_box(GPUS_PER_NODE))?;
        let mut random = Pcg64::seed_from_u64(self.seed);
        let mut names: Vec<_> = machines.iter().map(|(name, _)| name.clone()).collect();
        names.shuffle(&mut random);
        names.truncate((self.nodes * self.faulty_percent).div_ceil(100) as usize);
        let repair = Timestamp::from_millis(0) + self.repair_after;
        let arrivals = self.workload(repair, &mut random)?;
        let run = Run {
            drill: self,
            scheduler: scheduler_of(&machines, policy)?,
            result: FaultInjectionResult {
                faulty_nodes: names.len(),
                ..FaultInjectionResult::default()
            },
            not_back: names.iter().cloned().collect(),
            faulty: names.into_iter().collect(),
            repair,
            random,
            jobs: BTreeMap::new(),
            begun: BTreeSet::new(),
            agenda: BinaryHeap::from([Reverse((Timestamp::from_millis(0), Due::Look))]),
        };
        run.play(arrivals)
    }
}

struct Run<'a> {
    drill: &'a FaultInjection,
    scheduler: Scheduler,
    faulty: BTreeSet<NodeName>,
    not_back: BTreeSet<NodeName>,
    repair: Timestamp,
    random: Pcg64,
    /// Each unfinished job's run time and exit code.
    jobs: BTreeMap<JobId, (Seconds, i32)>,
    /// The live attempts that their agents have acted on.
    begun: BTreeSet<AttemptId>,
    agenda: BinaryHeap<Reverse<(Timestamp, Due)>>,
    result: FaultInjectionResult,
}

impl Run<'_> {
    fn play(mut self, arrivals: Vec<Arrival>) -> Result<FaultInjectionResult, UserError> {
        let mut arrivals = arrivals.into_iter().peekable();
        let mut now = Timestamp::from_millis(0);
        while now < self.repair + WATCHED_AFTER_REPAIR && self.result.back_in_full_use_s.is_none() {
            while self.agenda.peek().is_some_and(|Reverse((at, _))| *at <= now)
                && let Some(Reverse((_, due))) = self.agenda.pop()
            {
                match due {
                    Due::Exit(id) => self.exit(now, id),
                    Due::Start(id) => self.start(now, id),
                    Due::Look => self.look(now),
                }
            }
            while let Some(Arrival { job, run, code, .. }) = arrivals.next_if(|next| next.at <= now)
            {
                self.jobs.insert(self.scheduler.submit(now, job, false)?, (run, code));
            }
            self.decide(now)?;
            let next = [
                self.agenda.peek().map(|Reverse((at, _))| *at),
                arrivals.peek().map(|next| next.at),
                self.scheduler.next_deadline(now),
            ];
            now = next.into_iter().flatten().min().unwrap_or(now + LOOK_EVERY);
        }
        Ok(self.result)
    }

    /// Agents begin what has its turn, and stop at once what they are told to.
    fn decide(&mut self, now: Timestamp) -> Result<(), UserError> {
        settle(&mut self.scheduler, now);
        let mut nodes = self.scheduler.take_changed_nodes();
        for decision in crate::replay::player::take_decisions(&mut self.scheduler)? {
            if let Some(job) = decision.event.finished_job() {
                self.result.jobs_lost += u64::from(self.jobs.remove(&job).is_some());
            }
            if matches!(decision.event, Event::StopRequested { .. }) {
                nodes.extend(decision.nodes);
            }
        }
        for assignment in
            nodes.iter().flat_map(|node| self.scheduler.assignments(node)).collect::<Vec<_>>()
        {
            if assignment.stop.is_some() {
                self.end(now, assignment.id, Exit::Interrupted { code: None });
            } else if assignment.may_start && self.begun.insert(assignment.id) {
                self.agenda.push(Reverse((now + START_TAKES, Due::Start(assignment.id))));
            }
        }
        self.scheduler.forget_finished(u64::MAX);
        Ok(())
    }

    fn report(&mut self, now: Timestamp, id: AttemptId, observed: Observed) {
        if let Some((_, attempt)) = self.scheduler.state().live_attempt(id) {
            let node = attempt.grant.node.clone();
            self.scheduler.handle(now, Input::Report { node, attempts: vec![(id, observed)] });
        }
    }

    fn end(&mut self, now: Timestamp, id: AttemptId, exit: Exit) {
        self.begun.remove(&id);
        self.report(now, id, Observed::Ended(Ended::without_running(exit)));
    }

    fn start(&mut self, now: Timestamp, id: AttemptId) {
        let (Some((job, attempt)), Some(&(run, _))) =
            (self.scheduler.state().live_attempt(id), self.jobs.get(&id.job))
        else {
            return;
        };
        let is_faulty = now < self.repair && self.faulty.contains(&attempt.grant.node);
        if is_faulty && self.random.random_range(0..100) < self.drill.failing_percent {
            self.result.failed_starts += 1;
            return self.end(
                now,
                id,
                Exit::NodeFault {
                    detail: "its start failed".to_owned(),
                    lapse: StartFailureKind::Fault,
                },
            );
        }
        let result = &mut self.result;
        let waited = now.since(job.submitted_at).as_secs_f64();
        if now < self.repair {
            result.jobs_started += 1;
            result.mean_wait_s += (waited - result.mean_wait_s) / result.jobs_started as f64;
        }
        self.agenda.push(Reverse((now + run, Due::Exit(id))));
        self.report(now, id, Observed::Running { since: now });
    }

    fn exit(&mut self, now: Timestamp, id: AttemptId) {
        if self.begun.contains(&id)
            && let Some((_, code)) = self.jobs.remove(&id.job)
        {
            self.result.jobs_that_exited_1 += u64::from(code == 1);
            self.end(now, id, Exit::with_code(code));
        }
    }

    fn look(&mut self, now: Timestamp) {
        self.agenda.push(Reverse((now + LOOK_EVERY, Due::Look)));
        let (repaired, sound): (Vec<_>, Vec<_>) =
            self.scheduler.nodes().into_iter().partition(|node| self.faulty.contains(&node.name));
        let lowest = &mut self.result.lowest_score_of_a_sound_node;
        *lowest = sound.iter().map(|node| node.score).fold(*lowest, Points::min);
        if now < self.repair {
            return;
        }
        let running = |node: &NodeName| -> usize {
            let started = self
                .scheduler
                .state()
                .attempts_on(node)
                .filter(|(_, own)| own.started_at.is_some());
            started.map(|(_, own)| own.grant.gpus.len()).sum()
        };
        let on_sound: usize = sound.iter().map(|node| running(&node.name)).sum();
        for node in repaired
            .iter()
            .filter(|node| node.back_off_until.is_none() && node.score > TRUSTED_ABOVE)
        {
            if running(&node.name) * sound.len() >= on_sound.max(1) {
                self.not_back.remove(&node.name);
            }
        }
        self.result.back_in_full_use_s =
            self.not_back.is_empty().then(|| now.since(self.repair).into());
    }
}
