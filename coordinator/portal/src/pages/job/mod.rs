//! The page of one job, and the actions on it. The larger cards have modules of their own.

pub mod log;
mod log_search;
mod tasks;
mod usage;
pub mod wait;

use std::time::Duration;

use axum::{
    Extension,
    extract::{Path, rejection::PathRejection},
    http::{HeaderMap, header::HOST},
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::{
        job_updates::{CancelQuery, RetryRequest},
        jobs::{JobSummary, JobView, TaskPage, TaskView},
        monitoring::{EventFilter, LoggedEvent},
        portal::TaskQuery,
    },
    auth::users::AccessRole,
    base::{error::UserError, ids::JobId, text::counted, time::Timestamp},
    job::{
        bundle::TaskOutputs,
        spec::{JobSpec, spec_fields},
        state::JobState,
    },
};

use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{
            self, JobNames, card, empty_state, facts, figures, gauge, job_state, node_links,
            user_link,
        },
        form::WHOLE_FORM,
        format::{self, or_dash},
        table::{Column, row, table},
    },
};

const MAX_EVENTS_SHOWN: usize = 20;
const MAX_OUTPUTS_SHOWN: usize = 100;
const OUTPUT_COLUMNS: &[Column] =
    &[Column::text("Task"), Column::number("Size"), Column::text("As a tar archive")];

type JobPath = Result<Path<JobId>, PathRejection>;

