//! The three brakes on arrays and elastic roles: an initialisation cap, growth by doubling, and no
//! growth where the remaining work will end first.

use std::time::Duration;

use remuda_common::{
    api::policy_reason::PolicyReason,
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Ending,
    policy::Brakes,
};

use crate::{
    Scheduler,
    event::Event,
    host::Load,
    job::{Job, Stop},
};

/// What an elastic role has said of its remaining work.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    /// The first and the latest figure since the work last grew.
    first: (Timestamp, f64),
    latest: (Timestamp, f64),
    /// Whose figure the latest is. Another's that is higher is only older.
    said_by: AttemptId,
}

impl Work {
    fn time_left(self) -> Option<Duration> {
        let (from, before) = self.first;
        let (to, left) = self.latest;
        match left {
            0.0 => Some(Duration::ZERO),
            _ => Duration::try_from_secs_f64(left * to.since(from).as_secs_f64() / (before - left))
                .ok(),
        }
    }
}

/// How many of a job's waiting units may start.
pub(crate) struct Allowance {
    pub units: u32,
    /// What holds back the rest.
    pub restraint: Option<PolicyReason>,
    /// When time alone may change this.
    pub changes_at: Option<Timestamp>,
}

impl Scheduler {
    fn brakes(&self, job: &Job) -> Brakes {
        self.rules.class_of(&job.accepted.spec).1.brakes
    }

    pub(crate) fn allowance(&self, now: Timestamp, job: &Job) -> Allowance {
        let (unit, waiting) = job.waiting_units().unwrap_or_default();
        let spec = &job.accepted.spec;
        if let restraint @ Some(_) = job.gate() {
            return Allowance { units: 0, restraint, changes_at: None };
        }
        if let Some(booking) = self.state.booking_of(job).filter(|booking| booking.start > now) {
            let restraint =
                Some(PolicyReason::BeforeBooking { booking: booking.id, start: booking.start });
            return Allowance { units: 0, restraint, changes_at: Some(booking.start) };
        }
        let Some(growth) = job.growth.as_ref().filter(|_| unit.is_some()) else {
            return Allowance { units: waiting, restraint: None, changes_at: None };
        };
        let brakes = self.brakes(job);
        let width = job.width();
        let asked = spec.array.as_ref().and_then(|array| array.limit);
        let proof = match (growth.width, brakes.initial_cap) {
            (0, tasks @ 1..) => {
                let restraint =
                    PolicyReason::InitialCap { tasks, prove_after_s: brakes.prove_after };
                Some((tasks.saturating_sub(growth.failed + job.back_offs.len() as u32), restraint))
            }
            (tasks, _) => brakes
                .doubling
                .then_some((tasks.max(1), PolicyReason::Doubling { tasks: tasks.max(1) })),
        };
        let ends_first =
            self.work_ends_first(job, waiting).filter(|(_, until)| brakes.predict && *until > now);
        let so_far = if job.is_array() { growth.peak } else { width };
        let caps = [
            asked.map(|tasks| (tasks, PolicyReason::ArrayLimit { tasks })),
            ends_first.map(|(remaining_s, _)| {
                (so_far, PolicyReason::WorkEndsFirst { tasks: so_far, remaining_s })
            }),
            proof,
        ];
        let tightest = caps.into_iter().flatten().min_by_key(|(cap, _)| *cap);
        let room = tightest.map(|(cap, restraint)| (cap.saturating_sub(width), restraint));
        let (units, restraint) = room.filter(|(room, _)| *room < waiting).unzip();
        Allowance {
            units: units.unwrap_or(waiting),
            restraint,
            changes_at: ends_first.map(|(_, until)| until),
        }
    }

    /// How long the rest should take, if a new task would hardly have started by then. With it, the
    /// time at which that prediction has plainly failed: the first tasks may be the only quick ones.
    fn work_ends_first(&self, job: &Job, waiting: u32) -> Option<(Seconds, Timestamp)> {
        let growth = job.growth.as_ref()?;
        let horizon = Duration::from_millis(growth.startup_ms / u64::from(growth.starts.max(1)))
            + self.brakes(job).fudge.duration();
        let (left, as_of, trusted_for) = match job.mean_task_ms() {
            Some(run_ms) => {
                let each = run_ms.saturating_add(growth.warm_startup_ms);
                let tasks = (waiting + job.live.tasks).max(1);
                let width = growth.peak.max(1);
                let all = Duration::from_millis(each.saturating_mul(tasks.into()));
                // Tasks that take longer than this would not all end in time.
                let longest = (horizon / tasks).saturating_mul(width).min(horizon);
                (all / width, growth.last_success?, longest)
            }
            None => {
                let work = self.work.get(&job.id)?;
                let left = work.time_left()?;
                (left, work.latest.0, if left.is_zero() { Duration::MAX } else { horizon })
            }
        };
        (left <= horizon).then(|| (Seconds::from(left).max(Seconds(1)), as_of + trusted_for))
    }

