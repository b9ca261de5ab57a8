//! Feeds a trace to the scheduler in virtual time, and plays the part of every agent.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::Duration,
};

use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, ClassName, JobId, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{
        ending::Exit,
        spec::{Accepted, Identity, JobSpec},
    },
    policy::{Lines, Policy},
    protocol::agent::{Ended, Observed},
};
use remuda_scheduler::{Event, Grant, Input, Scheduler, Settings, State, Stop, SubmitOptions};

use crate::{
    ReplayOptions, Trace,
    replay::accuracy::Tally,
    traces::model::{Machine, TraceJob},
};

/// What became of one job of the trace.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Outcome {
    /// Its position in the trace.
    pub job: usize,
    pub start_ms: i64,
    pub end_ms: i64,
    /// Back in the queue after its start.
    pub requeued_ms: i64,
}

/// Resources, in thousandths, that one part held.
pub(crate) struct Holding {
    pub waited_ms: i64,
    pub from_ms: i64,
    pub until_ms: i64,
    pub gpus: u64,
    pub cpus: u64,
}

#[derive(Default)]
pub struct Replay {
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) holdings: Vec<Holding>,
    /// Jobs that could never run, and why the first of them could not.
    pub(crate) too_large: u64,
    pub(crate) first_too_large: Option<String>,
    pub(crate) cut_at_limit: u64,
    pub(crate) preemptions: u64,
    /// Work that had to be done again.
    pub(crate) lost_gpu_hours: f64,
    pub(crate) run_times: Tally,
}

/// Its nodes never fall silent.
pub(crate) fn scheduler_of(machines: &[Machine], policy: &Policy) -> Result<Scheduler, UserError> {
    if policy.paused {
        return Err(UserError::new("the policy has `paused = true`, so nothing would start"));
    }
    let now = Timestamp::from_millis(0);
    let never = Seconds(u64::MAX);
    let settings = Settings {
        suspect_after: never,
        lost_after: never,
        tasks_per_node: u32::MAX,
        ..Settings::default()
    };
    let mut scheduler = Scheduler::new(now, settings, State::default());
    for (node, inventory) in machines.iter().cloned() {
        scheduler.handle(now, Input::Heartbeat { node, inventory });
    }
    scheduler
        .set_policy(now, policy.clone(), true)
        .map_err(|fault| Lines::default().place(fault))?;
    Ok(scheduler)
}

pub(crate) fn settle(scheduler: &mut Scheduler, now: Timestamp) {
    while scheduler.next_deadline(now).is_some_and(|at| at <= now) {
        scheduler.advance(now);
    }
}

/// Every simulation takes its decisions here, so that `tests/run --digests` sees them all.
pub(crate) fn take_decisions(
    scheduler: &mut Scheduler,
) -> Result<Vec<remuda_scheduler::Decision>, UserError> {
    // A result that rests on a bug in the scheduler must not be reported.
    if let Some(error) = scheduler.take_invariant_errors().first() {
        return Err(UserError::new(format!("the scheduler has a bug: {error}")));
    }
    let decisions = scheduler.take_decisions();
    #[cfg(test)]
    super::digest::record(&decisions);
    Ok(decisions)
}

pub(crate) fn accepted(user: UserName, spec: JobSpec) -> Accepted {
    let user = Identity { name: user, uid: 1, gid: 1, home: None };
    Accepted::new(user, spec)
}

pub fn replay(
    trace: &Trace,
    trial: &ReplayOptions,
    tick: OnProgress<'_>,
) -> Result<Replay, UserError> {
    let mut result = Replay::default();
    let mut of_pools: Vec<Vec<usize>> = vec![Vec::new(); trace.pools.len()];
    let pools: BTreeMap<_, usize> =
        trace.pools.iter().enumerate().map(|(at, pool)| (pool.queue.as_ref(), at)).collect();
    for (position, job) in trace.jobs.iter().enumerate() {
        match pools.get(&None).or_else(|| pools.get(&Some(&job.queue))) {
            Some(&pool) => of_pools[pool].push(position),
            None => {
                result.refuse(&format!("the list of nodes has no virtual cluster {}", job.queue))
            }
        }
    }
    for (pool, positions) in trace.pools.iter().zip(of_pools) {
        result.run_times.begin_pool();
        let run = Run {
            jobs: &trace.jobs,
            scheduler: scheduler_of(&pool.machines, &trial.policy)?,
            trial,
            units: BTreeMap::new(),
            users: BTreeMap::new(),
            active: BTreeMap::new(),
            parts: BTreeMap::new(),
            ends: BinaryHeap::new(),
            result: &mut result,
            tick,
        };
        run.play(&positions)?;
    }
    Ok(result)
}

