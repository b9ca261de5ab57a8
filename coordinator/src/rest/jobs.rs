//! Submitting, listing, showing, watching and cancelling jobs.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use anyhow::Context;
use axum::{
    Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::stream;
use remuda_common::{
    api::{JOBS_PER_PAGE, JobFilter, JobSummary, JobView, Plan, Submission, Submitted, TaskPage},
    ids::JobId,
    limits,
    mistake::Mistake,
    spec::Accepted,
    units::Bytes,
};
use remuda_scheduler::{Attempt, Input, Job};
use tokio::sync::watch;

use super::{ApiError, Shared, access::Caller, cluster::require_disk_space};
use crate::{Services, cluster::Ticket, intake::Intake, spending};

/// Why a job waits can change with no event of its own. This also shows that the stream is alive.
const REPEAT_AFTER: Duration = Duration::from_secs(2);

pub(super) type JobPath = Result<Path<JobId>, PathRejection>;

/// Closes when its job next changes.
pub(super) struct NextChange(Option<watch::Receiver<()>>);

impl NextChange {
    pub async fn arrives(self) {
        match self.0 {
            Some(mut receiver) => drop(receiver.changed().await),
            None => std::future::pending().await,
        }
    }
}

/// Sums up a job, with what only the leader knows if the leader still has it.
pub(super) type Summarise<'a> = &'a dyn Fn(&Job) -> JobSummary;

/// The leader is asked first: a job leaves it only once history has it.
pub(super) async fn find<T: Send + 'static>(
    services: &Services,
    id: JobId,
    describe: impl Fn(&Job, Summarise<'_>) -> T + Copy + Send + 'static,
) -> Result<(T, NextChange), ApiError> {
    let now = services.clock.now();
    let live = services.leader.read(move |cluster| {
        let found = describe(cluster.scheduler.state().job(id)?, &|job| {
            cluster.scheduler.viewer(now).summary(job)
        });
        Some((found, NextChange(cluster.watch(id))))
    });
    if let Some(found) = live.await? {
        return Ok(found);
    }
    let job = services.history.job(id).await?.ok_or_else(|| {
        let hint = "`remuda jobs --finished` lists your jobs";
        ApiError(StatusCode::NOT_FOUND, Mistake::new(format!("there is no job {id}")).hint(hint))
    })?;
    Ok((describe(&job, &Job::summary), NextChange(None)))
}

/// The ended attempts of some of a job's tasks, perhaps more than once each.
pub(super) async fn ended_attempts(
    services: &Services,
    job: JobId,
    tasks: RangeInclusive<u32>,
) -> Result<Vec<Attempt>, ApiError> {
    let wanted = tasks.clone();
    let unrecorded = services.leader.read(move |cluster| {
        let attempts = cluster.scheduler.state().spent().filter_map(|spent| spent.attempt.as_ref());
        Vec::from_iter(
            attempts
                .filter(|attempt| attempt.id.job == job && wanted.contains(&attempt.id.task))
                .cloned(),
        )
    });
    let unrecorded = unrecorded.await?;
    Ok([
        services.history.with_index(move |index| spending::attempts(index, job, tasks)).await?,
        unrecorded,
    ]
    .concat())
}

/// An array's tasks are listed only with a `page`.
async fn view(
    services: &Services,
    caller: &Caller,
    id: JobId,
    page: Option<u32>,
) -> Result<(JobView, NextChange), ApiError> {
    let describe = move |job: &Job, summary: Summarise<'_>| {
        let tasks = if job.is_array() && page.is_none() {
            Vec::new()
        } else {
            job.tasks(page.unwrap_or(0))
        };
        let to_fill_in = tasks.iter().any(|task| job.is_done_with(task.id)).then(|| job.outline());
        (
            JobView { summary: summary(job), tasks, spec: Some(job.accepted.spec.clone()) },
            to_fill_in,
        )
    };
    let ((mut view, to_fill_in), change) = find(services, id, describe).await?;
    if let (Some(job), [first @ last] | [first, .., last]) = (to_fill_in, &view.tasks[..]) {
        let ended = ended_attempts(services, id, first.id..=last.id).await?;
        job.fill_in(&mut view.tasks, ended.into_iter());
    }
    view.spec.take_if(|_| !caller.acts_for(&view.summary.user));
    Ok((view, change))
}

async fn accept(
    services: &Services,
    caller: Caller,
    submission: Submission,
) -> Result<(Accepted, Vec<String>), ApiError> {
    let config = &services.config;
    let from_cluster_machine =
        match submission.origin.as_ref().map(|origin| origin.hostname.clone()) {
            None => false,
            Some(host)
                if gethostname::gethostname() == *host || config.login_hosts.contains(&host) =>
            {
                true
            }
            Some(host) => {
                services.leader.read(move |c| c.scheduler.state().has_hostname(&host)).await?
            }
        };
    let largest = limits::JOB.min(Bytes::of(services.bus.record_room()).share(4, 5));
    Ok(Intake { config, from_cluster_machine, largest }.accept(caller.0.identity, submission)?)
}

