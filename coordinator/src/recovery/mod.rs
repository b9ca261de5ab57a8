//! Ways back from a loss: `backup` saves and restores a whole cluster, and `repair` goes on from a
//! damaged journal.

pub mod backup;
pub mod repair;
