//! The experiment behind `simulate faults`. Some nodes fail a share of their starts for a while,
//! and are then repaired. It measures how well host scores avoid them, and take them back.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, seq::SliceRandom};
use rand_distr::Exp1;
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
    protocol::agent::Observed,
};
use remuda_scheduler::{Event, TRUSTED_ABOVE};
use serde::Serialize;

use crate::{
    replay::{
        simulation::{START, Simulation, ended, submitted_by},
        timeline::{Timeline, earliest},
    },
    traces::{
        model::{MAX_ROWS, job_spec},
        nodes::{gpu_node, identical_nodes},
    },
};

const GPUS_PER_NODE: u64 = 8;
/// A job's GPUs are drawn from this list, in which each entry is equally likely.
const JOB_SIZES: [u64; 10] = [1, 1, 1, 1, 1, 1, 2, 2, 4, 8];
const USERS: u32 = 10;
/// Every job of this user exits with 1. No node should be blamed for that.
const FAILING_USER: u32 = 0;
/// How long a start takes, whether it succeeds or fails.
const START_DURATION: Seconds = Seconds(3);
/// How long the experiment waits for the repaired nodes to come back into full use.
const MAX_TIME_AFTER_REPAIR: Seconds = Seconds::minutes(180);
/// The cluster is overloaded after the repair. Otherwise, packing would leave some nodes empty
/// whatever their scores.
const LOAD_PERCENT_AFTER_REPAIR: u32 = 120;
const INSPECTION_INTERVAL: Seconds = Seconds(10);

/// The parameters of the experiment.
pub struct FaultInjection {
    pub nodes: u32,
    /// The share of the nodes that is faulty.
    pub faulty_percent: u32,
    /// The share of a faulty node's starts that fails.
    pub failing_percent: u32,
    /// The work that arrives, as a share of what all the GPUs could do.
    pub load_percent: u32,
    pub mean_run: Seconds,
    pub repair_after: Seconds,
    pub seed: u64,
}

/// What one run of the experiment measured.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct FaultInjectionResult {
    pub faulty_nodes: usize,
    /// The jobs that started before the repair.
    pub jobs_started: u64,
    pub failed_starts: u64,
    /// The jobs that ended because too many of their starts had failed.
    pub jobs_lost: u64,
    /// The mean wait of the jobs that started before the repair.
    pub mean_wait_s: f64,
    /// The time from the repair until every repaired node has been back in full use: it has no
    /// backoff, its score does not count against it, and it runs as many GPUs as the average
    /// healthy node. `None` if that took more than three hours.
    pub back_in_full_use_s: Option<Seconds>,
    pub jobs_that_exited_1: u64,
    pub lowest_score_of_a_sound_node: Points,
}

/// What a job does once it has started.
#[derive(Clone, Copy)]
struct Behaviour {
    run_time: Seconds,
    exit_code: i32,
}

struct Arrival {
    time: Timestamp,
    job: Accepted,
    behaviour: Behaviour,
}

/// Actions that are due at the same time happen in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Exit(AttemptId),
    FinishStart(AttemptId),
    InspectNodes,
}

impl FaultInjection {
    /// Runs the experiment. A seed gives the same jobs and faulty nodes under any policy.
    pub fn run(&self, policy: &Policy) -> Result<FaultInjectionResult, UserError> {
        if self.mean_run.0 == 0 || self.mean_run.max(self.repair_after) > Seconds::days(30) {
            return Err(UserError::new(
                "the mean run must be from 1s to 30d, and the repair within 30d",
            ));
        }
        let nodes = identical_nodes("node", self.nodes as usize, &gpu_node(GPUS_PER_NODE))?;
        let mut random = Pcg64::seed_from_u64(self.seed);
        let mut faulty: Vec<NodeName> = nodes.iter().map(|node| node.name.clone()).collect();
        faulty.shuffle(&mut random);
        faulty.truncate((self.nodes * self.faulty_percent).div_ceil(100) as usize);
        let repaired_at = START + self.repair_after;
        let arrivals = self.draw_arrivals(repaired_at, &mut random)?;

        let experiment = Experiment {
            simulation: Simulation::new(&nodes, policy)?,
            failing_percent: self.failing_percent,
            result: FaultInjectionResult { faulty_nodes: faulty.len(), ..Default::default() },
            not_yet_in_full_use: faulty.iter().cloned().collect(),
            faulty: faulty.into_iter().collect(),
            repaired_at,
            random,
            unfinished_jobs: BTreeMap::new(),
            launched: BTreeSet::new(),
            actions: Timeline::new(),
        };
        experiment.run(arrivals)
    }

