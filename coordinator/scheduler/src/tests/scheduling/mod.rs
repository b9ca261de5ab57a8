//! Scenarios of which job starts, when and where.

mod bookings;
mod classes;
mod explain;
mod fair_share;
mod gangs;
mod placement;
mod preemption;
mod queue;
mod sizes;
