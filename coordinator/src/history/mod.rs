//! What has finished: jobs, attempts and bookings, and the audit log.
//!
//! Finished work is copied, in order, from the leader to a stream, and SQLite indexes that stream
//! on each head. An index that is deleted is built again from what the stream still has.
//!
//! - `archive`: [`History`], which moves finished work out of the leader and answers queries.
//! - `entry`: what the stream holds. `index`: the SQLite file, and how entries get into it.
//! - `search`, `accounting`, `artifact_records`: the index's tables for job names, usage and files.
//! - `slurm`: the queries of Slurm's commands.
//! - `totals`: sums of usage, which have a stream of their own and outlive the jobs.
//! - `retention`: the task that stores those sums, and prunes the index.
//! - `audit`, `audit_query`: the audit log, which has streams of its own and shares the index.

pub(crate) mod accounting;
mod archive;
pub(crate) mod artifact_records;
pub(crate) mod audit;
pub(crate) mod audit_query;
mod entry;
mod index;
mod retention;
pub(crate) mod search;
mod slurm;
mod totals;

pub(crate) use self::{archive::History, index::index_file};
