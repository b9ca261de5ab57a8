//! What REST takes and gives, which is also what `--json` prints.

pub mod audit;
pub mod booking;
pub mod explanation;
pub mod fit_error;
pub mod job_updates;
pub mod jobs;
pub mod logs;
pub mod monitoring;
pub mod nodes;
pub mod pending_reason;
pub mod policy_reason;
pub mod portal;
pub mod prediction;
pub mod shares;
pub mod status;
pub mod store;
pub mod submission;
pub mod usage_table;
