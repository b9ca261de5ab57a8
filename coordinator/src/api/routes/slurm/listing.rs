//! Lists jobs for `squeue`, `sacct` and `scontrol`, from the leader and from history.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Context;
use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use remuda_common::{
    api::{
        jobs::JOBS_PER_PAGE,
        slurm::{JobListing, JobQuery, MAX_ROWS, Reason, Row, SlurmJob, Tasks},
    },
    base::{
        error::{ErrorCode, UserError},
        ids::JobId,
        time::Timestamp,
    },
    job::slurm::SlurmId,
};
use remuda_scheduler::Job;
use tokio::task::spawn_blocking;

use crate::{
    api::{ApiError, Services, Shared, server::access::Caller},
    leader::Cluster,
};

/// The most jobs that one listing reads from history, which nothing else can use meanwhile.
const MAX_FINISHED_JOBS: usize = 100_000;

/// A query, in the form in which jobs are checked against it.
struct Selection {
    query: JobQuery,
    /// For each job that is named, the lowest and the highest task that is wanted.
    named: BTreeMap<JobId, (u32, u32)>,
    names: BTreeSet<String>,
    /// No earlier job is selected. Those under the caller's name were an earlier user's.
    first_job: JobId,
}

/// A job that was selected.
struct Found {
    job: SlurmJob,
    is_array: bool,
}

const ALL_TASKS: (u32, u32) = (0, u32::MAX);

impl Selection {
    fn new(mut query: JobQuery, caller: &Caller) -> Self {
        let mut first_job = JobId::NONE;
        if query.only_own {
            let excludes_caller = !query.users.is_empty() && !query.users.contains(caller.name());
            first_job = if excludes_caller { JobId(u64::MAX) } else { caller.tenure.first_job };
            query.users = vec![caller.name().clone()];
        }
        query.users.sort();
        let mut named = BTreeMap::new();
        for id in &query.ids {
            let (first, last) = id.task.map_or(ALL_TASKS, |task| (task, task));
            let range = named.entry(id.job).or_insert((first, last));
            *range = (range.0.min(first), range.1.max(last));
        }
        Self { names: query.names.iter().cloned().collect(), query, named, first_job }
    }

    fn has_ended_in_time(&self, at: Timestamp) -> bool {
        self.query.ended_since.is_some_and(|since| at >= since)
    }

    fn selects(&self, job: &Job) -> bool {
        let users = &self.query.users;
        job.id >= self.first_job
            && job.finish.as_ref().is_none_or(|finish| self.has_ended_in_time(finish.at))
            && (users.is_empty() || users.binary_search(&job.accepted.user.name).is_ok())
            && (self.names.is_empty() || self.names.contains(&job.accepted.spec.name))
    }
}

/// The selected ones among the leader's next jobs, and the job to go on after if there may be more.
fn page_of_leader(
    cluster: &Cluster,
    now: Timestamp,
    selection: &Selection,
    after: JobId,
) -> (BTreeMap<JobId, Found>, Option<JobId>) {
    let state = cluster.scheduler().state();
    let ids: Vec<JobId> = if selection.named.is_empty() {
        state.jobs_after(after).map(|job| job.id).take(JOBS_PER_PAGE).collect()
    } else {
        selection.named.keys().copied().filter(|id| *id > after).take(JOBS_PER_PAGE).collect()
    };
    let last = ids.get(JOBS_PER_PAGE - 1).copied();

    let mut viewer = cluster.scheduler().viewer(now);
    let mut page = BTreeMap::new();
    for job in ids.into_iter().filter_map(|id| state.job(id)).filter(|job| selection.selects(job)) {
        let described = viewer.in_slurm_terms(job, selection.query.with_details);
        page.insert(job.id, Found { job: described, is_array: job.is_array() });
    }
    // These attempts are on their way to history.
    for record in state.spent() {
        if let Some(attempt) = &record.attempt
            && let Some(Found { job, is_array: true }) = page.get_mut(&attempt.id.job)
        {
            job.rows.extend(attempt.final_slurm_row(record.until));
        }
    }
    (page, last)
}

fn too_many() -> ApiError {
    let message =
        format!("a listing has at most {MAX_FINISHED_JOBS} finished jobs, and {MAX_ROWS} rows");
    let error = UserError::new(message).code(ErrorCode::TooLarge);
    error.hint("ask for a shorter time, or name jobs or users").into()
}

