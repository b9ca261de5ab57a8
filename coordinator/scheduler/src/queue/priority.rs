//! A waiting job's place in its queue.
//!
//! The place is a moment in time: the job's arrival, moved later for a large job and earlier for an
//! urgent one. So jobs age with no re-sorting, since every later arrival starts from a later
//! moment.

use remuda_common::{
    base::{ids::JobId, time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Order,
};

use crate::{nodes::capacity::dominant_share, state::job::Job};

const DAY_MS: i64 = 86_400_000;

const MAX_URGENCY: u32 = 16;

/// Orders the jobs of one queue. Lower goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortKey {
    place: i64,
    /// What the job holds already, in billionths of the cluster.
    held: u64,
    pub job: JobId,
}

impl SortKey {
    pub const FIRST: Self = Self { place: i64::MIN, held: 0, job: JobId::NONE };

    /// Whether the job runs already, and waits only to add tasks.
    pub fn is_for_growth(self) -> bool {
        self.held > 0
    }
}

/// A waiting job's place, and the figures behind it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueuePriority {
    pub sort_key: SortKey,
    /// When the job's wait began.
    pub submitted_at: Timestamp,
    /// From this time on, no new job of the same priority can go before this one.
    pub due_at: Timestamp,
    pub expected_run: Seconds,
    /// The job's own priority, or 0 if the policy's order ignores priorities.
    pub base: i32,
    /// `base` plus the job's urgency.
    pub points: i32,
    /// When time alone next changes this priority.
    pub changes_at: Option<Timestamp>,
}

impl QueuePriority {
    /// A day of waiting is worth a point, so no priority keeps a job waiting for ever.
    pub fn aged_priority(&self, now: Timestamp) -> i64 {
        i64::from(self.base) + (now.millis() - self.submitted_at.millis()) / DAY_MS
    }
}

pub(crate) fn queue_priority(
    job: &Job,
    order: Order,
    cluster: Resources,
    held: Resources,
    now: Timestamp,
) -> QueuePriority {
    let submitted_at = job.eligible_at;
    let arrival = job.eligible_at.millis();
    let plain = |place, due_at| QueuePriority {
        sort_key: SortKey { place, held: 0, job: job.id },
        submitted_at,
        due_at,
        expected_run: expected_run(job),
        base: 0,
        points: 0,
        changes_at: None,
    };
    let due = match order {
        Order::FirstCome => return plain(arrival, submitted_at),
        Order::Shortest => {
            return plain(job.predicted.0.cast_signed(), submitted_at + Seconds::days(1));
        }
        Order::Fair | Order::Priority => arrival + size_delay(job, cluster),
    };
    // Jobs that want to grow come after those that hold nothing, and the one with the least first.
    let tomorrow = (!held.is_zero()).then(|| (now.millis().div_euclid(DAY_MS) + 1) * DAY_MS);
    let (urgency, slack_halves_at) = urgency(job, now);
    let priority = job.accepted.spec.priority;
    let points = priority + urgency.cast_signed();
    let place = tomorrow.map_or(due, |tomorrow| tomorrow + DAY_MS) - i64::from(points) * DAY_MS;
    QueuePriority {
        sort_key: SortKey {
            place,
            held: (dominant_share(held, cluster) * 1e9) as u64,
            job: job.id,
        },
        base: priority,
        points,
        changes_at: tomorrow.map(Timestamp::from_millis).into_iter().chain(slack_halves_at).min(),
        ..plain(due, Timestamp::from_millis(due))
    }
}

/// A prediction can be far too short and a time limit far too long, so this is their geometric
/// mean.
fn expected_run(job: &Job) -> Seconds {
    Seconds(
        job.predicted
            .0
            .saturating_mul(job.accepted.spec.time_limit.unwrap_or(job.predicted).0)
            .isqrt(),
    )
}

/// How much later a job's size puts it, in milliseconds. The delay grows with the logarithm of how
/// long the job would keep the whole cluster busy, from nothing for a second to just under a day
/// for a day or more.
fn size_delay(job: &Job, cluster: Resources) -> i64 {
    let part = |asked: u64, all: u64| asked as f64 / all.max(1) as f64;
    let of_roles = job.accepted.spec.roles.iter().map(|role| {
        let gpus = part(role.gpus.0, cluster.gpus.0);
        let cpus = part(role.cpus.map_or(1000, |cpus| cpus.0), cluster.cpus.0);
        let memory = part(role.memory.unwrap_or_default().0, cluster.memory.0);
        gpus.max(cpus).max(memory) * f64::from(role.replicas)
    });
    let seconds = of_roles.sum::<f64>().min(1.0) * expected_run(job).0 as f64;
    let fraction = seconds.ln_1p() / (Seconds::days(1).0 as f64).ln_1p();
    ((fraction * DAY_MS as f64) as i64).min(DAY_MS - 1)
}

/// The points that a deadline adds, and when they next change. A job gets one point once its slack
/// is under a day, and one more each time that the slack halves. A job that is too late gets none,
/// since hurrying it would only make others late too.
fn urgency(job: &Job, now: Timestamp) -> (u32, Option<Timestamp>) {
    let Some(deadline) = job.accepted.spec.deadline else { return (0, None) };
    let latest_start = deadline.millis() - job.predicted.0.cast_signed() * 1000;
    let slack = latest_start - now.millis();
    if slack < 0 {
        return (0, None);
    }
    let points = (0..MAX_URGENCY).take_while(|halvings| slack <= DAY_MS >> halvings).count() as u32;
    let next_slack = if points == MAX_URGENCY { -1 } else { DAY_MS >> points };
    (points, Some(Timestamp::from_millis(latest_start - next_slack)))
}
