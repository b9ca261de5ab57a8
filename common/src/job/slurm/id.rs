//! How Slurm names a job, or one task of an array.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::ids::JobId;

/// A task's own number ends with its index, in this many digits.
const INDEX_DIGITS: u32 = 7;

/// A job, or one task of an array. It is shown as `12` or `12_3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SlurmId {
    pub job: JobId,
    pub task: Option<u32>,
}

impl SlurmId {
    /// The value of `SLURM_JOB_ID`. Scripts name directories after it, so as in Slurm each task of an
    /// array has a number of its own.
    pub fn number(self) -> String {
        match self.task {
            Some(index) => format!("{}{index:0digits$}", self.job, digits = INDEX_DIGITS as usize),
            None => self.job.to_string(),
        }
    }

    /// The task whose [`Self::number`] this would be. A job that has that very id comes first.
    pub fn of_task_number(number: JobId) -> Option<Self> {
        let base = 10u64.pow(INDEX_DIGITS);
        let task = Some((number.0 % base) as u32);
        (number.0 >= base).then_some(Self { job: JobId(number.0 / base), task })
    }
}

impl fmt::Display for SlurmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.task {
            Some(index) => write!(f, "{}_{index}", self.job),
            None => self.job.fmt(f),
        }
    }
}
