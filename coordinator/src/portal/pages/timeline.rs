//! Running jobs, and when waiting ones should start.

use std::{collections::BTreeMap, sync::Arc};

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    base::{
        ids::{JobId, UserName},
        text::counted,
        time::Timestamp,
        units::Seconds,
    },
    job::state::JobState,
};
use remuda_scheduler::{ExpectedRun, Scheduler};

use super::jobs::whose;
use crate::{
    Services, api,
    portal::{Answer, Page, Visit, parts},
};

const MAX_WAITING: usize = 2000;
const PER_PAGE: usize = 50;
/// A quarter of each lies in the past.
const WINDOWS: [(&str, Seconds); 5] = [
    ("20m", Seconds::minutes(20)),
    ("2h", Seconds::minutes(120)),
    ("12h", Seconds::minutes(720)),
    ("2d", Seconds::days(2)),
    ("2w", Seconds::days(14)),
];

pub struct Outlook {
    /// By start, with those that have none last.
    jobs: Vec<ExpectedRun>,
    /// Positions among those. None is for everyone's.
    of_user: BTreeMap<Option<UserName>, Vec<usize>>,
    of_job: BTreeMap<JobId, usize>,
}

impl Outlook {
    fn new(mut jobs: Vec<ExpectedRun>) -> Self {
        jobs.sort_by_key(|job| (job.start.is_none(), job.start));
        let mut of_user = BTreeMap::<_, Vec<usize>>::new();
        for (position, job) in jobs.iter().enumerate() {
            for user in [None, Some(job.summary.user.clone())] {
                of_user.entry(user).or_default().push(position);
            }
        }
        let of_job = jobs.iter().map(|job| job.summary.id).zip(0..).collect();
        Self { jobs, of_user, of_job }
    }

    pub async fn take(services: Arc<Services>) -> Answer<Self> {
        let look = |copy: Scheduler, now| {
            Self::new(copy.outlook(now, MAX_WAITING).into_values().collect())
        };
        api::on_a_copy(&services, look).await
    }

    pub fn why_it_waits(&self, job: JobId) -> Option<String> {
        let summary = &self.jobs[*self.of_job.get(&job)?].summary;
        summary.reason.clone().filter(|_| summary.state == JobState::Pending)
    }
}

fn lane(job: &ExpectedRun, now: Timestamp, window: Seconds) -> Markup {
    let x = |at: Timestamp| {
        (25.0 + (at.millis() - now.millis()) as f64 / 10.0 / window.0 as f64).clamp(0.0, 100.0)
    };
    let stretch = |class: &str, from: Timestamp, until: Timestamp| {
        let left = x(from).min(99.6);
        let width = (x(until) - x(from)).max(0.4);
        html! { rect.(class) x=(format_args!("{left:.1}%")) width=(format_args!("{width:.1}%")) y="8" height="16" rx="3" {} }
    };
    let summary = &job.summary;
    let end = job.end.unwrap_or(now).max(now);
    let is_waiting = summary.state == JobState::Pending;
    let doubt = if job.is_guess { "?" } else { "" };
    html! {
        li id={ "job-" (summary.id) } {
            div {
                a.name href={ "/jobs/" (summary.id) } { (summary.name) }
                small {
                    (summary.id) " · " (summary.user)
                    @if let Some(gpus) = summary.gpu_count { " · " (counted(gpus, "GPU")) }
                }
            }
            svg aria-hidden="true" {
                @match job.start {
                    Some(start) if is_waiting => (stretch("forecast", start.max(now), end)),
                    Some(start) => { (stretch("expected", now, end)) (stretch("ran", start, now)) }
                    None => {}
                }
                line x1="25%" x2="25%" y2="100%" {}
            }
            span title=[summary.reason.as_ref()] {
                @match job.start {
                    Some(start) if is_waiting && start > now => { "starts " (parts::relative(start, now)) (doubt) }
                    Some(_) if is_waiting => "starts soon",
                    Some(_) if end > now => { "ends " (parts::relative(end, now)) (doubt) }
                    Some(_) => "ends soon",
                    None if summary.held_by.is_some() => "held",
                    None => "no start in sight",
                }
            }
        }
    }
}

pub async fn page(Extension(visitor): Visit) -> Answer {
    visitor.require("GET", "/jobs/{id}/why")?;
    let services = visitor.portal.services.clone();
    let form = &visitor.form;
    let now = visitor.now;
    let outlook = visitor.portal.outlook.get((), Outlook::take(services)).await?;
    let (tabs, user) = whose(&visitor, "/timeline");
    let positions = outlook.of_user.get(&user).map_or(&[][..], Vec::as_slice);
    let (shown, pager) = parts::page_of(positions, PER_PAGE, "/timeline", form);
    let shown: Vec<_> = shown.iter().map(|position| &outlook.jobs[*position]).collect();

    let mut ends: Vec<_> = shown.iter().filter_map(|job| job.end).collect();
    ends.sort();
    let most_end_by = ends.get(ends.len() * 3 / 4).copied().unwrap_or(now);
    let stated = WINDOWS.iter().find(|(name, _)| *name == form.text("window"));
    let fitting = WINDOWS.iter().find(|(_, span)| most_end_by <= now + span.share(3, 4));
    let (_, window) = *stated.or(fitting).unwrap_or(&WINDOWS[WINDOWS.len() - 1]);
    let windows = [&[("", "Fit")][..], &WINDOWS.map(|(name, _)| (name, name))].concat();
    let quarters = |count| parts::roughly(window.share(count, 4));
    let lanes = html! {
        @if shown.is_empty() {
            (parts::empty(if user.is_some() { "Nothing of yours runs or waits" } else { "Nothing runs or waits" }, html! {
                @if user.is_some() { a href="/submit" { "Submit a job" } ", or see " a href="/timeline?who=all" { "everyone's" } "." }
                @else { "Jobs that have finished are in " a href="/jobs?who=all" { "the list" } "." }
            }))
        } @else {
            ul.legend {
                li { i.ran {} "has run" } li { i.expected {} "expected to run on" } li { i.forecast {} "forecast" }
            }
            ol.timeline {
                li.axis aria-hidden="true" {
                    div {}
                    div.ticks { span { "−" (quarters(1)) } span { b { "now" } } span { "+" (quarters(1)) } span { "+" (quarters(2)) } }
                }
                @for job in &shown { (lane(job, now, window)) }
            }
            (pager)
            p.muted {
                "The forecast supposes that no more jobs come, and covers the oldest " (parts::count(MAX_WAITING as u64))
                " that wait. A question mark is a guess, where a job has no time limit."
            }
        }
    };
    let body = html! {
        (parts::heading("Timeline", tabs))
        (parts::card("timeline", &counted(parts::count(positions.len() as u64), "job"), form.tabs("/timeline", "window", &windows), lanes))
    };
    Ok(Page::new("Timeline", body).live())
}
