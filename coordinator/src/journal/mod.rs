//! The durable record of every decision. The cluster's state is the fold of this record.
//!
//! - `record`: the changes that a record holds. `registry`: the state that is not the scheduler's.
//! - `idempotency`: the part of the registry that recognises a repeated submission.
//! - `writer`: appends records. `replica`: reads them, and folds them into a state.
//! - `snapshots`: saved states, behind which the journal is trimmed.
//! - `append_log`: the storage under both. `jetstream` implements it, as does the fault simulation.
//! - `envelope`: the format version and the checksum around each stored record.
//! - `high_water_mark`: detects a journal that has been set back.
//! - `error`: [`JournalError`], which says whether to retry, give way or stop.

pub(crate) mod append_log;
pub(crate) mod envelope;
mod error;
pub(crate) mod high_water_mark;
mod idempotency;
pub(crate) mod jetstream;
pub(crate) mod record;
pub(crate) mod registry;
pub(crate) mod replica;
pub(crate) mod snapshots;
pub(crate) mod writer;

pub(crate) use self::error::JournalError;
