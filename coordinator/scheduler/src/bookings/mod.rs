//! Bookings: whole nodes that a user has for a window of time.
//!
//! `plan.rs` makes a booking. This file says what a booking means for the jobs in it and in its
//! way.

pub(crate) mod plan;

use remuda_common::{
    api::booking::Booking,
    base::{
        error::{ErrorCode, UserError},
        ids::{AttemptId, BookingId, JobId},
        time::Timestamp,
    },
};

use crate::{
    nodes::ClusterView,
    policy::{
        accounts::{Account, ChargeKey, UserIndex},
        compiled::WorkKind,
    },
    state::{
        State,
        event::Event,
        job::{Attempt, Job, PreemptedFor, Stop},
    },
    text::listed,
};

/// The account that a booking is charged to. `user` is its owner's number.
pub(crate) fn booking_charge_key(
    cluster: ClusterView<'_>,
    user: UserIndex,
    booking: &Booking,
) -> ChargeKey {
    let ClusterView { rules, index, .. } = cluster;
    let first_node = booking.nodes.first().and_then(|node| index.position(node));
    let pool = first_node.map(|node| index.nodes[node].pool);
    let group = rules.group(WorkKind::Regular, rules.class(&booking.class).0, pool);
    ChargeKey::new(rules, Account { group, user }, true)
}

/// When an attempt must be asked to stop, so that it has left by the start of a booking.
pub(crate) fn eviction_of(
    cluster: ClusterView<'_>,
    job: &Job,
    attempt: &Attempt,
) -> Option<(Timestamp, BookingId)> {
    let windows = &cluster.index.nodes[cluster.index.position(&attempt.grant.node)?].windows;
    let spec = &job.accepted.spec;
    let in_the_way = windows.iter().filter(|window| {
        attempt.is_staying()
            && job.latest_end(attempt).is_none_or(|end| end > window.start)
            && cluster.rules.yields_above(spec).is_some_and(|priority| priority < window.priority)
    });
    in_the_way.map(|window| (window.start - spec.grace, window.booking)).min()
}

/// When a job in a booking must be asked to stop, so that it has left by the booking's end.
pub(crate) fn leaves_booking_at(
    state: &State,
    now: Timestamp,
    job: &Job,
) -> Option<(Timestamp, BookingId)> {
    let id = job.accepted.spec.booking?;
    Some((state.booking_of(job).map_or(now, |booking| booking.end - job.grace()), id))
}

/// Stops an attempt that is still in the way of a booking.
pub(crate) fn evict(cluster: ClusterView<'_>, id: AttemptId) -> Option<Event> {
    let (job, attempt) = cluster.state.live_attempt(id)?;
    let (_, booking) = eviction_of(cluster, job, attempt)?;
    Some(Event::StopRequested {
        job: id.job,
        task: attempt.unit(),
        stop: Stop::Preempt(PreemptedFor::Booking(booking)),
    })
}

/// Checks that a booking exists and has no active jobs.
pub(crate) fn check_cancellation(state: &State, id: BookingId) -> Result<(), UserError> {
    state.find_booking(id)?;
    let in_booking = state
        .jobs_after(JobId::NONE)
        .filter(|job| job.is_active() && job.accepted.spec.booking == Some(id));
    let jobs: Vec<JobId> = in_booking.map(|job| job.id).collect();
    if jobs.is_empty() {
        return Ok(());
    }
    Err(UserError::new(format!("booking {id} still has jobs: {}", listed(jobs)))
        .code(ErrorCode::Conflict)
        .hint("cancel them first"))
}
