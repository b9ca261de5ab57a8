//! The requests and responses of the REST API. `--json` prints the same responses.
//!
//! There is one file for each resource. `explanation`, `pending_reason`, `fit_error` and
//! `policy_reason` say why a job waits, and `usage_table` formats usage for the CLI and the portal.
//!
//! A doc comment on a `ToSchema` or `IntoParams` type is published in the OpenAPI document, so
//! write it for a user of the API.

pub mod audit;
pub mod booking;
pub mod explanation;
pub mod fit_error;
pub mod job_updates;
pub mod jobs;
pub mod keys;
pub mod logs;
pub mod monitoring;
pub mod nodes;
pub mod pending_reason;
pub mod policy_reason;
pub mod portal;
pub mod prediction;
pub mod review;
pub mod shares;
pub mod slurm;
pub mod status;
pub mod store;
pub mod submission;
pub mod usage_table;