    /// The mean time between arrivals that gives this load.
    fn mean_gap_ms(&self, load_percent: u32) -> f64 {
        let mean_size = JOB_SIZES.iter().sum::<u64>() as f64 / JOB_SIZES.len() as f64;
        let busy_gpus =
            f64::from(self.nodes) * GPUS_PER_NODE as f64 * f64::from(load_percent) / 100.0;
        mean_size * self.mean_run.0 as f64 * 1000.0 / busy_gpus
    }

    /// Draws Poisson arrivals with exponential run times.
    fn draw_arrivals(
        &self,
        repaired_at: Timestamp,
        random: &mut Pcg64,
    ) -> Result<Vec<Arrival>, UserError> {
        let gap_before_ms = self.mean_gap_ms(self.load_percent);
        let gap_after_ms = self.mean_gap_ms(LOAD_PERCENT_AFTER_REPAIR);
        let repair_ms = repaired_at.millis() as f64;
        let end_ms = (repaired_at + MAX_TIME_AFTER_REPAIR).millis() as f64;
        let expected_jobs = repair_ms / gap_before_ms + (end_ms - repair_ms) / gap_after_ms;
        if expected_jobs > MAX_ROWS as f64 {
            let message = format!("that makes more than the {MAX_ROWS} jobs that can be simulated");
            return Err(
                UserError::new(message).hint("take fewer nodes, longer runs or an earlier repair")
            );
        }

        let mut arrivals = Vec::new();
        let mut time_ms = 0.0;
        while time_ms < end_ms {
            let gap_factor: f64 = random.sample(Exp1);
            let run_factor: f64 = random.sample(Exp1);
            let user = random.random_range(0..USERS);
            let size = JOB_SIZES[random.random_range(0..JOB_SIZES.len())];
            let role = RoleSpec { gpus: Gpus::whole(size), ..RoleSpec::default() };
            arrivals.push(Arrival {
                time: Timestamp::from_millis(time_ms as i64),
                job: submitted_by(format!("user{user}").parse()?, job_spec("job", vec![role])),
                behaviour: Behaviour {
                    run_time: Seconds((run_factor * self.mean_run.0 as f64).ceil() as u64),
                    exit_code: i32::from(user == FAILING_USER),
                },
            });
            let mean_gap_ms = if time_ms < repair_ms { gap_before_ms } else { gap_after_ms };
            time_ms += gap_factor * mean_gap_ms;
        }
        Ok(arrivals)
    }
}

/// The state of one run of the experiment.
struct Experiment {
    simulation: Simulation,
    faulty: BTreeSet<NodeName>,
    failing_percent: u32,
    repaired_at: Timestamp,
    not_yet_in_full_use: BTreeSet<NodeName>,
    random: Pcg64,
    unfinished_jobs: BTreeMap<JobId, Behaviour>,
    /// The attempts that are starting or running.
    launched: BTreeSet<AttemptId>,
    actions: Timeline<Action>,
    result: FaultInjectionResult,
}

impl Experiment {
    fn run(mut self, arrivals: Vec<Arrival>) -> Result<FaultInjectionResult, UserError> {
        let end = self.repaired_at + MAX_TIME_AFTER_REPAIR;
        let mut arrivals = arrivals.into_iter().peekable();
        let mut now = START;
        self.actions.add(now, Action::InspectNodes);
        while now < end && self.result.back_in_full_use_s.is_none() {
            while let Some(action) = self.actions.pop_due(now) {
                match action {
                    Action::Exit(id) => self.exit(now, id),
                    Action::FinishStart(id) => self.finish_start(now, id),
                    Action::InspectNodes => self.inspect_nodes(now),
                }
            }
            while let Some(arrival) = arrivals.next_if(|arrival| arrival.time <= now) {
                let id = self.simulation.scheduler.submit(now, arrival.job, false)?;
                self.unfinished_jobs.insert(id, arrival.behaviour);
            }
            self.apply_decisions(now)?;
            let next_arrival = arrivals.peek().map(|arrival| arrival.time);
            let deadline = self.simulation.scheduler.next_deadline(now);
            now = earliest([self.actions.next_time(), next_arrival, deadline]).unwrap_or(end);
        }
        Ok(self.result)
    }

