//! Submitting, listing, showing, watching and cancelling jobs.

pub(crate) mod explain;
pub(crate) mod logs;
pub(crate) mod outputs;
pub(crate) mod sessions;
pub(crate) mod submission;
pub(crate) mod updates;
pub(crate) mod validate;

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use anyhow::Context;
use axum::{
    Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use remuda_common::{
    api::{
        job_updates::CancelQuery,
        jobs::{JOBS_PER_PAGE, JobFilter, JobSummary, JobView, TaskPage, TaskView},
    },
    base::{
        error::UserError,
        ids::{JobId, UserName},
        time::Timestamp,
    },
};
use remuda_scheduler::{Attempt, Input, Job, Scheduler, verdicts};
use tokio::sync::watch;

use crate::{
    Services,
    api::{ApiError, Shared, server::access::Caller},
    history::accounting,
};

/// Why a job waits can change with no event of its own. This also shows that the stream is alive.
const REPEAT_AFTER: Duration = Duration::from_secs(2);
/// A large one changes in every round.
const ARRAY_SHOWN_EVERY: Duration = Duration::from_millis(100);

pub(crate) type JobPath = Result<Path<JobId>, PathRejection>;

/// Closes when its job next changes.
pub(crate) struct NextChange(Option<watch::Receiver<()>>);

impl NextChange {
    pub async fn arrives(self) {
        match self.0 {
            Some(mut receiver) => drop(receiver.changed().await),
            None => std::future::pending().await,
        }
    }
}

/// Describes a job, with what only the leader knows if the leader still has it.
#[derive(Clone, Copy)]
pub(crate) struct Lens<'a>(Option<(&'a Scheduler, Timestamp)>);

impl Lens<'_> {
    pub fn summary(self, job: &Job) -> JobSummary {
        self.0.map_or_else(|| job.summary(), |(scheduler, now)| scheduler.viewer(now).summary(job))
    }

    pub fn is_costly_to_copy(self) -> bool {
        self.0.is_some_and(|(scheduler, _)| scheduler.is_costly_to_copy())
    }

    fn tasks(self, job: &Job, from: u32) -> Vec<TaskView> {
        self.0.map_or_else(
            || job.tasks(from),
            |(scheduler, now)| scheduler.viewer(now).tasks(job, from),
        )
    }
}

/// The leader is asked first: a job leaves it only once history has it.
pub(crate) async fn find<T: Send + 'static>(
    services: &Services,
    id: JobId,
    describe: impl Fn(&Job, Lens<'_>) -> T + Copy + Send + 'static,
) -> Result<(T, NextChange), ApiError> {
    let now = services.clock.now();
    let live = services.leader.read(move |cluster| {
        let found =
            describe(cluster.scheduler.state().job(id)?, Lens(Some((&cluster.scheduler, now))));
        Some((found, NextChange(cluster.watch(id))))
    });
    if let Some(found) = live.await? {
        return Ok(found);
    }
    let job = services.history.job(id).await?.ok_or_else(|| {
        let hint = "`remuda jobs --finished` lists your jobs";
        ApiError(StatusCode::NOT_FOUND, UserError::new(format!("there is no job {id}")).hint(hint))
    })?;
    Ok((describe(&job, Lens(None)), NextChange(None)))
}

/// The ended attempts of some of a job's tasks, perhaps more than once each.
pub(crate) async fn ended_attempts(
    services: &Services,
    job: JobId,
    tasks: RangeInclusive<u32>,
) -> Result<Vec<Attempt>, ApiError> {
    let wanted = tasks.clone();
    let unrecorded = services.leader.read(move |cluster| {
        let attempts = cluster.scheduler.state().spent().filter_map(|spent| spent.attempt.as_ref());
        attempts
            .filter(|attempt| attempt.id.job == job && wanted.contains(&attempt.id.task))
            .cloned()
            .collect::<Vec<_>>()
    });
    let unrecorded = unrecorded.await?;
    Ok([
        services.history.with_index(move |index| accounting::attempts(index, job, tasks)).await?,
        unrecorded,
    ]
    .concat())
}

/// An array's tasks are listed only with a `page`.
pub(crate) async fn view(
    services: &Services,
    caller: &Caller,
    id: JobId,
    page: Option<u32>,
) -> Result<(JobView, NextChange), ApiError> {
    let describe = move |job: &Job, lens: Lens<'_>| {
        let tasks = if job.is_array() && page.is_none() {
            Vec::new()
        } else {
            lens.tasks(job, page.unwrap_or(0))
        };
        let to_fill_in = tasks.iter().any(|task| job.is_done_with(task.id)).then(|| job.outline());
        (
            JobView {
                summary: lens.summary(job),
                tasks,
                verdicts: Vec::new(),
                commands: Some(
                    job.accepted
                        .spec
                        .roles
                        .iter()
                        .map(|role| (role.name.clone(), role.command.clone()))
                        .collect(),
                ),
                spec: Some(job.accepted.spec.clone()),
            },
            to_fill_in,
        )
    };
    let ((mut view, to_fill_in), change) = find(services, id, describe).await?;
    if let (Some(job), [first @ last] | [first, .., last]) = (to_fill_in, &view.tasks[..]) {
        let ended = ended_attempts(services, id, first.id..=last.id).await?;
        job.fill_in(&mut view.tasks, ended.into_iter());
    }
    view.verdicts = verdicts(&view.tasks);
    if !caller.acts_for(&view.summary.user) {
        view.spec = None;
        view.commands.take_if(|_| !services.leader.policy().access.show_commands);
    }
    Ok((view, change))
}

