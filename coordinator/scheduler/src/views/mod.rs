//! What people, programs and agents are shown of jobs, nodes, pools and classes. These functions
//! only read.

pub(crate) mod assignments;
pub(crate) mod classes;
pub(crate) mod efficiency;
mod job_records;
pub(crate) mod jobs;
pub(crate) mod nodes;
pub(crate) mod pools;
mod slurm;
pub(crate) mod totals;