    /// Does what agents would do: launch each attempt that the start throttle has released, and
    /// stop at once each attempt that must stop.
    fn apply_decisions(&mut self, now: Timestamp) -> Result<(), UserError> {
        let decisions = self.simulation.decide(now)?;
        let mut changed_nodes = self.simulation.scheduler.take_changed_nodes();
        for decision in decisions {
            // A job that has run to its exit is already gone from `unfinished_jobs`.
            if let Some(job) = decision.event.finished_job()
                && self.unfinished_jobs.remove(&job).is_some()
            {
                self.result.jobs_lost += 1;
            }
            if matches!(decision.event, Event::StopRequested { .. }) {
                changed_nodes.extend(decision.nodes);
            }
        }

        let scheduler = &self.simulation.scheduler;
        let assignments: Vec<_> =
            changed_nodes.iter().flat_map(|node| scheduler.assignments(node)).collect();
        for assignment in assignments {
            if assignment.stop.is_some() {
                self.end(now, assignment.id, Exit::Interrupted { code: None });
            } else if assignment.may_start && self.launched.insert(assignment.id) {
                self.actions.add(now + START_DURATION, Action::FinishStart(assignment.id));
            }
        }
        self.simulation.forget_finished();
        Ok(())
    }

    fn end(&mut self, now: Timestamp, id: AttemptId, exit: Exit) {
        self.launched.remove(&id);
        self.simulation.report(now, id, ended(exit));
    }

    fn finish_start(&mut self, now: Timestamp, id: AttemptId) {
        let Some((job, attempt)) = self.simulation.scheduler.state().live_attempt(id) else {
            return;
        };
        let Some(behaviour) = self.unfinished_jobs.get(&id.job).copied() else { return };
        let is_before_repair = now < self.repaired_at;
        let is_faulty = is_before_repair && self.faulty.contains(&attempt.grant.node);
        if is_faulty && self.random.random_range(0..100) < self.failing_percent {
            self.result.failed_starts += 1;
            let detail = "its start failed".to_owned();
            self.end(now, id, Exit::NodeFault { detail, lapse: StartFailureKind::Fault });
            return;
        }
        if is_before_repair {
            let wait_s = now.since(job.submitted_at).as_secs_f64();
            let result = &mut self.result;
            result.jobs_started += 1;
            result.mean_wait_s += (wait_s - result.mean_wait_s) / result.jobs_started as f64;
        }
        self.actions.add(now + behaviour.run_time, Action::Exit(id));
        self.simulation.report(now, id, Observed::Running { since: now });
    }

    fn exit(&mut self, now: Timestamp, id: AttemptId) {
        if self.launched.contains(&id)
            && let Some(Behaviour { exit_code, .. }) = self.unfinished_jobs.remove(&id.job)
        {
            self.result.jobs_that_exited_1 += u64::from(exit_code == 1);
            self.end(now, id, Exit::with_code(exit_code));
        }
    }

    /// Tracks the healthy nodes' scores, and notes which repaired nodes are back in full use.
    fn inspect_nodes(&mut self, now: Timestamp) {
        self.actions.add(now + INSPECTION_INTERVAL, Action::InspectNodes);
        let nodes = self.simulation.scheduler.nodes();
        let (faulty, healthy): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|node| self.faulty.contains(&node.name));
        for node in &healthy {
            let lowest = &mut self.result.lowest_score_of_a_sound_node;
            *lowest = node.score.min(*lowest);
        }
        if now < self.repaired_at {
            return;
        }

        let in_use_on_healthy: usize =
            healthy.iter().map(|node| self.gpus_in_use(&node.name)).sum();
        for node in &faulty {
            let is_trusted = node.back_off_until.is_none() && node.score > TRUSTED_ABOVE;
            let has_average_load =
                self.gpus_in_use(&node.name) * healthy.len() >= in_use_on_healthy.max(1);
            if is_trusted && has_average_load {
                self.not_yet_in_full_use.remove(&node.name);
            }
        }
        if self.not_yet_in_full_use.is_empty() {
            self.result.back_in_full_use_s = Some(now.since(self.repaired_at).into());
        }
    }

    fn gpus_in_use(&self, node: &NodeName) -> usize {
        let attempts = self.simulation.scheduler.state().attempts_on(node);
        let running = attempts.filter(|(_, attempt)| attempt.started_at.is_some());
        running.map(|(_, attempt)| attempt.grant.gpus.len()).sum()
    }
}
