//! The cluster's state, and every decision about it. This crate has no I/O, clock or threads.
//!
//! The [`Scheduler`] takes the time and an [`Input`] or a command, and records each decision as an
//! [`Event`]. Its [`State`] is the fold of those events. The same code runs live, in the simulator,
//! in forecasts and in fault tests.
//!
//! The scheduler is made of parts. A part owns its own fields, borrows what it reads, and returns a
//! plan or an event. The engine commits those, and tells each part what has changed.
//!
//! Internal to remuda.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `invariant`, `text`: reports of bugs, and shared wording.
//! - `timers`: deadlines, and how to add a rule that has one.
//! - `prediction`: run times and sizes, learnt from finished jobs.
//! - `state`: the stored records, and the events that change them.
//! - `policy`: pools, classes and accounts, as decisions read them.
//! - `nodes`: heartbeats, free resources, scores, drains and GPU health.
//! - `placement`: whether tasks fit on a node, and which node is best.
//! - `queue`: the waiting jobs, and their priorities.
//! - `fair_share`: shares, quotas, and whose turn it is.
//! - `backfill`: reservations for large jobs, and what may run around them.
//! - `allocation`: resources for one job, within its quotas and around the reservations.
//! - `admission`, `preemption`, `scaling`: accepting jobs, stopping them for others, growing them.
//! - `bookings`, `lifecycle`: booked nodes, and a placed job's starts, exits and retries.
//! - `explain`: why a job waits, and when it will start.
//! - `views`: what users and agents are shown.
//! - `engine`: the `Scheduler`, which runs the parts and commits their plans.

mod admission;
mod allocation;
mod backfill;
mod bookings;
mod engine;
mod explain;
mod fair_share;
mod invariant;
mod lifecycle;
mod nodes;
mod placement;
mod policy;
mod prediction;
mod preemption;
mod queue;
mod scaling;
mod state;
#[cfg(test)]
mod tests;
mod text;
mod timers;
mod views;

pub use crate::{
    admission::{
        Rejection,
        plan::{AdmittedJob, SubmitOptions},
    },
    engine::{Scheduler, inputs::Input},
    explain::forecast::{ExpectedRun, StartForecast},
    invariant::InvariantError,
    nodes::snapshot::Load,
    placement::score::TRUSTED_ABOVE,
    policy::settings::Settings,
    state::{
        Records, State,
        apply::InconsistentEvent,
        clock_step::ClockStep,
        dependencies::Outcome,
        event::{Decision, Event, Grant, NextAction},
        given_up::FenceId,
        job::{Attempt, Job, Stop},
        usage::UsageRecord,
    },
    views::{efficiency::verdicts, jobs::Viewer},
};
