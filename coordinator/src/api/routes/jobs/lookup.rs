//! Finds a job with the leader or in history, for the handlers of every route about one job.

use std::{ops::RangeInclusive, sync::Arc};

use remuda_common::{
    api::jobs::{JobSummary, JobView, TaskView},
    base::{
        error::UserError,
        ids::{JobId, UserName},
        time::Timestamp,
    },
    job::spec::Accepted,
};
use remuda_scheduler::{Attempt, Job, Scheduler, verdicts};

use crate::{
    api::{ApiError, Services, server::access::Caller},
    auth::variables::{self, Variables},
    leader::JobChange,
};

/// Describes a job, with what only the scheduler knows if the leader still has the job.
#[derive(Clone, Copy)]
pub(crate) enum JobRenderer<'a> {
    Live { scheduler: &'a Scheduler, now: Timestamp },
    FromHistory,
}

impl JobRenderer<'_> {
    pub fn summary(self, job: &Job) -> JobSummary {
        match self {
            Self::Live { scheduler, now } => scheduler.viewer(now).summary(job),
            Self::FromHistory => job.summary(),
        }
    }

    fn tasks(self, job: &Job, from: u32) -> Vec<TaskView> {
        match self {
            Self::Live { scheduler, now } => scheduler.viewer(now).tasks(job, from),
            Self::FromHistory => job.tasks(from),
        }
    }

    /// Whether the scheduler is too large to copy for each forecast.
    pub fn is_costly_to_copy(self) -> bool {
        matches!(self, Self::Live { scheduler, .. } if scheduler.is_costly_to_copy())
    }
}

/// Runs `describe` on a job, and also returns a notice of the job's next change.
pub(crate) async fn find_and_watch<T: Send + 'static>(
    services: &Services,
    id: JobId,
    describe: impl Fn(&Job, JobRenderer<'_>) -> T + Copy + Send + 'static,
) -> Result<(T, JobChange), ApiError> {
    let now = services.clock.now();
    // The leader is asked first, because a job leaves the leader only once history has it.
    let live = services.leader.watch_job(id, move |cluster, job| {
        describe(job, JobRenderer::Live { scheduler: cluster.scheduler(), now })
    });
    if let Some(found) = live.await? {
        return Ok(found);
    }
    let Some(job) = services.history.job(id).await? else {
        let error = UserError::new(format!("there is no job {id}"));
        return Err(ApiError::not_found(error.hint("`remuda jobs --finished` lists your jobs")));
    };
    Ok((describe(&job, JobRenderer::FromHistory), JobChange::NEVER))
}

/// Runs `describe` on a job.
pub(crate) async fn find<T: Send + 'static>(
    services: &Services,
    id: JobId,
    describe: impl Fn(&Job, JobRenderer<'_>) -> T + Copy + Send + 'static,
) -> Result<T, ApiError> {
    let (description, _) = find_and_watch(services, id, describe).await?;
    Ok(description)
}

/// A job's user and spec.
pub(crate) async fn accepted_job(
    services: &Services,
    id: JobId,
) -> Result<Arc<Accepted>, ApiError> {
    find(services, id, |job, _| job.accepted.clone()).await
}

/// Checks that the caller may act for a job's user, and returns that user.
pub(crate) async fn require_own(
    services: &Services,
    caller: &Caller,
    job: JobId,
    action: &str,
) -> Result<UserName, ApiError> {
    let owner = find(services, job, |job, _| job.accepted.user.name.clone()).await?;
    caller.require_job_owner(job, &owner, action)?;
    Ok(owner)
}

/// The ended attempts of some of a job's tasks. An attempt that is on its way to history may be
/// listed twice.
pub(crate) async fn ended_attempts(
    services: &Services,
    job: JobId,
    tasks: RangeInclusive<u32>,
) -> Result<Vec<Attempt>, ApiError> {
    let wanted = tasks.clone();
    let with_leader = services.leader.read(move |cluster| {
        let records = cluster.scheduler().state().spent();
        records
            .filter_map(|record| record.attempt.as_ref())
            .filter(|attempt| attempt.id.job == job && wanted.contains(&attempt.id.task))
            .cloned()
            .collect::<Vec<_>>()
    });
    let with_leader = with_leader.await?;
    let mut attempts = services.history.attempts(job, tasks).await?;
    attempts.extend(with_leader);
    Ok(attempts)
}

/// A job as the caller may see it, and a notice of its next change. An array's tasks are listed
/// only with `first_task`.
pub(crate) async fn view_and_watch(
    services: &Services,
    caller: &Caller,
    id: JobId,
    first_task: Option<u32>,
) -> Result<(JobView, JobChange), ApiError> {
    let describe = move |job: &Job, renderer: JobRenderer<'_>| {
        let tasks = match first_task {
            None if job.is_array() => Vec::new(),
            _ => renderer.tasks(job, first_task.unwrap_or(0)),
        };
        // A job drops the attempts of tasks that it is done with, so those are looked up below.
        let lacks_attempts = tasks.iter().any(|task| job.is_done_with(task.id));
        let outline = lacks_attempts.then(|| job.outline());
        let spec = &job.accepted.spec;
        let commands = spec.roles.iter().map(|role| (role.name.clone(), role.command.clone()));
        let view = JobView {
            summary: renderer.summary(job),
            tasks,
            verdicts: Vec::new(),
            commands: Some(commands.collect()),
            spec: Some(spec.clone()),
        };
        (view, outline, job.accepted.clone())
    };
    let ((mut view, outline, accepted), change) = find_and_watch(services, id, describe).await?;
    if let Some(outline) = outline
        && let Some(first) = view.tasks.first()
        && let Some(last) = view.tasks.last()
    {
        let ended = ended_attempts(services, id, first.id..=last.id).await?;
        outline.fill_in(&mut view.tasks, ended.into_iter());
    }
    view.verdicts = verdicts(&view.tasks);
    if !caller.acts_for_job(id, &view.summary.user) {
        view.spec = None;
        if !services.leader.policy().access.show_commands {
            view.commands = None;
        }
    }
    if let Some(spec) = &mut view.spec
        && variables::states_any(spec)
        && let Some(variables) = Variables::of(&services.vault, &accepted)
    {
        variables.fill(spec);
    }
    Ok((view, change))
}

/// A job as the caller may see it, without the tasks of an array.
pub(crate) async fn view(
    services: &Services,
    caller: &Caller,
    id: JobId,
) -> Result<JobView, ApiError> {
    let (view, _) = view_and_watch(services, caller, id, None).await?;
    Ok(view)
}
