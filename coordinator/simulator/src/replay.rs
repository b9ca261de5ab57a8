//! Feeds a trace to the scheduler in virtual time, and plays the part of every agent.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
    time::Duration,
};

use remuda_common::{
    control::{Ended, Observed},
    ending::Exit,
    ids::{JobId, UserName},
    mistake::Mistake,
    spec::{Accepted, Identity, JobSpec},
    time::Timestamp,
    units::Span,
};
use remuda_scheduler::{Event, Input, Placement, Queueing, Scheduler, Settings, State};

use crate::{
    Tick, Trace,
    trace::{Machine, TraceJob},
};

/// What became of one job of the trace.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Outcome {
    /// Its position in the trace.
    pub job: usize,
    pub start_ms: i64,
    pub end_ms: i64,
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
}

/// Its nodes never fall silent.
pub(crate) fn scheduler_of(
    machines: &[Machine],
    queueing: Queueing,
    placement: Placement,
) -> Scheduler {
    let (now, never) = (Timestamp::from_millis(0), Span(u64::MAX));
    let settings = Settings {
        suspect_after: never,
        lost_after: never,
        tasks_per_node: u32::MAX,
        queueing,
        placement,
    };
    let mut scheduler = Scheduler::new(now, settings, State::default());
    for (node, inventory) in machines.iter().cloned() {
        scheduler.handle(now, Input::Heartbeat { node, inventory });
    }
    scheduler
}

pub(crate) fn accepted(user: UserName, spec: JobSpec) -> Arc<Accepted> {
    let user = Identity { name: user, uid: 1, gid: 1, home: None };
    Arc::new(Accepted { user, spec, inherited_env: BTreeMap::new() })
}

pub fn replay(
    trace: &Trace,
    queueing: Queueing,
    placement: Placement,
    tick: Tick<'_>,
) -> Result<Replay, Mistake> {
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
        let run = Run {
            jobs: &trace.jobs,
            scheduler: scheduler_of(&pool.machines, queueing, placement),
            knows_run_times: queueing == Queueing::Sjf,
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
    unfinished: usize,
    late_parts_submitted: bool,
}

struct Run<'a> {
    jobs: &'a [TraceJob],
    scheduler: Scheduler,
    knows_run_times: bool,
    /// A trace's names need not be valid user names.
    users: BTreeMap<&'a str, UserName>,
    active: BTreeMap<usize, Active>,
    /// For each of the scheduler's jobs, the trace's job and part.
    parts: BTreeMap<JobId, (usize, usize)>,
    ends: BinaryHeap<Reverse<(i64, JobId)>>,
    result: &'a mut Replay,
    tick: Tick<'a>,
}

