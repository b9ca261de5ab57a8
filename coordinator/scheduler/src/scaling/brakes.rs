//! The three brakes on arrays and elastic roles: an initial cap, growth by doubling, and no growth
//! where the remaining work will end first. Unless a class applies them always, they hold back only
//! the tasks that would preempt other jobs.

use std::time::Duration;

use remuda_common::{
    api::policy_reason::PolicyReason,
    base::{
        ids::{AttemptId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Ending,
    policy::Brakes,
};

use crate::{
    nodes::{ClusterView, snapshot::Load},
    policy::compiled::CompiledPolicy,
    scaling::{Scaler, early_stop},
    state::{
        State,
        array_progress::Growth,
        event::Event,
        job::{Job, Stop},
    },
};

/// How many of a job's waiting units may start.
pub(crate) struct Allowance {
    pub units: u32,
    /// What holds back the other units.
    pub reason: Option<PolicyReason>,
    /// When time alone may change the allowance.
    pub changes_at: Option<Timestamp>,
}

/// What an allowance is for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Start,
    Preempt,
}

/// A prediction that a job's work will be done before a new task would have got going.
struct EarlyEnd {
    remaining: Seconds,
    /// When the prediction has plainly failed. The first tasks may be the only quick ones.
    trusted_until: Timestamp,
}

fn brakes_of(rules: &CompiledPolicy, job: &Job) -> Brakes {
    rules.class_of(&job.accepted.spec).1.brakes
}

impl Scaler {
    /// How many units may start on resources that are free.
    pub fn allowance(&self, now: Timestamp, cluster: ClusterView<'_>, job: &Job) -> Allowance {
        self.allowance_under(now, cluster, job, Purpose::Start)
    }

    /// How many units may start by preempting other jobs.
    pub fn allowance_to_preempt(
        &self,
        now: Timestamp,
        cluster: ClusterView<'_>,
        job: &Job,
    ) -> Allowance {
        self.allowance_under(now, cluster, job, Purpose::Preempt)
    }

    fn allowance_under(
        &self,
        now: Timestamp,
        cluster: ClusterView<'_>,
        job: &Job,
        purpose: Purpose,
    ) -> Allowance {
        if let Some(reason) = job.blocking_reason() {
            return Allowance { units: 0, reason: Some(reason), changes_at: None };
        }
        if let Some(booking) = cluster.state.booking_of(job)
            && booking.start > now
        {
            let reason = PolicyReason::BeforeBooking { booking: booking.id, start: booking.start };
            return Allowance { units: 0, reason: Some(reason), changes_at: Some(booking.start) };
        }
        let (unit, waiting) = job.waiting_units().unwrap_or_default();
        let mut allowance = Allowance { units: waiting, reason: None, changes_at: None };
        let (Some(growth), Some(_)) = (&job.growth, unit) else { return allowance };

        let brakes = brakes_of(cluster.rules, job);
        let width = job.width();
        let array_limit = job.accepted.spec.array.as_ref().and_then(|array| array.limit);
        let array_cap = array_limit.map(|tasks| (tasks, PolicyReason::ArrayLimit { tasks }));
        let mut work_cap = None;
        let are_applied = brakes.always || purpose == Purpose::Preempt;
        // An elastic role's remaining work is no guess: the role has reported it.
        if brakes.predict
            && (are_applied || !job.is_array())
            && let Some(end) = self.early_end(job, growth, brakes, waiting)
            && end.trusted_until > now
        {
            let tasks = if job.is_array() { growth.peak } else { width };
            work_cap =
                Some((tasks, PolicyReason::WorkEndsFirst { tasks, remaining_s: end.remaining }));
            allowance.changes_at = Some(end.trusted_until);
        }
        let proof_cap = if are_applied { proof_cap(growth, brakes) } else { None };
        let mut failure_cap = None;
        if early_stop::seems_broken(job) {
            // Only the tasks that have begun get further tries.
            let tasks = width + growth.again.len() as u32;
            failure_cap = Some((tasks, PolicyReason::NoTaskWorks { failed: growth.failed }));
        }
        let caps = [failure_cap, array_cap, work_cap, proof_cap];
        if let Some((cap, reason)) = caps.into_iter().flatten().min_by_key(|(cap, _)| *cap)
            && cap.saturating_sub(width) < waiting
        {
            allowance.units = cap.saturating_sub(width);
            allowance.reason = Some(reason);
        }
        allowance
    }

    fn early_end(
        &self,
        job: &Job,
        growth: &Growth,
        brakes: Brakes,
        waiting: u32,
    ) -> Option<EarlyEnd> {
        let mean_startup =
            Duration::from_millis(growth.startup_ms / u64::from(growth.starts.max(1)));
        let horizon = mean_startup + brakes.fudge.duration();
        let left;
        let trusted_until;
        if let Some(run_ms) = job.mean_task_ms() {
            let task_ms = run_ms.saturating_add(growth.warm_startup_ms);
            let tasks = (waiting + job.live.tasks).max(1);
            let width = growth.peak.max(1);
            left = Duration::from_millis(task_ms.saturating_mul(tasks.into())) / width;
            // Tasks that take longer than this would not all end in time.
            let longest_task = (horizon / tasks).saturating_mul(width).min(horizon);
            trusted_until = growth.last_success? + longest_task;
        } else {
            let work = self.remaining_work.get(&job.id)?;
            left = work.time_left()?;
            trusted_until = work.latest.at + if left.is_zero() { Duration::MAX } else { horizon };
        }
        (left <= horizon)
            .then(|| EarlyEnd { remaining: Seconds::from(left).max(Seconds(1)), trusted_until })
    }
}

/// How many tasks the job may have until one of its newest has proved itself.
fn proof_cap(growth: &Growth, brakes: Brakes) -> Option<(u32, PolicyReason)> {
    if growth.width == 0 && brakes.initial_cap > 0 {
        let reason = PolicyReason::InitialCap {
            tasks: brakes.initial_cap,
            prove_after_s: brakes.prove_after,
        };
        return Some((brakes.initial_cap, reason));
    }
    let tasks = growth.width.max(1);
    brakes.doubling.then_some((tasks, PolicyReason::Doubling { tasks }))
}

/// The width that a proof would give the job now, if that is any gain.
fn wider(rules: &CompiledPolicy, job: &Job) -> Option<u32> {
    let current = job.growth.as_ref()?.width;
    let doubled = job.width().saturating_mul(2);
    let matters = current == 0 || (brakes_of(rules, job).doubling && job.is_waiting());
    (matters && doubled > current).then_some(doubled)
}

/// When one of the job's newest tasks will have stayed up for long enough to prove itself.
pub(crate) fn proves_at(rules: &CompiledPolicy, job: &Job) -> Option<Timestamp> {
    let started_at = if early_stop::seems_broken(job) {
        // No new task will start, so any task that runs must count.
        job.live_attempts().filter_map(|attempt| attempt.started_at).min()?
    } else {
        job.growth.as_ref()?.newest.first()?.0
    };
    wider(rules, job)?;
    Some(started_at + brakes_of(rules, job).prove_after)
}

/// Widens the job, if one of its newest tasks has stayed up for long enough.
pub(crate) fn widen_if_due(now: Timestamp, rules: &CompiledPolicy, job: &Job) -> Option<Event> {
    if proves_at(rules, job)? > now {
        return None;
    }
    Some(Event::JobWidened { job: job.id, width: wider(rules, job)? })
}

/// What speaks for an attempt having worked.
#[derive(Clone, Copy)]
pub(crate) enum Proof {
    Succeeded,
    UsedGpu,
    RanFor(Duration),
}

/// Widens the attempt's job, if the attempt is one of the newest and has proved itself.
pub(crate) fn widen_on_proof(
    cluster: ClusterView<'_>,
    id: AttemptId,
    proof: Proof,
) -> Option<Event> {
    let (job, attempt) = cluster.state.live_attempt(id)?;
    let is_newest = job.growth.as_ref()?.wave == attempt.wave && job.is_growing(attempt);
    let is_enough = match proof {
        Proof::Succeeded | Proof::UsedGpu => true,
        Proof::RanFor(time) => time >= brakes_of(cluster.rules, job).prove_after.duration(),
    };
    if !is_newest || !is_enough {
        return None;
    }
    Some(Event::JobWidened { job: job.id, width: wider(cluster.rules, job)? })
}

/// The started attempts that a sample shows to be using their GPUs.
pub(crate) fn attempts_using_gpus(state: &State, node: &NodeName, load: &Load) -> Vec<AttemptId> {
    let ledger = state.ledger(node);
    let mut attempts = Vec::new();
    for reading in &load.gpus {
        // The signs must agree: the utilisation may be that of the job before, and a process may be
        // a display server.
        let signs = [
            reading.utilization_percent.map(|percent| percent > 0),
            reading.processes.as_ref().map(|processes| !processes.is_empty()),
        ];
        let is_in_use = signs.contains(&Some(true)) && !signs.contains(&Some(false));
        // Where a GPU is shared, its use may be a neighbour's.
        if is_in_use
            && let Some(holders) = ledger.gpus.get(&reading.gpu.uuid)
            && holders.len() == 1
        {
            attempts.extend(holders.keys().filter(|id| state.has_started(**id)));
        }
    }
    attempts
}

/// How an array ends, once it has nothing more to run.
pub(crate) fn end_of_array(job: &Job) -> Option<Ending> {
    let (counts, growth) = job.array_counts().zip(job.growth.as_ref())?;
    if job.live.tasks > 0 || job.finish.is_some() {
        return None;
    }
    let unstarted = counts.tasks - counts.succeeded - counts.failed;
    if let (Some(Stop::End(ending)), 1..) = (&job.stopping, unstarted) {
        return Some(ending.clone());
    }
    let unstarted = unstarted - growth.cancelled.as_ref().map_or(0, |cancelled| cancelled.count);
    let has_retries_left = !growth.again.is_empty() || !job.backoffs.is_empty();
    let is_broken = early_stop::seems_broken(job) && !has_retries_left;
    (unstarted == 0 || is_broken).then(|| match growth.first_failure.clone() {
        None => match &growth.cancelled {
            Some(cancelled) => Ending::Cancelled { by: cancelled.by.clone() },
            None => Ending::SUCCESS,
        },
        Some((first_task, first)) => Ending::TasksFailed {
            failed: counts.failed,
            tasks: counts.tasks,
            unstarted,
            first_task,
            first: first.into(),
        },
    })
}
