//! A waiting job's place in the queue. The place is a moment in time: its arrival, moved later for
//! a large job and earlier for an urgent one. So jobs age with no re-sorting, since every later
//! arrival starts from a later moment.

use remuda_common::{ids::JobId, time::Timestamp, units::Span};

use crate::{
    fleet::{Size, WHOLE},
    job::Job,
    policy::Queueing,
};

const DAY_MS: i64 = 86_400_000;
const MOST_URGENCY: u32 = 16;

/// Lower goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    place: i64,
    pub job: JobId,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Standing {
    pub ticket: Ticket,
    /// From then on, no new job of its priority can go before it.
    pub due_at: Timestamp,
    /// When its slack next halves.
    pub changes_at: Option<Timestamp>,
}

pub(crate) fn standing(job: &Job, queueing: Queueing, cluster: Size, now: Timestamp) -> Standing {
    let (urgency, changes_at) =
        if queueing == Queueing::Default { urgency(job, now) } else { (0, None) };
    let place = match queueing {
        Queueing::Default => job.submitted_at.millis() + handicap(job, cluster),
        Queueing::Fifo | Queueing::Easy => job.submitted_at.millis(),
        Queueing::Sjf => job.predicted.0.cast_signed() * 1000,
    };
    let points = i64::from(job.accepted.spec.priority) + i64::from(urgency);
    Standing {
        ticket: Ticket { place: place - points * DAY_MS, job: job.id },
        due_at: Timestamp::from_millis(place - i64::from(urgency) * DAY_MS),
        changes_at,
    }
}

/// Under a day. It grows with the logarithm of how long the job would keep the whole cluster busy,
/// from nothing for a second or less to a day for a day or more.
fn handicap(job: &Job, cluster: Size) -> i64 {
    let part = |asked: u64, all: u64| asked as f64 / all.max(1) as f64;
    let of_roles = job.accepted.spec.roles.iter().map(|role| {
        let gpus = part(role.gpus.0, cluster.gpus * u64::from(WHOLE));
        let cpus = part(role.cpus.map_or(1000, |cpus| cpus.0), cluster.cpus.0);
        let memory = part(role.memory.unwrap_or_default().0, cluster.memory.0);
        gpus.max(cpus).max(memory) * f64::from(role.replicas)
    });
    // A prediction can be far too short and a limit far too long, so this is between the two.
    let run = (job.predicted.0 as f64
        * job.accepted.spec.time_limit.unwrap_or(job.predicted).0 as f64)
        .sqrt();
    let seconds = of_roles.sum::<f64>().min(1.0) * run;
    let fraction = seconds.ln_1p() / (Span::days(1).0 as f64).ln_1p();
    ((fraction * DAY_MS as f64) as i64).min(DAY_MS - 1)
}

/// One point once its slack is under a day, and one more each time that it halves. A job that is
/// too late has none, since hurrying it would only make others late too.
fn urgency(job: &Job, now: Timestamp) -> (u32, Option<Timestamp>) {
    let Some(deadline) = job.accepted.spec.deadline else { return (0, None) };
    let latest_start = deadline.millis() - job.predicted.0.cast_signed() * 1000;
    let slack = latest_start - now.millis();
    if slack < 0 {
        return (0, None);
    }
    let points =
        (0..MOST_URGENCY).take_while(|halvings| slack <= DAY_MS >> halvings).count() as u32;
    let next_slack = if points == MOST_URGENCY { -1 } else { DAY_MS >> points };
    (points, Some(Timestamp::from_millis(latest_start - next_slack)))
}