/// The leader is asked first, because a job or an attempt leaves the leader only once history has it.
async fn find(
    services: &Services,
    now: Timestamp,
    selection: &Arc<Selection>,
) -> Result<BTreeMap<JobId, Found>, ApiError> {
    let mut found = BTreeMap::new();
    let mut next = Some(JobId::NONE);
    while let Some(after) = next {
        let selection = selection.clone();
        let page =
            services.leader.read(move |cluster| page_of_leader(cluster, now, &selection, after));
        let (jobs, last) = page.await?;
        found.extend(jobs);
        next = last;
    }
    let Some(since) = selection.query.ended_since else { return Ok(found) };

    let policy = services.leader.policy();
    let wanted = selection.clone();
    let describe = move |job: &Job| {
        wanted.selects(job).then(|| Found {
            job: job.in_slurm_terms(&policy, Reason::None, wanted.query.with_details),
            is_array: job.is_array(),
        })
    };
    let query = selection.query.clone();
    let ended = services.history.ended_jobs(query, since, MAX_FINISHED_JOBS + 1, describe).await?;
    if ended.len() > MAX_FINISHED_JOBS {
        return Err(too_many());
    }
    for ended in ended.into_iter().flatten() {
        found.entry(ended.job.id).or_insert(ended);
    }

    let mut room = MAX_ROWS;
    for Found { job, .. } in found.values_mut().filter(|found| found.is_array) {
        let tasks = selection.named.get(&job.id).copied().unwrap_or(ALL_TASKS);
        let rows = services.history.ended_tasks(job.id, tasks, since, room + 1).await?;
        room = room.checked_sub(rows.len()).ok_or_else(too_many)?;
        job.rows.extend(rows);
    }
    Ok(found)
}

/// Leaves one row for each task, in order. A task that has changed between two reads keeps its earlier row.
fn sort_rows(rows: &mut Vec<Row>) {
    let mut seen = BTreeSet::new();
    rows.retain(|row| match &row.tasks {
        Tasks::One(task) => seen.insert(*task),
        Tasks::Whole | Tasks::Several(_) => true,
    });
    let unbegun = rows.iter().find_map(|row| match &row.tasks {
        Tasks::Several(tasks) => Some(tasks.clone()),
        Tasks::Whole | Tasks::One(_) => None,
    });
    let first_task = |row: &Row| match &row.tasks {
        Tasks::Whole => 0,
        Tasks::One(task) => *task,
        Tasks::Several(tasks) => tasks.bounds().0,
    };
    if let Some(unbegun) = unbegun {
        rows.retain(|row| !matches!(row.tasks, Tasks::One(task) if unbegun.contains(task)));
    }
    rows.sort_by_key(first_task);
}

/// Turns each number that is no job's id, but that of an array's task, into that task.
async fn resolve_task_numbers(services: &Services, ids: &mut [SlurmId]) -> Result<(), ApiError> {
    for id in ids.iter_mut().filter(|id| id.task.is_none()) {
        let number = id.job;
        let Some(task) = SlurmId::of_task_number(number) else { continue };
        let is_live =
            services.leader.read(move |cluster| cluster.scheduler().state().job(number).is_some());
        if !is_live.await? && services.history.job(number).await?.is_none() {
            *id = task;
        }
    }
    Ok(())
}

pub(crate) async fn list(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<JobQuery>, JsonRejection>,
) -> Result<Response, ApiError> {
    let Json(mut query) = body?;
    resolve_task_numbers(&services, &mut query.ids).await?;
    let accounts = services.leader.accounts();
    let mut unknown_users = query.users.clone();
    unknown_users.retain(|user| accounts.user(user).is_none());
    let now = services.clock.now();
    let selection = Arc::new(Selection::new(query, &caller));
    let found = find(&services, now, &selection).await?;

    let encode = move || {
        let mut jobs: Vec<_> = found.into_values().map(|found| found.job).collect();
        for job in &mut jobs {
            if !caller.acts_for_job(job.id, &job.user) {
                job.details = None;
            }
            sort_rows(&mut job.rows);
            job.rows.retain(|row| {
                row.end.as_ref().is_none_or(|end| selection.has_ended_in_time(end.at))
            });
            for end in job.rows.iter_mut().filter_map(|row| row.end.as_mut()) {
                let user = end.cancelled_by.as_ref().and_then(|name| accounts.user(name));
                end.cancelled_by_uid = user.map(|user| user.identity.uid);
            }
        }
        serde_json::to_vec(&JobListing {
            now,
            jobs,
            ids: selection.query.ids.clone(),
            unknown_users,
        })
    };
    // A long queue takes too long to encode for the async runtime.
    let json =
        spawn_blocking(encode).await.context("cannot list jobs")?.context("cannot encode jobs")?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}