    /// The width that a proof would give it now, if that is any gain.
    fn wider(&self, job: &Job) -> Option<u32> {
        let was = job.growth.as_ref()?.width;
        let doubled = job.width().saturating_mul(2);
        let matters = was == 0 || (self.brakes(job).doubling && job.waiting_units().is_some());
        (matters && doubled > was).then_some(doubled)
    }

    /// When one of its newest tasks will have stayed up for long enough.
    pub(crate) fn proves_at(&self, job: &Job) -> Option<Timestamp> {
        let (started_at, _) = *job.growth.as_ref()?.newest.first()?;
        self.wider(job).map(|_| started_at + self.brakes(job).prove_after)
    }

    pub(crate) fn widen(&mut self, now: Timestamp, id: JobId) {
        if let Some(width) = self.state.job(id).and_then(|job| self.wider(job)) {
            self.decide(now, Event::JobWidened { job: id, width });
        }
    }

    /// `ran_for` is how long an attempt was up, or none if it has proved itself in another way.
    pub(crate) fn prove(&mut self, now: Timestamp, id: AttemptId, ran_for: Option<Duration>) {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return };
        if job.growth.as_ref().is_some_and(|growth| growth.wave == attempt.wave)
            && job.is_growing(attempt)
            && ran_for.is_none_or(|ran| ran >= self.brakes(job).prove_after.duration())
        {
            self.widen(now, id.job);
        }
    }

    pub(crate) fn hear_of_work(&mut self, now: Timestamp, node: &NodeName, load: &Load) {
        let ledger = self.state.ledger(node);
        // The utilisation may be that of the job before, and the process a display server.
        let in_use = load.gpus.iter().filter(|reading| {
            let signs = [
                reading.utilization_percent.map(|busy| busy > 0),
                reading.processes.as_ref().map(|all| !all.is_empty()),
            ];
            signs.contains(&Some(true)) && !signs.contains(&Some(false))
        });
        // Where a GPU is shared, its use may be a neighbour's.
        let holders = in_use
            .filter_map(|reading| ledger.gpus.get(&reading.gpu.uuid))
            .filter(|all| all.len() == 1);
        let has_started = |id: &AttemptId| {
            self.state.live_attempt(*id).is_some_and(|(_, own)| own.started_at.is_some())
        };
        let users: Vec<AttemptId> =
            holders.flat_map(|all| all.keys().copied()).filter(has_started).collect();
        for attempt in users {
            self.prove(now, attempt, None);
        }

        let said =
            load.attempts.iter().filter_map(|usage| Some((usage.id(), usage.remaining_work?)));
        for (id, left) in said.filter(|(_, left)| left.is_finite() && *left >= 0.0) {
            let Some((job, attempt)) = self.state.live_attempt(id) else { continue };
            if job.is_array() || job.growth.is_none() || attempt.grant.node != *node {
                continue;
            }
            let afresh = Work { first: (now, left), latest: (now, left), said_by: id };
            let work = self.work.entry(id.job).or_insert(afresh);
            if left < work.latest.1 {
                *work = Work { first: work.first, ..afresh };
            } else if left > work.latest.1 && work.said_by == id {
                *work = afresh;
            }
            self.job_changed(now, id.job);
            self.begin_pass();
        }
    }

    /// How an array ends, once it has nothing more to run.
    pub(crate) fn end_of_array(&self, job: &Job) -> Option<Ending> {
        let (counts, growth) = job.array_counts().zip(job.growth.as_ref())?;
        if job.live.tasks > 0 || job.finish.is_some() {
            return None;
        }
        let unstarted = counts.tasks - counts.succeeded - counts.failed;
        if let (Some(Stop::End(ending)), 1..) = (&job.stopping, unstarted) {
            return Some(ending.clone());
        }
        let is_broken =
            growth.width == 0 && (1..=counts.failed).contains(&self.brakes(job).initial_cap);
        (unstarted == 0 || is_broken).then(|| match growth.first_failure.clone() {
            None => Ending::SUCCESS,
            Some((first_task, first)) => Ending::TasksFailed {
                failed: counts.failed,
                tasks: counts.tasks,
                unstarted,
                first_task,
                first: first.into(),
            },
        })
    }
}
