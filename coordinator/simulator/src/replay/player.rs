//! Submits a trace's jobs at their recorded times, and ends each after its recorded run time.

use std::{collections::BTreeMap, time::Duration};

use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, JobId, UserName},
        time::Timestamp,
    },
    job::{
        ending::Exit,
        spec::{Accepted, JobSpec},
    },
    protocol::agent::Observed,
};
use remuda_scheduler::{Event, Grant, Stop, SubmitOptions};

use crate::{
    replay::{
        OnProgress,
        options::ReplayOptions,
        record::{JobTimes, Replay, Run},
        simulation::{Simulation, Unit, ended, submitted_by},
        timeline::{Timeline, earliest},
    },
    traces::model::{Part, Stage, Trace, TraceJob},
};

const MILLIS_PER_HOUR: f64 = 3_600_000.0;

/// Replays a trace. Each of its virtual clusters is replayed separately.
pub fn replay(
    trace: &Trace,
    options: &ReplayOptions,
    on_progress: OnProgress<'_>,
) -> Result<Replay, UserError> {
    let mut record = Replay::default();
    let mut cluster_of_queue = BTreeMap::new();
    for (index, cluster) in trace.clusters.iter().enumerate() {
        cluster_of_queue.insert(cluster.queue.as_ref(), index);
    }
    let mut jobs_by_cluster = vec![Vec::new(); trace.clusters.len()];
    for (index, job) in trace.jobs.iter().enumerate() {
        match cluster_of_queue.get(&None).or_else(|| cluster_of_queue.get(&Some(&job.queue))) {
            Some(&cluster) => jobs_by_cluster[cluster].push(index),
            None => {
                record.refuse(&format!("the list of nodes has no virtual cluster {}", job.queue));
            }
        }
    }

    for (cluster, job_indexes) in trace.clusters.iter().zip(jobs_by_cluster) {
        record.predictions.on_new_scheduler();
        let player = Player {
            jobs: &trace.jobs,
            options,
            simulation: Simulation::new(&cluster.nodes, &options.policy)?,
            user_names: BTreeMap::new(),
            active_jobs: BTreeMap::new(),
            submitted_parts: BTreeMap::new(),
            started_units: BTreeMap::new(),
            endings: Timeline::new(),
            record: &mut record,
            on_progress,
        };
        player.play(&job_indexes)?;
    }
    Ok(record)
}

/// A job of the trace that has arrived and has not ended.
struct ActiveJob {
    start_ms: Option<i64>,
    requeued_ms: i64,
    /// The latest stage that has been submitted.
    stage: Stage,
    unfinished_parts: usize,
}

/// Locates a part in the trace.
#[derive(Clone, Copy)]
struct PartIndex {
    job: usize,
    part: usize,
}

/// A unit that has started at least once, and has not finished.
#[derive(Default)]
struct StartedUnit {
    /// The work that checkpoints have saved.
    saved_ms: u64,
    /// The index of the unit's latest run in the record.
    latest_run: usize,
}

/// The end of a unit's run. It is ignored if the attempt has ended before it is due.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ending {
    is_preemption: bool,
    first_attempt: AttemptId,
}

/// Replays the jobs of one virtual cluster. A `job: usize` is an index into `jobs`.
struct Player<'a> {
    jobs: &'a [TraceJob],
    options: &'a ReplayOptions,
    simulation: Simulation,
    /// A valid user name for each of the trace's users, whose names may be any text.
    user_names: BTreeMap<&'a str, UserName>,
    active_jobs: BTreeMap<usize, ActiveJob>,
    submitted_parts: BTreeMap<JobId, PartIndex>,
    started_units: BTreeMap<Unit, StartedUnit>,
    endings: Timeline<Ending>,
    record: &'a mut Replay,
    on_progress: OnProgress<'a>,
}

impl<'a> Player<'a> {
    /// At each point in time, jobs end, then jobs arrive, and then the scheduler decides.
    fn play(mut self, job_indexes: &[usize]) -> Result<(), UserError> {
        let mut arrivals = Timeline::new();
        for &job in job_indexes {
            arrivals.add(Timestamp::from_millis(self.jobs[job].submit_ms), job);
        }
        let mut deadline: Option<Timestamp> = None;
        // The scheduler's deadline alone does not prolong the replay, since its timers never end.
        while let Some(next_event) = earliest([self.endings.next_time(), arrivals.next_time()]) {
            let now = deadline.map_or(next_event, |deadline| deadline.min(next_event));
            while let Some(ending) = self.endings.pop_due(now) {
                self.on_ending(now, &ending)?;
            }
            while let Some(job) = arrivals.pop_due(now) {
                self.on_arrival(now, job)?;
            }
            for decision in self.simulation.decide(now)? {
                match decision.event {
                    Event::JobPlaced { job, task, grants, .. } => {
                        self.on_placed(now, Unit { job, task }, &grants);
                    }
                    Event::StopRequested { job, task, stop: Stop::Preempt(_) } => {
                        self.end_at(now, Unit { job, task }, true);
                    }
                    _ => {}
                }
            }
            self.simulation.forget_finished();
            deadline = self.simulation.scheduler.next_deadline(now);
        }
        for _ in self.active_jobs.values() {
            self.record
                .refuse("it could not be started even on the idle cluster, as the policy stands");
        }
        Ok(())
    }

