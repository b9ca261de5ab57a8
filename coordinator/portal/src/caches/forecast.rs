//! When each unfinished job is expected to start and to end.

use std::collections::BTreeMap;

use anyhow::Context;
use remuda_common::{
    base::ids::{JobId, UserName},
    job::state::JobState,
};
use remuda_coordinator::portal_backend::{Backend, ExpectedRun, run_at_low_priority};

use crate::rest::ApiResult;

/// The forecast covers this many waiting jobs, the oldest first.
pub const MAX_WAITING_JOBS: usize = 2000;

pub struct Forecast {
    /// Sorted by start. Jobs with no expected start come last.
    jobs: Vec<ExpectedRun>,
    /// Each user's positions in `jobs`.
    by_user: BTreeMap<UserName, Vec<usize>>,
    /// Each job's position in `jobs`.
    by_id: BTreeMap<JobId, usize>,
}

impl Forecast {
    pub async fn load(backend: Backend) -> ApiResult<Self> {
        let jobs = backend.forecast(MAX_WAITING_JOBS).await?;
        Ok(run_at_low_priority(move || Self::new(jobs)).await.context("the forecast failed")?)
    }

    fn new(mut jobs: Vec<ExpectedRun>) -> Self {
        jobs.sort_by_key(|job| (job.start.is_none(), job.start));
        let mut by_user = BTreeMap::<UserName, Vec<usize>>::new();
        let mut by_id = BTreeMap::new();
        for (position, job) in jobs.iter().enumerate() {
            by_user.entry(job.summary.user.clone()).or_default().push(position);
            by_id.insert(job.summary.id, position);
        }
        Self { jobs, by_user, by_id }
    }

    /// One user's jobs, or with `None` everyone's, sorted by start.
    pub fn jobs_of(&self, user: Option<&UserName>) -> Vec<&ExpectedRun> {
        let Some(user) = user else { return self.jobs.iter().collect() };
        let positions = self.by_user.get(user).into_iter().flatten();
        positions.map(|position| &self.jobs[*position]).collect()
    }

    /// Why a job was waiting when the forecast was made.
    pub fn pending_reason(&self, job: JobId) -> Option<String> {
        let position = *self.by_id.get(&job)?;
        let summary = &self.jobs[position].summary;
        if summary.state == JobState::Pending { summary.reason.clone() } else { None }
    }
}