impl Run<'_> {
    /// At each moment jobs end, then jobs arrive, and then the scheduler decides.
    fn play(mut self, positions: &[usize]) -> Result<(), Mistake> {
        let (jobs, mut arrivals) = (self.jobs, positions.iter().copied().peekable());
        let mut wake_ms = None;
        loop {
            let next = [
                self.ends.peek().map(|end| end.0.0),
                arrivals.peek().map(|&job| jobs[job].submit_ms),
            ];
            let Some(next) = next.into_iter().flatten().min() else { break };
            let now_ms = wake_ms.map_or(next, |wake: i64| wake.min(next));
            let now = Timestamp::from_millis(now_ms);
            while let Some(&Reverse((_, id))) = self.ends.peek().filter(|end| end.0.0 <= now_ms) {
                self.ends.pop();
                self.end(now, id)?;
            }
            while let Some(job) = arrivals.next_if(|&job| jobs[job].submit_ms <= now_ms) {
                self.arrive(now, job)?;
            }
            while self.scheduler.next_deadline(now).is_some_and(|at| at <= now) {
                self.scheduler.advance(now);
            }
            for event in self.scheduler.take_events() {
                if let Event::JobPlaced { job, grants, .. } = event {
                    let (gpus, cpus) = grants
                        .iter()
                        .fold((0, 0), |all, one| (all.0 + one.gpu_amount().0, all.1 + one.cpus.0));
                    let until_ms = self.start(now, job);
                    let queued =
                        self.scheduler.state().job(job).map(|job| job.submitted_at.millis());
                    let waited_ms = now_ms - queued.unwrap_or(now_ms);
                    self.result.holdings.push(Holding {
                        waited_ms,
                        from_ms: now_ms,
                        until_ms,
                        gpus,
                        cpus,
                    });
                }
            }
            self.scheduler.forget_finished(u64::MAX);
            wake_ms = self.scheduler.next_deadline(now).map(Timestamp::millis);
        }
        self.active
            .values()
            .for_each(|_| self.result.refuse("it could not be started even on the idle cluster"));
        Ok(())
    }

    fn arrive(&mut self, now: Timestamp, job: usize) -> Result<(), Mistake> {
        let parts = &self.jobs[job].parts;
        if let Some(mistake) =
            parts.iter().find_map(|part| self.scheduler.admit(&part.spec, false).err())
        {
            self.result.refuse(&mistake.message);
            (self.tick)();
            return Ok(());
        }
        self.active
            .insert(job, Active { start_ms: None, unfinished: 0, late_parts_submitted: false });
        self.submit_stage(now, job, false)?;
        self.move_on(now, job)
    }

    fn submit_stage(&mut self, now: Timestamp, job: usize, late: bool) -> Result<(), Mistake> {
        let parts = &self.jobs[job].parts;
        (0..parts.len())
            .filter(|&part| parts[part].is_late == late)
            .try_for_each(|part| self.submit(now, job, part))
    }

    fn submit(&mut self, now: Timestamp, job: usize, part: usize) -> Result<(), Mistake> {
        let TraceJob { user, deadline_ms, parts, .. } = &self.jobs[job];
        let new_name: UserName = format!("user{}", self.users.len()).parse()?;
        let spec = JobSpec {
            deadline: deadline_ms.map(Timestamp::from_millis),
            ..parts[part].spec.clone()
        };
        let accepted = accepted(self.users.entry(user).or_insert(new_name).clone(), spec);
        let predicted = match self.knows_run_times {
            true => Duration::from_millis(parts[part].run_ms).into(),
            false => self.scheduler.predict(&accepted),
        };
        self.parts
            .insert(self.scheduler.submit_predicted(now, accepted, true, predicted)?, (job, part));
        self.active.entry(job).and_modify(|active| active.unfinished += 1);
        Ok(())
    }

    fn report(&mut self, now: Timestamp, id: JobId, observed: &Observed) {
        let attempts =
            self.scheduler.state().job(id).into_iter().flat_map(|job| job.live_attempts());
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

    /// Gives the time at which it will end.
    fn start(&mut self, now: Timestamp, id: JobId) -> i64 {
        self.report(now, id, &Observed::Running { since: now });
        let (job, part) = self.parts[&id];
        self.active
            .entry(job)
            .and_modify(|active| active.start_ms = active.start_ms.or(Some(now.millis())));
        let part = &self.jobs[job].parts[part];
        let run_ms =
            part.spec.time_limit.map_or(part.run_ms, |limit| part.run_ms.min(limit.0 * 1000));
        self.result.cut_at_limit += u64::from(run_ms < part.run_ms);
        let end_ms = now.millis() + run_ms.cast_signed();
        let end_ms = self
            .repeats_until(job)
            .map_or(end_ms, |until| (end_ms.max(now.millis() + 1)).min(until.max(now.millis())));
        self.ends.push(Reverse((end_ms, id)));
        end_ms
    }

    fn end(&mut self, now: Timestamp, id: JobId) -> Result<(), Mistake> {
        self.report(now, id, &Observed::Ended(Ended::without_running(Exit::Finished { code: 0 })));
        let Some((job, part)) = self.parts.remove(&id) else { return Ok(()) };
        self.active.entry(job).and_modify(|active| active.unfinished -= 1);
        if self.repeats_until(job).is_some_and(|until| now.millis() < until) {
            self.submit(now, job, part)?;
        }
        self.move_on(now, job)
    }

    /// Once nothing of a job is left with the scheduler, its next stage begins, or it has ended.
    fn move_on(&mut self, now: Timestamp, job: usize) -> Result<(), Mistake> {
        let Some(active) = self.active.get_mut(&job).filter(|active| active.unfinished == 0) else {
            return Ok(());
        };
        if !std::mem::replace(&mut active.late_parts_submitted, true) {
            self.submit_stage(now, job, true)?;
            return self.move_on(now, job);
        }
        let start_ms =
            self.active.remove(&job).and_then(|active| active.start_ms).unwrap_or(now.millis());
        self.result.outcomes.push(Outcome { job, start_ms, end_ms: now.millis() });
        (self.tick)();
        Ok(())
    }
}