    fn part(&self, index: PartIndex) -> &'a Part {
        &self.jobs[index.job].parts[index.part]
    }

    fn on_arrival(&mut self, now: Timestamp, job: usize) -> Result<(), UserError> {
        if let Err(error) = self.check_admission(job) {
            self.record.refuse(&error.message);
            (self.on_progress)();
            return Ok(());
        }
        let active =
            ActiveJob { start_ms: None, requeued_ms: 0, stage: Stage::First, unfinished_parts: 0 };
        self.active_jobs.insert(job, active);
        self.submit_stage(now, job, Stage::First)?;
        self.advance_job(now, job)
    }

    /// Fails if any part would be refused, so that no job is replayed only in part.
    fn check_admission(&mut self, job: usize) -> Result<(), UserError> {
        for part in 0..self.jobs[job].parts.len() {
            let submission = self.submission(PartIndex { job, part })?;
            self.simulation.scheduler.plan_submission(submission, SubmitOptions::default())?;
        }
        Ok(())
    }

    fn user_name(&mut self, user: &'a str) -> Result<UserName, UserError> {
        let name = user.parse().or_else(|_| format!("_{}", self.user_names.len()).parse())?;
        Ok(self.user_names.entry(user).or_insert(name).clone())
    }

    /// Builds the job that a part is submitted as. Its class is the one that is named like its
    /// queue, if the policy has such a class.
    fn submission(&mut self, index: PartIndex) -> Result<Accepted, UserError> {
        let job = &self.jobs[index.job];
        let user = self.user_name(&job.user)?;
        let policy = &self.options.policy;
        let mut classes = policy.classes.keys();
        let mut spec = JobSpec {
            class: classes.find(|class| class.as_str().eq_ignore_ascii_case(&job.queue)).cloned(),
            deadline: job.deadline_ms.map(Timestamp::from_millis),
            ..self.part(index).spec.clone()
        };

        // A cluster's history was made under another policy. Drop what this one would refuse.
        spec.pool.take_if(|pool| !policy.pools.contains_key(pool));
        let class = match &spec.class {
            Some(class) => class,
            None => policy.default_class_of(&user, &Default::default()),
        };
        let may_refuse_preemption =
            policy.class(class).is_ok_and(|class| policy.has_explicit_allotment(&user, class));
        spec.no_preempt &= may_refuse_preemption;

        Ok(submitted_by(user, spec))
    }

    fn submit_stage(&mut self, now: Timestamp, job: usize, stage: Stage) -> Result<(), UserError> {
        for part in 0..self.jobs[job].parts.len() {
            let index = PartIndex { job, part };
            if self.part(index).stage == stage {
                self.submit(now, index)?;
            }
        }
        Ok(())
    }

    fn submit(&mut self, now: Timestamp, index: PartIndex) -> Result<(), UserError> {
        let submission = self.submission(index)?;
        let run_time = Duration::from_millis(self.part(index).run_ms);
        let known_run = self.options.knows_run_times.then(|| run_time.into());
        let options = SubmitOptions { wait_for_nodes: true, known_run, ..SubmitOptions::default() };
        let id = self.simulation.scheduler.submit_with(now, submission, options)?;

        self.submitted_parts.insert(id, index);
        if let Some(active) = self.active_jobs.get_mut(&index.job) {
            active.unfinished_parts += 1;
        }
        if known_run.is_none()
            && let Some(job) = self.simulation.scheduler.state().job(id)
        {
            let Accepted { user, spec, .. } = &*job.accepted;
            self.record.predictions.on_submitted(id, &user.name, job.predicted, spec.time_limit);
        }
        Ok(())
    }

    /// When a stream job stops repeating its parts. `None` for any other job.
    fn repeats_until_ms(&self, job: usize) -> Option<i64> {
        let start_ms = self.active_jobs.get(&job)?.start_ms?;
        Some(start_ms + self.jobs[job].repeats_for_ms?.cast_signed())
    }

    /// Starts a unit at once, and schedules its end.
    fn on_placed(&mut self, now: Timestamp, unit: Unit, grants: &[Grant]) {
        self.simulation.report_all(now, unit, &Observed::Running { since: now });
        let Some(job) = self.simulation.scheduler.state().job(unit.job) else { return };
        let submitted_ms = job.submitted_at.millis();
        let time_limit = job.accepted.spec.time_limit;
        let index = self.submitted_parts[&unit.job];
        let now_ms = now.millis();

        let earlier_run = self.started_units.get(&unit).map(|started| started.latest_run);
        let preempted_ms = earlier_run.map(|run| self.record.runs[run].until_ms);
        let is_restart = preempted_ms.is_some();
        let waited_ms = now_ms - preempted_ms.unwrap_or(submitted_ms);
        if let Some(active) = self.active_jobs.get_mut(&index.job) {
            active.start_ms.get_or_insert(now_ms);
            let is_whole_job = unit.task.is_none() && self.jobs[index.job].parts.len() == 1;
            if is_whole_job && is_restart {
                active.requeued_ms += waited_ms;
            }
        }

        let full_run_ms = self.part(index).run_ms;
        let started = self.started_units.entry(unit).or_default();
        started.latest_run = self.record.runs.len();
        let remaining_ms = full_run_ms.saturating_sub(started.saved_ms);
        let run_ms = time_limit.map_or(remaining_ms, |limit| remaining_ms.min(limit.0 * 1000));
        if run_ms < remaining_ms && !is_restart {
            self.record.cut_at_time_limit += 1;
        }
        let mut until_ms = now_ms + run_ms.cast_signed();
        if let Some(stream_end_ms) = self.repeats_until_ms(index.job) {
            // A repeated part takes at least a millisecond, or time would stand still.
            until_ms = until_ms.max(now_ms + 1).min(stream_end_ms.max(now_ms));
        }

        self.end_at(Timestamp::from_millis(until_ms), unit, false);
        self.record.runs.push(Run {
            waited_ms,
            from_ms: now_ms,
            until_ms,
            gpus: grants.iter().map(|grant| grant.gpu_amount().0).sum(),
            cpus: grants.iter().map(|grant| grant.cpus.0).sum(),
        });
    }

    fn end_at(&mut self, time: Timestamp, unit: Unit, is_preemption: bool) {
        let mut attempts = self.simulation.scheduler.state().attempts_of(unit.job, unit.task);
        if let Some(first) = attempts.next() {
            self.endings.add(time, Ending { is_preemption, first_attempt: first.id });
        }
    }

    fn on_ending(&mut self, now: Timestamp, ending: &Ending) -> Result<(), UserError> {
        let state = self.simulation.scheduler.state();
        let Some((job, attempt)) = state.live_attempt(ending.first_attempt) else { return Ok(()) };
        let unit = Unit { job: ending.first_attempt.job, task: attempt.unit() };
        let accepted = job.accepted.clone();
        if ending.is_preemption {
            self.simulation.report_all(now, unit, &ended(Exit::Interrupted { code: None }));
            self.record_preemption(now, unit);
            return Ok(());
        }

        self.simulation.report_all(now, unit, &ended(Exit::SUCCESS));
        self.started_units.remove(&unit);
        let job = self.simulation.scheduler.state().job(unit.job);
        if job.is_some_and(|job| job.finish.is_none()) {
            // The job is an array, and has other tasks to run.
            return Ok(());
        }
        self.on_part_finished(now, unit.job, &accepted)
    }

    /// Cuts a unit's run short, and counts the work since its last checkpoint as lost.
    fn record_preemption(&mut self, now: Timestamp, unit: Unit) {
        let started = self.started_units.entry(unit).or_default();
        let run = &mut self.record.runs[started.latest_run];
        run.until_ms = now.millis();
        let ran_ms = (run.until_ms - run.from_ms).unsigned_abs();
        let lost_ms = match self.options.checkpoint_every {
            Some(interval) => ran_ms.checked_rem(interval.0.saturating_mul(1000)).unwrap_or(0),
            None => ran_ms,
        };
        started.saved_ms += ran_ms - lost_ms;
        self.record.lost_gpu_hours += run.gpus as f64 / 1000.0 * lost_ms as f64 / MILLIS_PER_HOUR;
        self.record.preemptions += 1;
    }

    fn on_part_finished(
        &mut self,
        now: Timestamp,
        id: JobId,
        accepted: &Accepted,
    ) -> Result<(), UserError> {
        let Some(index) = self.submitted_parts.remove(&id) else { return Ok(()) };
        let limit_s = accepted.spec.time_limit.map_or(f64::MAX, |limit| limit.0 as f64);
        let run_s = (self.part(index).run_ms as f64 / 1000.0).min(limit_s);
        self.record.predictions.on_ended(id, &accepted.user.name, run_s);
        if let Some(active) = self.active_jobs.get_mut(&index.job) {
            active.unfinished_parts -= 1;
        }
        if self.repeats_until_ms(index.job).is_some_and(|until_ms| now.millis() < until_ms) {
            self.submit(now, index)?;
        }
        self.advance_job(now, index.job)
    }

    /// If all submitted parts of a job have finished, submits its second stage or ends the job.
    fn advance_job(&mut self, now: Timestamp, job: usize) -> Result<(), UserError> {
        let Some(active) = self.active_jobs.get_mut(&job) else { return Ok(()) };
        if active.unfinished_parts > 0 {
            return Ok(());
        }
        if active.stage == Stage::First {
            active.stage = Stage::Second;
            self.submit_stage(now, job, Stage::Second)?;
            return self.advance_job(now, job);
        }
        self.record.outcomes.push(JobTimes {
            job,
            start_ms: active.start_ms.unwrap_or(now.millis()),
            end_ms: now.millis(),
            requeued_ms: active.requeued_ms,
        });
        self.active_jobs.remove(&job);
        (self.on_progress)();
        Ok(())
    }
}
