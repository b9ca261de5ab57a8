//! A job's tasks: which one the page is about, and the card that lists them.

use maud::{Markup, html};
use remuda_common::{
    api::{
        jobs::{JobView, TaskView},
        portal::AttemptView,
    },
    job::state::JobState,
};

use crate::ui::{
    components::{self, job_state, node_links},
    form::Form,
    format::{self, or_dash},
    paging::{PageLink, pager},
    table::{Column, row, table},
};

const PER_PAGE: usize = 25;
const MAX_TABS: usize = 12;
const TASK_COLUMNS: &[Column] = &[
    Column::text("Task"),
    Column::text("State"),
    Column::text("Node"),
    Column::number("GPUs").hide_on_phones(),
    Column::number("CPUs").hide_on_phones(),
    Column::number("Memory").hide_on_phones(),
    Column::number("Attempt").hide_on_phones(),
    Column::number("Exit code").hide_on_phones(),
];
const ATTEMPT_COLUMNS: &[Column] = &[
    Column::text("Attempt"),
    Column::text("Node"),
    Column::text("Started").hide_on_phones(),
    Column::text("Outcome"),
];

pub fn task_name(job: &JobView, task: &TaskView) -> String {
    if job.summary.array.is_some() {
        task.index.to_string()
    } else {
        format!("{}.{}", task.role, task.index)
    }
}

/// The id of the first task in the table.
pub fn first_shown(form: &Form) -> u32 {
    form.text("from").parse().unwrap_or(0)
}

/// The task that the query names. Otherwise the first whose failure ended the job, or the first
/// that failed at all, or the first that is not auxiliary.
pub fn selected<'a>(form: &Form, job: &'a JobView) -> Option<&'a TaskView> {
    let named_id = form.text("task").parse::<u32>().ok();
    if let Some(named) = job.tasks.iter().find(|task| Some(task.id) == named_id) {
        return Some(named);
    }
    let from = first_shown(form);
    job.tasks.iter().filter(|task| task.id >= from).min_by_key(|task| {
        let has_failed = task.state == JobState::Failed;
        let ended_the_job = has_failed && task.exit_code == job.summary.exit_code;
        let mut roles = job.spec.iter().flat_map(|spec| &spec.roles);
        let is_auxiliary = roles.any(|role| role.name == task.role && role.auxiliary);
        (!ended_the_job, !has_failed, is_auxiliary)
    })
}

/// One tab for each task, if there are only a few. The table has the same links for any number.
pub fn tabs(job: &JobView, selected: &TaskView) -> Markup {
    html! {
        @if (2..=MAX_TABS).contains(&job.tasks.len()) {
            div {
                div.tabs {
                    @for task in &job.tasks {
                        a href={ "/jobs/" (job.summary.id) "?task=" (task.id) }
                            aria-current=[(task.id == selected.id).then_some("true")] { (task_name(job, task)) }
                    }
                }
            }
        }
    }
}

fn job_path(job: &JobView) -> String {
    format!("/jobs/{}", job.summary.id)
}

fn task_row(form: &Form, job: &JobView, task: &TaskView, is_selected: bool) -> Vec<Markup> {
    let url = form.url(&job_path(job), &[("task", &task.id.to_string()), ("attempt", "")]);
    let name = html! {
        a href=(url) aria-current=[is_selected.then_some("true")] { (task_name(job, task)) }
        @for note in &task.notes { small { (note) } }
    };
    let gpus = task.gpu_share.map(|share| share.count() * task.gpus.len() as f64);
    row![
        name,
        job_state(task.state),
        node_links(&task.node, 1),
        or_dash(gpus),
        or_dash(task.cpus),
        or_dash(task.memory_bytes),
        task.attempt,
        or_dash(task.exit_code),
    ]
}

fn attempt_row(form: &Form, job: &JobView, task: &TaskView, attempt: &AttemptView) -> Vec<Markup> {
    let query = [("task", &*task.id.to_string()), ("attempt", &attempt.number.to_string())];
    let link = html! { a href=(form.url(&job_path(job), &query)) { "Attempt " (attempt.number) } };
    let started = attempt.started_at.map_or(html! { "–" }, format::clock);
    row![link, node_links([&attempt.node], 1), started, attempt.outcome]
}

/// One page of the job's tasks, and the attempts of the selected task.
pub fn card(form: &Form, job: &JobView, selected: &TaskView, attempts: &[AttemptView]) -> Markup {
    let from = first_shown(form);
    let remaining = &job.tasks[job.tasks.partition_point(|task| task.id < from)..];
    let task_rows = remaining
        .iter()
        .take(PER_PAGE)
        .map(|task| task_row(form, job, task, task.id == selected.id));
    let attempt_rows =
        attempts.iter().rev().map(|attempt| attempt_row(form, job, selected, attempt));

    let path = job_path(job);
    let link = |from: &str, label| PageLink {
        url: form.url(&path, &[("from", from), ("task", ""), ("attempt", "")]),
        label,
    };
    let first = (from > 0).then(|| link("", "First"));
    let next = remaining.get(PER_PAGE).map(|task| link(&task.id.to_string(), "Next"));

    let body = html! {
        (table(TASK_COLUMNS, task_rows))
        (pager(first, "", next))
        @if !attempts.is_empty() {
            h3 { "Attempts of task " (task_name(job, selected)) }
            (table(ATTEMPT_COLUMNS, attempt_rows))
        }
    };
    let jump_form = html! {
        @if job.summary.array.is_some() {
            form.inline action=(path) { (form.field("from", "From index")) button { "Show" } }
        }
    };
    components::card("tasks", "Tasks", jump_form, body)
}