fn action_buttons(job: &JobSummary, spec: &JobSpec) -> Markup {
    let may_have_failed_tasks = job.array.is_some() && job.state != JobState::Succeeded;
    html! {
        form.actions method="post" action={ "/jobs/" (job.id) } {
            @if !spec.shell { a.button href={ "/submit?clone=" (job.id) } { "Clone" } }
            @if job.state.is_final() {
                @if may_have_failed_tasks { button #retry-failed name="do" value="retry-failed" { "Retry failed tasks" } }
                @if !spec.shell { button.primary #retry name="do" value="retry" { "Retry" } }
            } @else {
                @if job.held_by.is_some() { button #release name="do" value="release" { "Release" } }
                @else if job.state == JobState::Pending { button #hold name="do" value="hold" { "Hold" } }
                button.danger #cancel name="do" value="cancel"
                    data-confirm={ "Cancel job " (job.id) " of " (job.user) "?" } { "Cancel" }
            }
        }
    }
}

fn summary_card(job: &JobSummary, now: Timestamp) -> Markup {
    let mut items = vec![
        ("User", user_link(&job.user)),
        ("Class", html! { (job.class) }),
        ("GPUs", html! { (or_dash(job.gpu_count)) }),
        ("Nodes", node_links(&job.nodes, 3)),
        ("Submitted", format::relative(job.submitted_at, now)),
        ("Ran for", html! { (or_dash(job.run_time(now).map(format::roughly))) }),
    ];
    if let Some(finished_at) = job.finished_at {
        items.push(("Finished", format::relative(finished_at, now)));
    }
    if let Some(code) = job.exit_code {
        items.push(("Exit code", html! { (code) }));
    }
    if job.preemptions > 0 {
        items.push(("Preemptions", html! { (job.preemptions) }));
    }
    if job.retries > 0 {
        items.push(("Retries", html! { (job.retries) }));
    }
    html! {
        section.card #summary {
            p.status {
                span #state { (job_state(job.state)) }
                @if let Some(reason) = &job.reason { " " (format::prose(reason)) }
            }
            (figures(items))
            @if let Some(array) = job.array {
                @let done = array.succeeded + array.failed;
                @let label = format!("{done} of {} done", counted(array.tasks, "task"));
                p { (gauge(done.into(), array.tasks.into(), label)) }
            }
        }
    }
}

fn output_row(job: JobId, outputs: &TaskOutputs) -> Vec<Markup> {
    let name =
        outputs.folder.clone().unwrap_or_else(|| format!("{}.{}", outputs.role, outputs.index));
    let link = html! {
        @if outputs.bundle.is_some() { a href={ "/jobs/" (job) "/outputs/" (outputs.task) } download { "Download" } }
        @if let Some(checkpoint) = outputs.checkpoint { small { code { "remuda fetch " (job) " --checkpoint" } " brings its checkpoint (" (checkpoint.size) ")" } }
        @for note in &outputs.notes { small { (note) } }
    };
    row![name, or_dash(outputs.bundle.map(|bundle| bundle.size)), link]
}

async fn outputs_card(visitor: &Visitor, id: JobId) -> Markup {
    let body = match visitor.rest.call(routes::job_outputs(id)).await {
        Err(error) => html! { p.muted { (format::error(error.body())) } },
        Ok(tasks) if tasks.is_empty() => {
            html! { p.muted { "There are none yet. They are collected as each task ends." } }
        }
        Ok(tasks) => {
            let rows = tasks.iter().take(MAX_OUTPUTS_SHOWN).map(|outputs| output_row(id, outputs));
            html! {
                (table(OUTPUT_COLUMNS, rows))
                p.muted { code { "remuda fetch " (id) } " brings those of " (counted(tasks.len(), "task")) " at once." }
            }
        }
    };
    card("outputs", "Outputs", html! {}, body)
}

/// Says how to reach the job's ports. The portal itself proxies nothing that a job serves.
fn ports_card(id: JobId, spec: &JobSpec, headers: &HeaderMap) -> Markup {
    // Cookies go to every port of a host. If the links named the portal's own host, the job would
    // receive the visitor's session.
    let portal_is_at_loopback_address =
        headers.get(HOST).is_some_and(|host| host.as_bytes().starts_with(b"127.0.0.1"));
    let host = if portal_is_at_loopback_address { "localhost" } else { "127.0.0.1" };
    let body = html! {
        p { "On the machine with this browser, its user runs" }
        pre.command { "remuda attach " (id) }
        p {
            "While that runs, it is at "
            @for (position, port) in spec.ports.iter().enumerate() {
                @if position > 0 { ", " }
                a href={ "http://" (host) ":" (port) "/" } target="_blank" rel="noopener noreferrer" { (host) ":" (port) }
            }
            ", unless the command names another port."
        }
    };
    card("ports", "Forwarded ports", html! {}, body)
}

fn whole_request(spec: &JobSpec) -> Markup {
    let rows = spec_fields(spec).into_iter().map(|(label, value)| match label {
        "command" | "env" => (label, html! { code { (value) } }),
        _ => (label, html! { (value) }),
    });
    html! {
        (facts(rows))
        @if let Some(batch) = &spec.slurm { details { summary { "The script" } pre { (batch.script) } } }
    }
}

/// What REST shows of another user's request.
fn public_request(job: &JobView) -> Markup {
    let commands = job.commands.iter().flatten().filter(|(_, words)| !words.is_empty());
    let rows = commands
        .map(|(role, words)| (role.as_str(), html! { code { (shell_words::join(words)) } }));
    html! {
        (facts(rows))
        p.muted { "Only " (job.summary.user) " and operators see the whole request, the log and the files." }
    }
}

fn events_card(id: JobId, events: &[LoggedEvent]) -> Markup {
    let note = html! {
        @if events.len() == MAX_EVENTS_SHOWN { span.muted { code { "remuda events --job " (id) } " has earlier ones." } }
    };
    card("events", "Events", note, components::events(events, JobNames::Hidden))
}

/// The cards that are about one task: its log, its usage and its attempts.
async fn task_cards(
    visitor: &Visitor,
    job: &JobView,
    task: &TaskView,
    may_read_log: bool,
) -> ApiResult<Markup> {
    let query = TaskQuery { task: task.id };
    let attempts = visitor.rest.call(routes::portal::task_attempts(job.summary.id, &query)).await?;
    let attempt = visitor.form.text("attempt").parse().unwrap_or(task.attempt).min(task.attempt);
    let usage = usage::card(visitor, job, task, attempt).await?;
    let has_started = attempt > 0;
    Ok(html! {
        @if has_started && may_read_log { (log::card(job, task, attempt)) }
        @if has_started { (usage) }
        (tasks::card(&visitor.form, job, task, &attempts))
    })
}

async fn show(visitor: &Visitor, id: JobId, headers: &HeaderMap) -> ApiResult<Page> {
    let form = &visitor.form;
    let task_page = TaskPage { from: tasks::first_shown(form) };
    let job = visitor.rest.call(routes::show_job(id, &task_page)).await?;
    let filter =
        EventFilter { job: Some(id), limit: Some(MAX_EVENTS_SHOWN), ..EventFilter::default() };
    let events = visitor.rest.call(routes::list_events(&filter)).await?;
    // REST gives the spec only to the job's user and to operators. A viewer may do nothing with it.
    let own_spec = if visitor.user.role >= AccessRole::User { job.spec.as_ref() } else { None };
    let has_ended = job.summary.state.is_final();

    let task_cards = match tasks::selected(form, &job) {
        Some(task) => task_cards(visitor, &job, task, own_spec.is_some()).await?,
        None => {
            let advice = html! { a href={ "/jobs/" (id) } { "Go to the first" } "." };
            empty_state("No task has so high an index", advice)
        }
    };
    let has_outputs = own_spec.is_some_and(|spec| {
        let has_stored_files = job.summary.has_outputs || job.summary.has_checkpoint;
        let has_notes = job.tasks.iter().any(|task| !task.notes.is_empty());
        !spec.files.outputs.is_empty() || has_stored_files || (has_notes && !spec.files.is_empty())
    });
    let outputs = if has_outputs {
        outputs_card(visitor, id).await
    } else {
        html! {}
    };
    let request = match &job.spec {
        Some(spec) => whole_request(spec),
        None => public_request(&job),
    };

    let body = html! {
        header.title {
            h1 { span.muted { "Job " (id) } " " (job.summary.name) }
            @if let Some(spec) = own_spec {
                @if visitor.may("POST", "/jobs") { (action_buttons(&job.summary, spec)) }
            }
        }
        (summary_card(&job.summary, visitor.now))
        @if job.summary.state == JobState::Pending { (wait::card(visitor, id)) }
        @if let Some(spec) = own_spec {
            @if !spec.ports.is_empty() && !has_ended { (ports_card(id, spec, headers)) }
        }
        (task_cards)
        (outputs)
        div.columns.even #details {
            (card("request", "Request", html! {}, request))
            (events_card(id, &events))
        }
    };
    let interval = Duration::from_secs(if has_ended { 15 } else { 1 });
    let title = format!("Job {id}: {}", job.summary.name);
    Ok(Page::new(title, body).refreshed_every(interval).with_errors_of(form))
}

pub async fn page(
    Extension(visitor): Extension<Visitor>,
    id: JobPath,
    headers: HeaderMap,
) -> ApiResult<Page> {
    let Path(id) = id?;
    show(&visitor, id, &headers).await
}

async fn retry(visitor: &Visitor, id: JobId, only_failed: bool) -> ApiResult<Response> {
    let request = RetryRequest { failed: only_failed, ..RetryRequest::default() };
    let new = visitor.rest.call(routes::retry_job(id, &request)).await?;
    let notice = format!("This runs job {id} again\n{}", new.notes.join("\n"));
    Ok(visitor.redirect(&format!("/jobs/{}", new.id), &notice))
}

/// Carries out the form's action, and returns the redirect that follows it.
async fn perform_action(visitor: &Visitor, id: JobId) -> ApiResult<Response> {
    let rest = &visitor.rest;
    let outcome = match visitor.form.text("do") {
        "cancel" => {
            rest.execute(routes::cancel_job(id, &CancelQuery::default())).await?;
            "is cancelled"
        }
        "hold" => {
            rest.execute(routes::hold_job(id)).await?;
            "is held"
        }
        "release" => {
            rest.execute(routes::release_job(id)).await?;
            "is released"
        }
        "retry" => return retry(visitor, id, false).await,
        "retry-failed" => return retry(visitor, id, true).await,
        _ => return Err(UserError::new("a job has no such action").into()),
    };
    Ok(visitor.redirect(&format!("/jobs/{id}"), &format!("Job {id} {outcome}")))
}

pub async fn act(
    Extension(mut visitor): Extension<Visitor>,
    id: JobPath,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let Path(id) = id?;
    let result = perform_action(&visitor, id).await;
    if let Some(redirect) = visitor.form.check(WHOLE_FORM, result) {
        return Ok(redirect);
    }
    Ok(show(&visitor, id, &headers).await.into_response())
}

/// One task's outputs, as a download.
pub async fn outputs(
    Extension(visitor): Extension<Visitor>,
    path: Result<Path<(JobId, u32)>, PathRejection>,
) -> ApiResult<Response> {
    let Path((id, task)) = path?;
    let archive = visitor.rest.stream(routes::portal::task_outputs(id, task)).await?;
    Ok(super::download("application/x-tar", &format!("job-{id}-task-{task}.tar"), archive))
}