/// A job's user, given that the caller acts for them.
pub(crate) async fn require_own(
    services: &Services,
    caller: &Caller,
    job: JobId,
    to: &str,
) -> Result<UserName, ApiError> {
    let (owner, _) = find(services, job, |job, _| job.accepted.user.name.clone()).await?;
    caller.require_owner(&owner, to).map(|()| owner)
}

/// List jobs, by id
#[utoipa::path(
    get, path = "/jobs", operation_id = "list_jobs", params(JobFilter),
    responses((status = 200, body = Vec<JobSummary>))
)]
pub(crate) async fn list(
    State(services): Shared,
    caller: Caller,
    filter: Result<Query<JobFilter>, QueryRejection>,
) -> Result<Json<Vec<JobSummary>>, ApiError> {
    let Query(JobFilter { all, finished, after, limit }) = filter?;
    let after = JobId(after.unwrap_or(0));
    let limit = limit.unwrap_or(JOBS_PER_PAGE);
    if limit > JOBS_PER_PAGE {
        return Err(UserError::new(format!("a page holds at most {JOBS_PER_PAGE} jobs")).into());
    }
    let user = (!all).then(|| caller.name().clone());
    let whose = user.clone();
    let now = services.clock.now();
    let live = services.leader.read(move |cluster| {
        let mut viewer = cluster.scheduler.viewer(now);
        let state = cluster.scheduler.state();
        let own = whose.iter().flat_map(|user| state.jobs_of(user, after));
        own.chain(state.jobs_after(after).take_while(|_| whose.is_none()))
            .filter(|job| finished || job.finish.is_none())
            .take(limit)
            .map(|job| (job.id, viewer.summary(job)))
            .collect()
    });
    let mut jobs: BTreeMap<JobId, JobSummary> = live.await?;
    if finished {
        jobs.extend(
            services.history.jobs(user, after, limit, |job| (job.id, job.summary())).await?,
        );
    }
    Ok(Json(jobs.into_values().take(limit).collect()))
}

/// Show a job
#[utoipa::path(
    get, path = "/jobs/{id}", params(("id" = u64, Path), TaskPage),
    responses((status = 200, body = JobView), (status = 404, body = UserError))
)]
pub(crate) async fn show(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    page: Result<Query<TaskPage>, QueryRejection>,
) -> Result<Json<JobView>, ApiError> {
    Ok(Json(view(&services, &caller, id?.0, Some(page?.from)).await?.0))
}

/// Watch a job
///
/// One line of JSON at once, at each change and at least every few seconds, until the job ends.
/// An array's tasks are left out.
#[utoipa::path(
    get, path = "/jobs/{id}/watch", params(("id" = u64, Path)),
    responses((status = 200, body = JobView, content_type = "application/x-ndjson"))
)]
pub(crate) async fn watch(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Response, ApiError> {
    enum Next {
        Known(Box<(JobView, NextChange)>),
        /// And no sooner than in so long.
        After(NextChange, Duration),
        End,
    }
    let id = id?.0;
    let dismissal = caller.dismissal(&services);
    let first = Next::Known(Box::new(view(&services, &caller, id, None).await?));
    let lines =
        stream::try_unfold((services, caller, first), move |(services, caller, next)| async move {
            let (job, change) = match next {
                Next::Known(known) => *known,
                Next::After(change, rest) => {
                    if !rest.is_zero() {
                        tokio::time::sleep(rest).await;
                    }
                    tokio::select! {
                        () = change.arrives() => {}
                        () = tokio::time::sleep(REPEAT_AFTER) => {}
                    }
                    view(&services, &caller, id, None).await?
                }
                Next::End => return Ok::<_, ApiError>(None),
            };
            let line = serde_json::to_string(&job).context("cannot encode a job")? + "\n";
            let rest = if job.summary.array.is_some() { ARRAY_SHOWN_EVERY } else { Duration::ZERO };
            let next =
                if job.summary.state.is_final() { Next::End } else { Next::After(change, rest) };
            Ok(Some((line, (services, caller, next))))
        });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines.take_until(dismissal)))
        .into_response())
}

/// Cancel a job
///
/// Its tasks get SIGTERM, then SIGKILL after its grace period. Cancelling again changes nothing.
#[utoipa::path(
    post, path = "/jobs/{id}/cancel", params(("id" = u64, Path), CancelQuery),
    responses(
        (status = 200, body = JobView),
        (status = 204, description = "It began after the backup that was restored, and is being stopped."),
        (status = 403, body = UserError),
    )
)]
pub(crate) async fn cancel(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    how: Result<Query<CancelQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let job = id?.0;
    let kill = how?.kill;
    let owned = require_own(&services, &caller, job, "cancel this job").await;
    if owned.is_ok() || caller.is_operator() {
        let strays =
            services.leader.change(move |cluster, _| cluster.agents.stop_strays(job)).await?;
        if strays > 0 && owned.is_err() {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
    }
    owned?;
    let by = caller.name().clone();
    services
        .leader
        .change(move |cluster, now| {
            cluster.handle(now, Input::Cancel { job, by });
            if kill {
                cluster.handle(now, Input::Kill { job });
            }
        })
        .await?;
    Ok(Json(view(&services, &caller, job, None).await?.0).into_response())
}