/// Submit a job
///
/// It is on disk when the answer comes. Repeating a request with its key makes no second job.
#[utoipa::path(
    post, path = "/jobs", request_body = Submission,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses(
        (status = 200, body = Submitted),
        (status = 400, body = Mistake),
        (status = 503, body = Mistake, description = "The outcome is unknown. Repeat the request."),
    )
)]
pub(super) async fn submit(
    State(services): Shared,
    caller: Caller,
    headers: HeaderMap,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Submitted>, ApiError> {
    let Json(submission) = body?;
    let key =
        headers.get("idempotency-key").map(|key| String::from_utf8_lossy(key.as_bytes()).parse());
    let checksum =
        crc32fast::hash(&serde_json::to_vec(&submission.job).context("cannot encode a job")?);
    let (key, wait_for_nodes) =
        (key.transpose()?.map(|key| (key, checksum)), submission.wait_for_nodes);
    let (accepted, mut notes) = accept(&services, caller, submission).await?;
    require_disk_space(&services).await?;
    let ticket = Ticket { accepted, wait_for_nodes, key };
    let (id, more_notes) =
        services.leader.change(|cluster, now| cluster.submit(now, ticket)).await??;
    notes.extend(more_notes);
    Ok(Json(Submitted { id, notes }))
}

/// Show how a job would be understood, and submit nothing
#[utoipa::path(
    post, path = "/jobs/plan", request_body = Submission,
    responses((status = 200, body = Plan), (status = 400, body = Mistake))
)]
pub(super) async fn plan(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Plan>, ApiError> {
    let Json(submission) = body?;
    let wait_for_nodes = submission.wait_for_nodes;
    let ((mut accepted, mut notes), now) =
        (accept(&services, caller, submission).await?, services.clock.now());
    let plan = services.leader.read(move |cluster| {
        cluster.scheduler.apply_terms(&mut accepted)?;
        cluster.scheduler.admit(&accepted.spec, wait_for_nodes)?;
        notes.extend(cluster.scheduler.notes(now, &accepted));
        let Accepted { user, spec, inherited_env } = accepted;
        let (mut job, mut sized_for) = (spec.clone(), None);
        for (position, role) in job.roles.iter_mut().enumerate() {
            if role.cpus.zip(role.memory).is_none()
                && let Some((node, cpus, memory)) =
                    cluster.scheduler.likely_size(now, &spec, position)
            {
                (sized_for, role.cpus, role.memory) = (Some(node), Some(cpus), Some(memory));
            }
        }
        let inherited_env = inherited_env.into_keys().collect();
        Ok::<_, Mistake>(Plan { job, user: user.name, sized_for, inherited_env, notes })
    });
    Ok(Json(plan.await??))
}

/// List jobs, by id
#[utoipa::path(
    get, path = "/jobs", operation_id = "list_jobs", params(JobFilter),
    responses((status = 200, body = Vec<JobSummary>))
)]
pub(super) async fn list(
    State(services): Shared,
    caller: Caller,
    filter: Result<Query<JobFilter>, QueryRejection>,
) -> Result<Json<Vec<JobSummary>>, ApiError> {
    let Query(JobFilter { all, finished, after, limit }) = filter?;
    let (after, limit) = (JobId(after.unwrap_or(0)), limit.unwrap_or(JOBS_PER_PAGE));
    if limit > JOBS_PER_PAGE {
        return Err(Mistake::new(format!("a page holds at most {JOBS_PER_PAGE} jobs")).into());
    }
    let user = (!all).then(|| caller.name().clone());
    let (whose, now) = (user.clone(), services.clock.now());
    let live = services.leader.read(move |cluster| {
        let mut viewer = cluster.scheduler.viewer(now);
        (cluster.scheduler.state().jobs_after(after))
            .filter(|job| whose.as_ref().is_none_or(|user| job.accepted.user.name == *user))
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
    responses((status = 200, body = JobView), (status = 404, body = Mistake))
)]
pub(super) async fn show(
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
pub(super) async fn watch(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Response, ApiError> {
    enum Next {
        Known(Box<(JobView, NextChange)>),
        After(NextChange),
        End,
    }
    let id = id?.0;
    let first = Next::Known(Box::new(view(&services, &caller, id, None).await?));
    let lines =
        stream::try_unfold((services, caller, first), move |(services, caller, next)| async move {
            let (job, change) = match next {
                Next::Known(known) => *known,
                Next::After(change) => {
                    tokio::select! {
                        () = change.arrives() => {}
                        () = tokio::time::sleep(REPEAT_AFTER) => {}
                    }
                    view(&services, &caller, id, None).await?
                }
                Next::End => return Ok::<_, ApiError>(None),
            };
            let line = serde_json::to_string(&job).context("cannot encode a job")? + "\n";
            let next = if job.summary.state.is_final() { Next::End } else { Next::After(change) };
            Ok(Some((line, (services, caller, next))))
        });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Cancelling {
    /// SIGKILL at once, even if its grace period has begun.
    #[serde(default)]
    kill: bool,
}

/// Cancel a job
///
/// Its tasks get SIGTERM, then SIGKILL after its grace period. Cancelling again changes nothing.
#[utoipa::path(
    post, path = "/jobs/{id}/cancel", params(("id" = u64, Path), Cancelling),
    responses((status = 200, body = JobView), (status = 403, body = Mistake))
)]
pub(super) async fn cancel(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    how: Result<Query<Cancelling>, QueryRejection>,
) -> Result<Json<JobView>, ApiError> {
    let (job, kill) = (id?.0, how?.kill);
    let (owner, _) = find(&services, job, |job, _| job.accepted.user.name.clone()).await?;
    caller.require_owner(&owner, "cancel this job")?;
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
    Ok(Json(view(&services, &caller, job, None).await?.0))
}
