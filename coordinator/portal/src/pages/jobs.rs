//! The list of jobs. Its search, its filters and its page are all in the URL.

use axum::Extension;
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::{
        jobs::{JobSummary, TaskPage},
        portal::JobSearch,
    },
    auth::users::AccessRole,
    base::{
        error::excerpt,
        ids::{JobId, UserName},
        time::Timestamp,
    },
    job::state::JobState,
};

use crate::{
    caches::forecast::Forecast,
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{empty_state, heading, job_state, node_links},
        form::Form,
        format::{self, or_dash},
        paging::{PageLink, pager},
        table::{Column, row, table},
    },
};

const PER_PAGE: u8 = 50;
/// The choice in the state filter that stands for every state that is not final.
const UNFINISHED: &str = "unfinished";
const COLUMNS: &[Column] = &[
    Column::number("Job"),
    Column::text("Name"),
    Column::text("State"),
    Column::text("User"),
    Column::text("Class").hide_on_phones(),
    Column::number("GPUs").hide_on_phones(),
    Column::text("Nodes").hide_on_phones(),
    Column::text("Submitted").hide_on_phones(),
    Column::number("Ran for").hide_on_phones(),
];

/// The choice between the visitor's own jobs and everyone's.
pub struct OwnerFilter {
    pub tabs: Markup,
    /// The visitor, if only their jobs are to be shown.
    pub only_user: Option<UserName>,
}

/// A user starts at their own jobs, and an operator at everyone's. A viewer has no jobs, and so
/// gets no tabs.
pub fn owner_filter(visitor: &Visitor, path: &str) -> OwnerFilter {
    if !visitor.may("POST", "/jobs") {
        return OwnerFilter { tabs: html! {}, only_user: None };
    }
    let form = &visitor.form;
    let is_operator = visitor.user.role >= AccessRole::Operator;
    let choices =
        if is_operator { [("", "All"), ("mine", "Mine")] } else { [("", "Mine"), ("all", "All")] };
    let only_own = if is_operator { form.text("who") == "mine" } else { form.text("who") != "all" };
    OwnerFilter {
        tabs: form.tabs(path, "who", &choices),
        only_user: only_own.then(|| visitor.user.identity.name.clone()),
    }
}

fn job_row(job: &JobSummary, now: Timestamp) -> Vec<Markup> {
    let name = html! {
        a.name href={ "/jobs/" (job.id) } { (job.name) }
        @if job.state != JobState::Succeeded {
            @if let Some(reason) = &job.reason { small { (excerpt(reason, 120)) } }
        }
    };
    row![
        job.id,
        name,
        job_state(job.state),
        job.user,
        job.class,
        or_dash(job.gpu_count),
        node_links(&job.nodes, 2),
        format::relative(job.submitted_at, now),
        or_dash(job.run_time(now).map(format::roughly)),
    ]
}

pub fn job_table(jobs: &[JobSummary], now: Timestamp) -> Markup {
    table(COLUMNS, jobs.iter().map(|job| job_row(job, now)))
}

/// The job whose id is `text`, if `text` is a number and there is such a job.
async fn find_by_id(visitor: &Visitor, text: &str) -> ApiResult<Option<JobSummary>> {
    let Ok(id) = text.parse::<JobId>() else { return Ok(None) };
    match visitor.rest.call(routes::show_job(id, &TaskPage::default())).await {
        Ok(job) => Ok(Some(job.summary)),
        Err(error) if error.status().is_client_error() => Ok(None),
        Err(error) => Err(error),
    }
}

/// A search leaves out any reason for waiting that takes a look at every node. This fills those in
/// from the shared forecast, if one is ready.
fn add_pending_reasons(visitor: &Visitor, jobs: &mut [JobSummary]) {
    let lacks_reason = |job: &JobSummary| job.state == JobState::Pending && job.reason.is_none();
    if !jobs.iter().any(lacks_reason) {
        return;
    }
    let load = Forecast::load(visitor.portal.backend.clone());
    let Some(Ok(forecast)) = visitor.portal.caches.forecast.peek((), load) else { return };
    for job in jobs {
        if lacks_reason(job) {
            job.reason = forecast.pending_reason(job.id);
        }
    }
}

fn parse_search(form: &mut Form, default_user: Option<UserName>) -> JobSearch {
    let is_unfinished = form.text("state") == UNFINISHED;
    JobSearch {
        user: form.parse("user").or(default_user),
        class: form.parse("class"),
        state: if is_unfinished { None } else { form.parse("state") },
        is_unfinished,
        text: excerpt(form.text("q"), 256).to_lowercase(),
        before: form.parse("before"),
        // One more job than is shown tells whether there is an older page.
        limit: PER_PAGE + 1,
    }
}

fn search_form(visitor: &Visitor, only_own: bool) -> Markup {
    let form = &visitor.form;
    let mut states = vec![UNFINISHED.to_owned()];
    states.extend(JobState::ALL.iter().map(ToString::to_string));
    let policy = visitor.portal.backend.policy();
    html! {
        form.filters #filters role="search" action="/jobs" {
            (form.hidden("who"))
            (form.field("q", "Name or id").of_type("search"))
            (form.field("state", "State").choices(Some("any"), states))
            (form.field("class", "Class").choices(Some("any"), policy.classes.keys()))
            @if !only_own || form.is_filled("user") { (form.field("user", "User")) }
            button { "Search" }
        }
    }
}

pub async fn page(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Page> {
    let OwnerFilter { tabs, only_user } = owner_filter(&visitor, "/jobs");
    let only_own = only_user.is_some();
    let search = parse_search(&mut visitor.form, only_user);
    let form = &visitor.form;

    let mut jobs = Vec::<JobSummary>::new();
    if !form.has_errors() {
        jobs = visitor.rest.call(routes::portal::search_jobs(&search)).await?;
    }
    let has_older = jobs.len() > PER_PAGE.into();
    jobs.truncate(PER_PAGE.into());
    add_pending_reasons(&visitor, &mut jobs);

    let link =
        |before: &str, label| PageLink { url: form.url("/jobs", &[("before", before)]), label };
    let newest = search.before.is_some().then(|| link("", "Newest"));
    let older = match jobs.last() {
        Some(last) if has_older => Some(link(&last.id.to_string(), "Older")),
        _ => None,
    };

    // A search for a number also finds the job with that id, which then comes first.
    let has_filters = ["state", "user", "class", "before"].iter().any(|name| form.is_filled(name));
    if !has_filters && let Some(exact) = find_by_id(&visitor, &search.text).await? {
        jobs.retain(|job| job.id != exact.id);
        jobs.insert(0, exact);
    }

    let body = html! {
        (heading("Jobs", tabs))
        (search_form(&visitor, only_own))
        section.card #jobs {
            @if !jobs.is_empty() {
                (job_table(&jobs, visitor.now))
                (pager(newest, "", older))
            } @else if has_filters || !search.text.is_empty() {
                (empty_state("No job matches", html! { a href="/jobs?who=all" { "Clear the filters" } " to see them all." }))
            } @else if only_own {
                (empty_state("You have no jobs yet", html! {
                    a href="/submit" { "Submit one" } ", or see " a href="/jobs?who=all" { "everyone's" } "."
                }))
            } @else {
                (empty_state("There are no jobs yet", format::prose("`remuda run -- hostname` runs a first one.")))
            }
        }
    };
    Ok(Page::new("Jobs", body).live().with_errors_of(form))
}
