//! Past usage: a record of each attempt and booking for history, and a decaying sum for fair share.

use remuda_common::{
    api::{booking::Booking, shares::UsageOwner},
    base::{time::Timestamp, units::Seconds},
    job::ending::Exit,
    node::resources::Resources,
};
use serde::{Deserialize, Serialize};

use crate::state::{
    State,
    job::{Attempt, Job, Stop},
};

/// What one attempt or booking held, from its beginning to its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageRecord {
    /// History is copied in this order.
    pub ordinal: u64,
    pub consumer: UsageOwner,
    pub from: Timestamp,
    pub until: Timestamp,
    /// `None` for a job in a booking, since the booking is charged.
    pub charge: Option<Resources>,
    pub attempt: Option<Attempt>,
}

impl UsageRecord {
    pub(crate) fn by_attempt(job: &Job, attempt: Attempt, until: Timestamp) -> Self {
        let spec = &job.accepted.spec;
        let user = Some(job.accepted.user.name.clone());
        Self {
            ordinal: 0,
            consumer: UsageOwner {
                job: Some(job.id),
                booking: None,
                name: Some(spec.name.clone()),
                user,
                class: Some(job.class()),
            },
            from: attempt.placed_at,
            until: attempt.released.as_ref().map_or(until, |released| released.at),
            charge: spec.booking.is_none().then(|| attempt.original_grant().resources()),
            attempt: Some(attempt),
        }
    }

    pub(crate) fn by_booking(booking: &Booking, until: Timestamp) -> Self {
        let user = Some(booking.user.clone());
        let class = Some(booking.class.clone());
        Self {
            ordinal: 0,
            consumer: UsageOwner {
                booking: Some(booking.id),
                user,
                class,
                ..UsageOwner::default()
            },
            from: booking.start,
            until: until.clamp(booking.start, booking.end),
            charge: Some(booking.charge),
            attempt: None,
        }
    }

    /// The fractions of the attempt's GPU time that were measured, and that were used.
    pub fn gpu_use(&self) -> [f64; 2] {
        let of_attempt = self
            .attempt
            .as_ref()
            .and_then(|attempt| Some((&attempt.grant, attempt.used.as_ref()?)));
        let Some((grant, used)) = of_attempt.filter(|(grant, _)| grant.gpu_amount().0 > 0) else {
            return [0.0; 2];
        };
        let held_ms = (self.until.since(self.from).as_millis() as f64 * grant.gpus.len() as f64)
            .max(used.measured_gpu_ms.max(1) as f64);
        // A task with a part of a GPU can keep more than that part busy.
        [
            used.measured_gpu_ms as f64 / held_ms,
            used.used_gpu_ms as f64 / held_ms / grant.gpu_share.count(),
        ]
    }

    pub fn was_preempted(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| {
            matches!(
                (&attempt.stop, &attempt.exit),
                (Some(Stop::Preempt(_)), Some(Exit::Interrupted { .. }))
            )
        })
    }
}

/// Recent usage, in seconds times thousandths of a GPU and of a CPU, as it stood at one time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DecayedUsage {
    pub(super) at: Timestamp,
    amounts: [u64; 2],
}

impl DecayedUsage {
    pub const NONE: Self = Self { at: Timestamp::from_millis(0), amounts: [0; 2] };

    pub fn decayed(self, now: Timestamp, half_life: Seconds) -> [f64; 2] {
        let left = (-now.since(self.at).div_duration_f64(half_life.duration())).exp2();
        self.amounts.map(|amount| amount as f64 * left)
    }

    pub fn add(&mut self, spent: &UsageRecord, half_life: Seconds) {
        let charge = spent.charge.unwrap_or_default();
        let seconds = spent.until.since(spent.from).as_secs_f64();
        let [gpus, cpus] = self.decayed(spent.until, half_life);
        self.amounts =
            [gpus + charge.gpus.0 as f64 * seconds, cpus + charge.cpus.0 as f64 * seconds]
                .map(|sum| sum as u64);
        self.at = self.at.max(spent.until);
    }
}

impl State {
    /// The usage records that are not forgotten yet, in order.
    pub fn spent(&self) -> impl DoubleEndedIterator<Item = &UsageRecord> {
        self.records().spent.iter()
    }

    /// All usage that history may lack, including what is in use now. History has every record up
    /// to the returned ordinal.
    pub fn unrecorded_use(&self, now: Timestamp) -> (u64, Vec<UsageRecord>) {
        let records = self.records();
        let recorded = self.spent().next().map_or(records.last_ordinal, |first| first.ordinal - 1);
        let attempts = records.jobs.values().flat_map(|job| {
            job.live_attempts()
                .map(move |attempt| UsageRecord::by_attempt(job, attempt.clone(), now))
        });
        let bookings =
            records.bookings.values().map(|booking| UsageRecord::by_booking(booking, now));
        (recorded, self.spent().cloned().chain(attempts).chain(bookings).collect())
    }
}
