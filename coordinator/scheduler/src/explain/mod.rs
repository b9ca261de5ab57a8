//! Why a job waits, what would let it start, and when it will start.
//!
//! Everything here only reads the scheduler, through a [`StatusView`]. The reasons come from the
//! same fit function and quotas that a pass uses, so an explanation cannot disagree with a
//! decision.

pub(crate) mod blockers;
pub(crate) mod decision_trace;
pub(crate) mod forecast;
pub(crate) mod node_fit;
pub(crate) mod policy_reasons;
mod suggestions;
pub(crate) mod why;

use crate::{allocation::PassView, lifecycle::start_throttle::StartThrottle, scaling::Scaler};

/// An explanation names at most this many of the jobs or bookings that are in the way.
const MAX_HOLDERS_SHOWN: usize = 10;

/// A read-only view of the scheduler, for explanations and for what users are shown.
#[derive(Clone, Copy)]
pub(crate) struct StatusView<'a> {
    pub pass: PassView<'a>,
    pub scaler: &'a Scaler,
    pub start_throttle: &'a StartThrottle,
}
