//! One job, and what its user can do with it.

use std::time::Duration;

use axum::{
    Extension,
    extract::{Path, rejection::PathRejection},
    http::{HeaderMap, Method, header::HOST},
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_common::{
    api::{
        job_updates::RetryRequest,
        jobs::{JobView, TaskView},
        monitoring::LoggedEvent,
        portal::AttemptView,
        submission::Submitted,
    },
    auth::users::AccessRole,
    base::{error::UserError, ids::JobId, text::counted},
    job::{
        bundle::TaskOutputs,
        spec::{JobSpec, spec_fields},
        state::JobState,
    },
};

use super::{job_log, job_usage, job_wait, jobs::run_time};
use crate::{
    api::ApiError,
    portal::{
        Answer, Page, Visit, Visitor,
        form::WHOLE,
        parts::{self, card, or_dash, row},
    },
};

const TASKS_SHOWN: usize = 25;
const TASKS_AS_TABS: usize = 12;
const EVENTS_SHOWN: usize = 20;
const OUTPUTS_SHOWN: usize = 100;

pub type JobPath = Result<Path<JobId>, PathRejection>;

pub fn task_name(job: &JobView, task: &TaskView) -> String {
    match job.summary.array {
        Some(_) => task.index.to_string(),
        None => format!("{}.{}", task.role, task.index),
    }
}

fn actions(visitor: &Visitor, job: &JobView, spec: &JobSpec) -> Markup {
    let summary = &job.summary;
    let id = job.summary.id;
    let has_failed_tasks = summary.array.is_some() && summary.state != JobState::Succeeded;
    html! {
        @if visitor.may("POST", "/jobs") {
            form.actions method="post" action={ "/jobs/" (id) } {
                @if !spec.shell { a.button href={ "/submit?clone=" (id) } { "Clone" } }
                @if summary.state.is_final() {
                    @if has_failed_tasks { button #retry-failed name="do" value="retry-failed" { "Retry failed tasks" } }
                    @if !spec.shell { button.primary #retry name="do" value="retry" { "Retry" } }
                } @else {
                    @if summary.held_by.is_some() { button #release name="do" value="release" { "Release" } }
                    @else if summary.state == JobState::Pending { button #hold name="do" value="hold" { "Hold" } }
                    button.danger #cancel name="do" value="cancel"
                        data-confirm={ "Cancel job " (id) " of " (summary.user) "?" } { "Cancel" }
                }
            }
        }
    }
}

fn summary(visitor: &Visitor, job: &JobView) -> Markup {
    let it = &job.summary;
    let now = visitor.now;
    let mut figures = vec![
        (
            "User",
            html! { a href=(parts::link("/jobs", &[("who", "all"), ("user", it.user.as_str())])) { (it.user) } },
        ),
        ("Class", html! { (it.class) }),
        ("GPUs", html! { (or_dash(it.gpu_count)) }),
        ("Nodes", parts::node_links(&it.nodes, 3)),
        ("Submitted", parts::relative(it.submitted_at, now)),
        ("Ran for", html! { (run_time(it, now)) }),
    ];
    figures.extend(it.finished_at.map(|at| ("Finished", parts::relative(at, now))));
    figures.extend(it.exit_code.map(|code| ("Exit code", html! { (code) })));
    for (label, count) in [("Preemptions", it.preemptions), ("Retries", it.retries)] {
        figures.extend((count > 0).then(|| (label, html! { (count) })));
    }
    html! {
        section.card #summary {
            p.status { span #state { (parts::job_state(it.state)) } @if let Some(reason) = &it.reason { " " (parts::prose(reason)) } }
            dl.figures { @for (label, value) in figures { div { dt { (label) } dd { (value) } } } }
            @if let Some(array) = it.array {
                @let done = array.succeeded + array.failed;
                p { (parts::gauge(done.into(), array.tasks.into(), format_args!("{done} of {} done", counted(array.tasks, "task")))) }
            }
        }
    }
}

/// The table of tasks has the same links, for any number.
fn task_tabs(job: &JobView, chosen: &TaskView) -> Markup {
    html! {
        @if (2..=TASKS_AS_TABS).contains(&job.tasks.len()) {
            div { div.tabs {
                @for task in &job.tasks {
                    a href={ "/jobs/" (job.summary.id) "?task=" (task.id) }
                        aria-current=[(task.id == chosen.id).then_some("true")] { (task_name(job, task)) }
                }
            } }
        }
    }
}

fn tasks(visitor: &Visitor, job: &JobView, chosen: &TaskView, attempts: &[AttemptView]) -> Markup {
    let form = &visitor.form;
    let path = format!("/jobs/{}", job.summary.id);
    let from = form.text("from").parse().unwrap_or(0);
    let rest = &job.tasks[job.tasks.partition_point(|task| task.id < from)..];
    let rows = rest.iter().take(TASKS_SHOWN).map(|task| {
        let name = html! {
            a href=(form.link(&path, &[("task", &task.id.to_string()), ("attempt", "")]))
                aria-current=[(task.id == chosen.id).then_some("true")] { (task_name(job, task)) }
            @for note in &task.notes { small { (note) } }
        };
        let gpus = task.gpu_share.map(|share| share.count() * task.gpus.len() as f64);
        row![
            name,
            parts::job_state(task.state),
            parts::node_links(&task.node, 1),
            or_dash(gpus),
            or_dash(task.cpus),
            or_dash(task.memory_bytes),
            task.attempt,
            or_dash(task.exit_code),
        ]
    });
    let link = |from: &str, label| {
        (form.link(&path, &[("from", from), ("task", ""), ("attempt", "")]), label)
    };
    let next = rest.get(TASKS_SHOWN).map(|task| link(&task.id.to_string(), "Next"));
    let tries = attempts.iter().rev().map(|it| {
        let query = [("task", &*chosen.id.to_string()), ("attempt", &it.number.to_string())];
        let number = html! { a href=(form.link(&path, &query)) { "Attempt " (it.number) } };
        let started =
            html! { @if let Some(at) = it.started_at { (parts::clock(at)) } @else { "–" } };
        row![number, parts::node_links([&it.node], 1), started, it.outcome]
    });
    let headings =
        ["Task", "State", "Node", "#GPUs?", "#CPUs?", "#Memory?", "#Attempt?", "#Exit code?"];
    let body = html! {
        (parts::table(&headings, rows))
        (parts::pager((from > 0).then(|| link("", "First")), "", next))
        @if !attempts.is_empty() {
            h3 { "Attempts of task " (task_name(job, chosen)) }
            (parts::table(&["Attempt", "Node", "Started?", "Outcome"], tries))
        }
    };
    let go_to = html! {
        @if job.summary.array.is_some() {
            form.inline action=(path) { (form.field("from", "From index")) button { "Show" } }
        }
    };
    card("tasks", "Tasks", go_to, body)
}

async fn output_list(visitor: &Visitor, job: &JobView) -> Markup {
    let id = job.summary.id;
    let all = match visitor.api.get::<Vec<TaskOutputs>>(&format!("jobs/{id}/outputs")).await {
        Err(ApiError(_, mistake)) => return html! { p.muted { (parts::mistake(&mistake)) } },
        Ok(all) => all,
    };
    let rows = all.iter().take(OUTPUTS_SHOWN).map(|it| {
        let name = it.folder.clone().unwrap_or_else(|| format!("{}.{}", it.role, it.index));
        let link = html! {
            @if it.bundle.is_some() { a href={ "/jobs/" (id) "/outputs/" (it.task) } download { "Download" } }
            @for note in &it.notes { small { (note) } }
        };
        row![name, or_dash(it.bundle.map(|bundle| bundle.size)), link]
    });
    html! {
        @if all.is_empty() { p.muted { "There are none yet. They are collected as each task ends." } }
        @else {
            (parts::table(&["Task", "#Size", "As a tar archive"], rows))
            p.muted { code { "remuda fetch " (id) } " brings those of " (counted(all.len(), "task")) " at once." }
        }
    }
}

/// The portal passes on nothing that a job serves. Cookies go to every port of a host, so a link
/// never has the portal's own.
fn ports(id: JobId, spec: &JobSpec, headers: &HeaderMap) -> Markup {
    let is_taken = headers.get(HOST).is_some_and(|host| host.as_bytes().starts_with(b"127.0.0.1"));
    let host = if is_taken { "localhost" } else { "127.0.0.1" };
    html! {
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
    }
}

fn request(job: &JobView) -> Markup {
    let script = job.spec.as_ref().and_then(|spec| spec.slurm.as_ref());
    let commands = job.commands.iter().flatten().filter(|(_, words)| !words.is_empty());
    html! {
        @if let Some(spec) = &job.spec {
            (parts::facts(spec_fields(spec).into_iter().map(|(label, value)| {
                (label, html! { @if ["command", "env"].contains(&label) { code { (value) } } @else { (value) } })
            })))
            @if let Some(batch) = script { details { summary { "The script" } pre { (batch.script) } } }
        } @else {
            (parts::facts(commands.map(|(role, words)| (role.as_str(), html! { code { (shell_words::join(words)) } }))))
            p.muted { "Only " (job.summary.user) " and operators see the whole request, the log and the files." }
        }
    }
}

/// The first that has failed by itself, or else that does the work.
fn most_telling(job: &JobView, from: u32) -> Option<&TaskView> {
    let roles = || job.spec.iter().flat_map(|spec| &spec.roles);
    job.tasks.iter().filter(|task| task.id >= from).min_by_key(|task| {
        let has_failed = task.state == JobState::Failed;
        let is_the_cause = has_failed && task.exit_code == job.summary.exit_code;
        (!is_the_cause, !has_failed, roles().any(|role| role.name == task.role && role.auxiliary))
    })
}

async fn show(visitor: &Visitor, id: JobId, headers: &HeaderMap) -> Answer {
    let api = &visitor.api;
    let form = &visitor.form;
    let stated = |name| form.text(name).parse::<u32>().ok();
    let from = stated("from").unwrap_or(0);
    let job: JobView = api.get(&format!("jobs/{id}?from={from}")).await?;
    let events: Vec<LoggedEvent> =
        api.get(&format!("events?job={id}&limit={EVENTS_SHOWN}")).await?;
    let named = job.tasks.iter().find(|task| Some(task.id) == stated("task"));
    let task = named.or_else(|| most_telling(&job, from));
    let may_read = job.spec.is_some() && visitor.user.role >= AccessRole::User;
    let mut of_task = html! {
        (parts::empty("No task has so high an index", html! { a href={ "/jobs/" (id) } { "Go to the first" } "." }))
    };
    if let Some(task) = task {
        let attempts: Vec<AttemptView> =
            api.get(&format!("portal/jobs/{id}/attempts?task={}", task.id)).await?;
        let attempt = stated("attempt").unwrap_or(task.attempt).min(task.attempt);
        let usage = job_usage::card(visitor, &job, task, attempt).await?;
        of_task = html! {
            @if may_read && attempt > 0 { (job_log::card(&job, task, attempt, task_tabs(&job, task))) }
            @if attempt > 0 { (usage) }
            (tasks(visitor, &job, task, &attempts))
        };
    }
    let own = job.spec.as_ref().filter(|_| may_read);
    let is_over = job.summary.state.is_final();
    let outputs = if own.is_some_and(|spec| !spec.files.outputs.is_empty()) {
        card("outputs", "Outputs", html! {}, output_list(visitor, &job).await)
    } else {
        html! {}
    };
    let body = html! {
        header.title {
            h1 { span.muted { "Job " (id) } " " (job.summary.name) }
            @if let Some(spec) = own { (actions(visitor, &job, spec)) }
        }
        (summary(visitor, &job))
        @if job.summary.state == JobState::Pending { (job_wait::card(visitor, id)) }
        @if let Some(spec) = own.filter(|spec| !spec.ports.is_empty() && !is_over) {
            (card("ports", "Forwarded ports", html! {}, ports(id, spec, headers)))
        }
        (of_task)
        (outputs)
        div.columns.even #details {
            (card("request", "Request", html! {}, request(&job)))
            (card("events", "Events", html! {
                @if events.len() == EVENTS_SHOWN { span.muted { code { "remuda events --job " (id) } " has earlier ones." } }
            }, parts::events(&events, false)))
        }
    };
    let every = Some(Duration::from_secs(if is_over { 15 } else { 1 }));
    Ok(Page { every, ..Page::new(format!("Job {id}: {}", job.summary.name), body) }.with(form))
}

pub async fn page(Extension(visitor): Visit, id: JobPath, headers: HeaderMap) -> Answer {
    show(&visitor, id?.0, &headers).await
}

async fn change(visitor: &Visitor, id: JobId) -> Answer<(JobId, String)> {
    let api = &visitor.api;
    let verb = visitor.form.text("do");
    let done = match verb {
        "cancel" => "is cancelled",
        "hold" => "is held",
        "release" => "is released",
        "retry" | "retry-failed" => {
            let retry = RetryRequest { failed: verb != "retry", time_limit: None, origin: None };
            let new: Submitted = api.post(&format!("jobs/{id}/retry"), &retry).await?;
            return Ok((new.id, format!("This runs job {id} again\n{}", new.notes.join("\n"))));
        }
        _ => return Err(UserError::new("a job has no such action").into()),
    };
    api.change(Method::POST, &format!("jobs/{id}/{verb}"), &()).await?;
    Ok((id, format!("Job {id} {done}")))
}

pub async fn act(
    Extension(mut visitor): Visit,
    id: JobPath,
    headers: HeaderMap,
) -> Answer<Response> {
    let id = id?.0;
    let changed = change(&visitor, id).await;
    match visitor.form.check(WHOLE, changed) {
        Some((job, notice)) => Ok(visitor.done(&format!("/jobs/{job}"), &notice)),
        None => Ok(show(&visitor, id, &headers).await.into_response()),
    }
}

pub async fn outputs(
    Extension(visitor): Visit,
    path: Result<Path<(JobId, u32)>, PathRejection>,
) -> Answer<Response> {
    let Path((id, task)) = path?;
    let archive = visitor.api.stream(&format!("portal/jobs/{id}/outputs/{task}")).await?;
    Ok(super::download("application/x-tar", &format!("job-{id}-task-{task}.tar"), archive))
}
