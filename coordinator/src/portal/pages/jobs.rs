//! The list of jobs, with its search, filters and place all in the URL.

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    api::{
        jobs::{JobSummary, JobView},
        portal::JobSearch,
    },
    auth::users::AccessRole,
    base::{
        error::excerpt,
        ids::{JobId, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::state::JobState,
};

use super::Outlook;
use crate::{
    api::ApiError,
    portal::{
        Answer, Page, Visit, Visitor,
        api::with_query,
        parts::{self, or_dash, row},
    },
};

const PER_PAGE: u8 = 50;
const UNFINISHED: &str = "unfinished";

/// The tabs for mine and all, and whose jobs that leaves. A viewer has none of their own, and an
/// operator looks after all.
pub fn whose(visitor: &Visitor, path: &str) -> (Markup, Option<UserName>) {
    if !visitor.may("POST", "/jobs") {
        return (html! {}, None);
    }
    let (choices, is_own) = if visitor.user.role >= AccessRole::Operator {
        ([("", "All"), ("mine", "Mine")], visitor.form.text("who") == "mine")
    } else {
        ([("", "Mine"), ("all", "All")], visitor.form.text("who") != "all")
    };
    (visitor.form.tabs(path, "who", &choices), is_own.then(|| visitor.user.identity.name.clone()))
}

pub fn run_time(job: &JobSummary, now: Timestamp) -> String {
    let ran = |start| parts::roughly(Seconds::from(job.finished_at.unwrap_or(now).since(start)));
    or_dash(job.started_at.map(ran))
}

pub fn table(jobs: &[JobSummary], now: Timestamp) -> Markup {
    let headings =
        ["#Job", "Name", "State", "User", "Class?", "#GPUs?", "Nodes?", "Submitted?", "#Ran for?"];
    let rows = jobs.iter().map(|job| {
        let reason = job.reason.as_deref().filter(|_| job.state != JobState::Succeeded);
        let name = html! {
            a.name href={ "/jobs/" (job.id) } { (job.name) }
            @if let Some(reason) = reason { small { (excerpt(reason, 120)) } }
        };
        row![
            job.id,
            name,
            parts::job_state(job.state),
            job.user,
            job.class,
            or_dash(job.gpu_count),
            parts::node_links(&job.nodes, 2),
            parts::relative(job.submitted_at, now),
            run_time(job, now),
        ]
    });
    parts::table(&headings, rows)
}

/// A search for a number finds the job with that id too.
async fn by_id(visitor: &Visitor, text: &str) -> Answer<Option<JobSummary>> {
    let Ok(id) = text.parse::<JobId>() else { return Ok(None) };
    match visitor.api.get::<JobView>(&format!("jobs/{id}")).await {
        Ok(job) => Ok(Some(job.summary)),
        Err(ApiError(status, _)) if status.is_client_error() => Ok(None),
        Err(error) => Err(error),
    }
}

/// Such a reason takes an answer from every node, so it comes from the forecast, once there is one.
fn add_reasons(visitor: &Visitor, jobs: &mut [JobSummary]) {
    let lacks_one = |job: &&mut JobSummary| job.state == JobState::Pending && job.reason.is_none();
    let portal = &visitor.portal;
    let mut waiting = jobs.iter_mut().filter(lacks_one).peekable();
    if waiting.peek().is_some()
        && let Some(Ok(outlook)) = portal.outlook.peek((), Outlook::take(portal.services.clone()))
    {
        for job in waiting {
            job.reason = outlook.why_it_waits(job.id);
        }
    }
}

pub async fn page(Extension(mut visitor): Visit) -> Answer {
    let (tabs, mine) = whose(&visitor, "/jobs");
    let form = &mut visitor.form;
    let is_unfinished = form.text("state") == UNFINISHED;
    let search = JobSearch {
        user: form.read("user").or(mine.clone()),
        class: form.read("class"),
        state: if is_unfinished { None } else { form.read("state") },
        is_unfinished,
        text: excerpt(form.text("q"), 256).to_lowercase(),
        before: form.read("before"),
        limit: PER_PAGE + 1,
    };
    let form = &visitor.form;
    let mut jobs = Vec::<JobSummary>::new();
    if form.if_sound().is_some() {
        jobs = visitor.api.get(&with_query("portal/jobs", &search)?).await?;
    }
    let has_more = jobs.len() > PER_PAGE.into();
    jobs.truncate(PER_PAGE.into());
    add_reasons(&visitor, &mut jobs);
    let link = |before: &str, label| (form.link("/jobs", &[("before", before)]), label);
    let older = jobs.last().filter(|_| has_more).map(|last| link(&last.id.to_string(), "Older"));
    let is_narrowed =
        ["state", "user", "class", "before"].iter().any(|it| form.stated(it).is_some());
    if let Some(exact) = by_id(&visitor, &search.text).await?.filter(|_| !is_narrowed) {
        jobs.retain(|job| job.id != exact.id);
        jobs.insert(0, exact);
    }

    let is_filtered = is_narrowed || !search.text.is_empty();
    let states =
        [UNFINISHED.to_owned()].into_iter().chain(JobState::ALL.iter().map(ToString::to_string));
    let policy = visitor.portal.services.leader.policy();
    let body = html! {
        (parts::heading("Jobs", tabs))
        form.filters #filters role="search" action="/jobs" {
            (form.hidden("who"))
            (form.field("q", "Name or id").of_type("search"))
            (form.field("state", "State").choices(Some("any"), states))
            (form.field("class", "Class").choices(Some("any"), policy.classes.keys()))
            @if mine.is_none() || form.stated("user").is_some() { (form.field("user", "User")) }
            button { "Search" }
        }
        section.card #jobs {
            @if !jobs.is_empty() {
                (table(&jobs, visitor.now))
                (parts::pager(search.before.map(|_| link("", "Newest")), "", older))
            } @else if is_filtered {
                (parts::empty("No job matches", html! { a href="/jobs?who=all" { "Clear the filters" } " to see them all." }))
            } @else if mine.is_some() {
                (parts::empty("You have no jobs yet", html! {
                    a href="/submit" { "Submit one" } ", or see " a href="/jobs?who=all" { "everyone's" } "."
                }))
            } @else {
                (parts::empty("There are no jobs yet", parts::prose("`remuda run -- hostname` runs a first one.")))
            }
        }
    };
    Ok(Page::new("Jobs", body).live().with(form))
}
