//! The leader: the one task that owns the cluster's state, and the handle that other tasks use.
//!
//! - `main_loop`: the task. Each round applies requests, schedules, writes the journal, and only
//!   then answers callers and agents.
//! - `state`: [`Cluster`], everything that the leader knows. Only this directory can change it.
//! - `handle`: [`Handle`], which carries requests to the task. [`Handle::read`] runs a read-only query.
//! - `durable`: the state as the journal has it, which answers users while a write is stuck.
//! - `commands`: one named method of [`Handle`] for each change, with the rules of that change.
//! - `agent_sessions`, `announcer`, `date_witnesses`, `queue_size` and `time_series`: parts of the state.
//!
//! To add a change, add a method under `commands`. If the change is not the scheduler's, also add a
//! variant to the journal's `Change`.

mod agent_sessions;
mod announcer;
mod commands;
mod date_witnesses;
mod durable;
mod handle;
mod main_loop;
mod queue_size;
mod state;
mod time_series;

pub(crate) use self::{
    commands::{AccountCheck, CommandError, PolicyChange, UserChange, nothing_to_review},
    handle::{Handle, JobChange},
    main_loop::{Leader, Outputs},
    queue_size::stored_size,
    state::{Cluster, SubmitRequest},
    time_series::{AttemptPoints, UsageHistory},
};