impl Replay {
    fn refuse(&mut self, why: &str) {
        self.too_large += 1;
        self.first_too_large.get_or_insert_with(|| why.to_owned());
    }
}

/// A job of the trace that has arrived and not ended.
struct Active {
    start_ms: Option<i64>,
    requeued_ms: i64,
    unfinished: usize,
    late_parts_submitted: bool,
}

/// A gang, or a task of an array, that has started and is not done.
#[derive(Default)]
struct Unit {
    saved_ms: u64,
    /// The position of its latest holding.
    holding: usize,
}

struct Run<'a> {
    jobs: &'a [TraceJob],
    scheduler: Scheduler,
    trial: &'a ReplayOptions,
    /// A trace's names need not be valid user names.
    users: BTreeMap<&'a str, UserName>,
    active: BTreeMap<usize, Active>,
    /// For each of the scheduler's jobs, the trace's job and part.
    parts: BTreeMap<JobId, (usize, usize)>,
    units: BTreeMap<(JobId, Option<u32>), Unit>,
    /// Each unit's first attempt, and whether it is then preempted.
    ends: BinaryHeap<Reverse<(i64, bool, AttemptId)>>,
    result: &'a mut Replay,
    tick: OnProgress<'a>,
}

impl Run<'_> {
    /// At each moment jobs end, then jobs arrive, and then the scheduler decides.
    fn play(mut self, positions: &[usize]) -> Result<(), UserError> {
        let jobs = self.jobs;
        let mut arrivals = positions.iter().copied().peekable();
        let mut wake_ms = None;
        loop {
            let next = [
                self.ends.peek().map(|end| end.0.0),
                arrivals.peek().map(|&job| jobs[job].submit_ms),
            ];
            let Some(next) = next.into_iter().flatten().min() else { break };
            let now_ms = wake_ms.map_or(next, |wake: i64| wake.min(next));
            let now = Timestamp::from_millis(now_ms);
            while let Some(&Reverse((_, is_preempted, id))) =
                self.ends.peek().filter(|end| end.0.0 <= now_ms)
            {
                self.ends.pop();
                self.end(now, id, is_preempted)?;
            }
            while let Some(job) = arrivals.next_if(|&job| jobs[job].submit_ms <= now_ms) {
                self.arrive(now, job)?;
            }
            settle(&mut self.scheduler, now);
            for decision in take_decisions(&mut self.scheduler)? {
                match decision.event {
                    Event::JobPlaced { job, task, grants, .. } => {
                        self.start(now, job, task, &grants)
                    }
                    Event::StopRequested { job, task, stop: Stop::Preempt(_) } => {
                        let first = self.scheduler.state().attempts_of(job, task).next();
                        self.ends.extend(first.map(|attempt| Reverse((now_ms, true, attempt.id))));
                    }
                    _ => {}
                }
            }
            self.scheduler.forget_finished(u64::MAX);
            wake_ms = self.scheduler.next_deadline(now).map(Timestamp::millis);
        }
        for _ in self.active.values() {
            self.result
                .refuse("it could not be started even on the idle cluster, as the policy stands")
        }
        Ok(())
    }

    fn arrive(&mut self, now: Timestamp, job: usize) -> Result<(), UserError> {
        let admitted = (0..self.jobs[job].parts.len()).try_for_each(|part| {
            let accepted = self.accepted(job, part)?;
            self.scheduler.plan_submission(accepted, SubmitOptions::default())?;
            Ok::<_, UserError>(())
        });
        if let Err(error) = admitted {
            self.result.refuse(&error.message);
            (self.tick)();
            return Ok(());
        }
        self.active.insert(
            job,
            Active { start_ms: None, requeued_ms: 0, unfinished: 0, late_parts_submitted: false },
        );
        self.submit_stage(now, job, false)?;
        self.move_on(now, job)
    }

    fn submit_stage(&mut self, now: Timestamp, job: usize, late: bool) -> Result<(), UserError> {
        let parts = &self.jobs[job].parts;
        (0..parts.len())
            .filter(|&part| parts[part].is_late == late)
            .try_for_each(|part| self.submit(now, job, part))
    }

    /// A job is of the class that has its queue's name, if there is one.
    fn accepted(&mut self, job: usize, part: usize) -> Result<Accepted, UserError> {
        let TraceJob { user, queue, deadline_ms, parts, .. } = &self.jobs[job];
        let policy = &self.trial.policy;
        let name = user.parse().or_else(|_| format!("_{}", self.users.len()).parse())?;
        let is_named = |class: &&ClassName| class.as_str().eq_ignore_ascii_case(queue);
        let mut spec = JobSpec {
            class: policy.classes.keys().find(is_named).cloned(),
            deadline: deadline_ms.map(Timestamp::from_millis),
            ..parts[part].spec.clone()
        };
        // History was made under another policy.
        spec.pool.take_if(|pool| !policy.pools.contains_key(pool));
        let mut accepted = accepted(self.users.entry(user).or_insert(name).clone(), spec);
        let class = accepted
            .spec
            .class
            .as_ref()
            .unwrap_or_else(|| policy.usual_class(&accepted.user.name, &Default::default()));
        accepted.spec.no_preempt &= policy
            .class(class)
            .is_ok_and(|class| policy.has_explicit_allotment(&accepted.user.name, class));
        Ok(accepted)
    }

    fn submit(&mut self, now: Timestamp, job: usize, part: usize) -> Result<(), UserError> {
        let accepted = self.accepted(job, part)?;
        let run = Duration::from_millis(self.jobs[job].parts[part].run_ms);
        let known = self.trial.knows_run_times.then(|| run.into());
        let options =
            SubmitOptions { wait_for_nodes: true, known_run: known, ..SubmitOptions::default() };
        let id = self.scheduler.submit_with(now, accepted, options)?;
        self.parts.insert(id, (job, part));
        if let Some(record) = self.scheduler.state().job(id).filter(|_| known.is_none()) {
            let Accepted { user, spec, .. } = &*record.accepted;
            self.result.run_times.submitted(id, &user.name, record.predicted, spec.time_limit);
        }
        self.active.entry(job).and_modify(|active| active.unfinished += 1);
        Ok(())
    }

    fn report(&mut self, now: Timestamp, id: JobId, task: Option<u32>, observed: &Observed) {
        let attempts = self.scheduler.state().attempts_of(id, task);
        for (node, attempt) in
            attempts.map(|attempt| (attempt.grant.node.clone(), attempt.id)).collect::<Vec<_>>()
        {
            self.scheduler
                .handle(now, Input::Report { node, attempts: vec![(attempt, observed.clone())] });
        }
    }

    /// When a stream's tasks stop being run again.
    fn repeats_until(&self, job: usize) -> Option<i64> {
        Some(self.active.get(&job)?.start_ms? + self.jobs[job].repeats_for_ms?.cast_signed())
    }

    fn start(&mut self, now: Timestamp, id: JobId, task: Option<u32>, grants: &[Grant]) {
        self.report(now, id, task, &Observed::Running { since: now });
        let (Some(record), (job, part), now_ms) =
            (self.scheduler.state().job(id), self.parts[&id], now.millis())
        else {
            return;
        };
        let left_at =
            self.units.get(&(id, task)).map(|unit| self.result.holdings[unit.holding].until_ms);
        let waited_ms = now_ms - left_at.unwrap_or(record.submitted_at.millis());
        let is_whole_job = task.is_none() && self.jobs[job].parts.len() == 1;
        self.active.entry(job).and_modify(|active| {
            active.start_ms.get_or_insert(now_ms);
            active.requeued_ms += if is_whole_job && left_at.is_some() { waited_ms } else { 0 };
        });
        let unit = self.units.entry((id, task)).or_default();
        unit.holding = self.result.holdings.len();
        let left_ms = self.jobs[job].parts[part].run_ms.saturating_sub(unit.saved_ms);
        let run_ms =
            record.accepted.spec.time_limit.map_or(left_ms, |limit| left_ms.min(limit.0 * 1000));
        self.result.cut_at_limit += u64::from(run_ms < left_ms && left_at.is_none());
        let end_ms = now_ms + run_ms.cast_signed();
        let until_ms = self
            .repeats_until(job)
            .map_or(end_ms, |until| end_ms.max(now_ms + 1).min(until.max(now_ms)));
        self.ends.extend(
            record.attempts_of(task).next().map(|first| Reverse((until_ms, false, first.id))),
        );
        let (gpus, cpus) =
            grants.iter().fold((0, 0), |all, one| (all.0 + one.gpu_amount().0, all.1 + one.cpus.0));
        self.result.holdings.push(Holding { waited_ms, from_ms: now_ms, until_ms, gpus, cpus });
    }

    fn lose_work(&mut self, now: Timestamp, id: JobId, task: Option<u32>) {
        let unit = self.units.entry((id, task)).or_default();
        let holding = &mut self.result.holdings[unit.holding];
        holding.until_ms = now.millis();
        let ran_ms = (holding.until_ms - holding.from_ms).unsigned_abs();
        let lost_ms = self
            .trial
            .checkpoint_every
            .map_or(ran_ms, |every| ran_ms.checked_rem(every.0.saturating_mul(1000)).unwrap_or(0));
        unit.saved_ms += ran_ms - lost_ms;
        self.result.lost_gpu_hours += holding.gpus as f64 / 1000.0 * lost_ms as f64 / 3_600_000.0;
        self.result.preemptions += 1;
    }

    fn end(
        &mut self,
        now: Timestamp,
        first: AttemptId,
        is_preempted: bool,
    ) -> Result<(), UserError> {
        let Some((record, attempt)) = self.scheduler.state().live_attempt(first) else {
            return Ok(());
        };
        let id = first.job;
        let task = attempt.unit();
        let accepted = record.accepted.clone();
        let exit = if is_preempted { Exit::Interrupted { code: None } } else { Exit::SUCCESS };
        self.report(now, id, task, &Observed::Ended(Ended::without_running(exit)));
        if is_preempted {
            self.lose_work(now, id, task);
            return Ok(());
        }
        self.units.remove(&(id, task));
        let has_ended = self.scheduler.state().job(id).is_none_or(|job| job.finish.is_some());
        let Some((job, part)) = has_ended.then(|| self.parts.remove(&id)).flatten() else {
            return Ok(());
        };
        let limit_s = accepted.spec.time_limit.map_or(f64::MAX, |limit| limit.0 as f64);
        let ran_s = (self.jobs[job].parts[part].run_ms as f64 / 1000.0).min(limit_s);
        self.result.run_times.ended(id, &accepted.user.name, ran_s);
        self.active.entry(job).and_modify(|active| active.unfinished -= 1);
        if self.repeats_until(job).is_some_and(|until| now.millis() < until) {
            self.submit(now, job, part)?;
        }
        self.move_on(now, job)
    }

    /// Once nothing of a job is left with the scheduler, its next stage begins, or it has ended.
    fn move_on(&mut self, now: Timestamp, job: usize) -> Result<(), UserError> {
        let Some(active) = self.active.get_mut(&job).filter(|active| active.unfinished == 0) else {
            return Ok(());
        };
        if !std::mem::replace(&mut active.late_parts_submitted, true) {
            self.submit_stage(now, job, true)?;
            return self.move_on(now, job);
        }
        let start_ms = active.start_ms.unwrap_or(now.millis());
        let requeued_ms = active.requeued_ms;
        self.active.remove(&job);
        self.result.outcomes.push(Outcome { job, start_ms, end_ms: now.millis(), requeued_ms });
        (self.tick)();
        Ok(())
    }
}

/// Called once for each job or pod that has been dealt with.
pub type OnProgress<'a> = &'a (dyn Fn() + Sync);
