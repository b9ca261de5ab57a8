//! A Gantt chart of the running jobs, and of when the waiting ones should start.

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    base::{text::counted, time::Timestamp, units::Seconds},
    job::state::JobState,
};
use remuda_coordinator::portal_backend::ExpectedRun;

use super::jobs::{OwnerFilter, owner_filter};
use crate::{
    caches::forecast::{Forecast, MAX_WAITING_JOBS},
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{card, empty_state, heading},
        format,
        paging::paginate,
    },
};

const PER_PAGE: usize = 50;
/// The spans of time that the chart can cover, with their labels. A quarter lies in the past.
const WINDOWS: [(&str, Seconds); 5] = [
    ("20m", Seconds::minutes(20)),
    ("2h", Seconds::minutes(120)),
    ("12h", Seconds::minutes(720)),
    ("2d", Seconds::days(2)),
    ("2w", Seconds::days(14)),
];
/// Where the present is, in percent of the chart's width.
const NOW_PERCENT: f64 = 25.0;
/// A bar is at least this wide, so that a short job is still visible.
const MIN_BAR_PERCENT: f64 = 0.4;

/// The time axis of the chart.
#[derive(Clone, Copy)]
struct Axis {
    now: Timestamp,
    window: Seconds,
}

impl Axis {
    /// Where a time is, in percent of the chart's width.
    fn percent(self, time: Timestamp) -> f64 {
        let seconds_ahead = (time.millis() - self.now.millis()) as f64 / 1000.0;
        (NOW_PERCENT + 100.0 * seconds_ahead / self.window.0 as f64).clamp(0.0, 100.0)
    }

    fn bar(self, class: &str, start: Timestamp, end: Timestamp) -> Markup {
        let left = self.percent(start).min(100.0 - MIN_BAR_PERCENT);
        let width = (self.percent(end) - self.percent(start)).max(MIN_BAR_PERCENT);
        html! {
            rect.(class) x=(format_args!("{left:.1}%")) width=(format_args!("{width:.1}%")) y="8" height="16" rx="3" {}
        }
    }

    fn labels(self) -> Markup {
        let quarters = |count| format::roughly(self.window.share(count, 4));
        html! {
            li.axis aria-hidden="true" {
                div {}
                div.ticks {
                    span { "−" (quarters(1)) }
                    span { b { "now" } }
                    span { "+" (quarters(1)) }
                    span { "+" (quarters(2)) }
                }
            }
        }
    }
}

fn job_row(job: &ExpectedRun, axis: Axis) -> Markup {
    let now = axis.now;
    let summary = &job.summary;
    let end = job.end.unwrap_or(now).max(now);
    let is_waiting = summary.state == JobState::Pending;
    let guess_mark = if job.is_guess { "?" } else { "" };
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
                    Some(start) if is_waiting => (axis.bar("forecast", start.max(now), end)),
                    Some(start) => { (axis.bar("expected", now, end)) (axis.bar("ran", start, now)) }
                    None => {}
                }
                line x1={ (NOW_PERCENT) "%" } x2={ (NOW_PERCENT) "%" } y2="100%" {}
            }
            span title=[summary.reason.as_ref()] {
                @match job.start {
                    Some(start) if is_waiting && start > now => { "starts " (format::relative(start, now)) (guess_mark) }
                    Some(_) if is_waiting => "starts soon",
                    Some(_) if end > now => { "ends " (format::relative(end, now)) (guess_mark) }
                    Some(_) => "ends soon",
                    None if summary.held_by.is_some() => "held",
                    None => "no start in sight",
                }
            }
        }
    }
}

/// The shortest window in which three quarters of the jobs end, or else the longest.
fn fitting_window(jobs: &[&ExpectedRun], now: Timestamp) -> Seconds {
    let mut ends: Vec<_> = jobs.iter().filter_map(|job| job.end).collect();
    ends.sort();
    let upper_quartile = ends.get(ends.len() * 3 / 4).copied().unwrap_or(now);
    let windows = WINDOWS.map(|(_, window)| window);
    let [.., longest] = windows;
    windows.into_iter().find(|window| upper_quartile <= now + window.share(3, 4)).unwrap_or(longest)
}

fn no_jobs(only_own: bool) -> Markup {
    if only_own {
        let advice = html! {
            a href="/submit" { "Submit a job" } ", or see " a href="/timeline?who=all" { "everyone's" } "."
        };
        return empty_state("Nothing of yours runs or waits", advice);
    }
    let advice =
        html! { "Jobs that have finished are in " a href="/jobs?who=all" { "the list" } "." };
    empty_state("Nothing runs or waits", advice)
}

fn chart(jobs: &[&ExpectedRun], axis: Axis, pager: Markup) -> Markup {
    html! {
        ul.legend {
            li { i.ran {} "has run" }
            li { i.expected {} "expected to run on" }
            li { i.forecast {} "forecast" }
        }
        ol.timeline {
            (axis.labels())
            @for job in jobs { (job_row(job, axis)) }
        }
        (pager)
        p.muted {
            "The forecast supposes that no more jobs come, and covers the oldest "
            (format::count(MAX_WAITING_JOBS as u64))
            " that wait. A question mark is a guess, where a job has no time limit."
        }
    }
}

pub async fn page(Extension(visitor): Extension<Visitor>) -> ApiResult<Page> {
    visitor.require("GET", "/jobs/{id}/why")?;
    let load = Forecast::load(visitor.portal.backend.clone());
    let forecast = visitor.portal.caches.forecast.get((), load).await?;

    let form = &visitor.form;
    let OwnerFilter { tabs, only_user } = owner_filter(&visitor, "/timeline");
    let jobs = forecast.jobs_of(only_user.as_ref());
    let (shown, pager) = paginate(&jobs, PER_PAGE, "/timeline", form);
    let window = match WINDOWS.iter().find(|(name, _)| *name == form.text("window")) {
        Some((_, window)) => *window,
        None => fitting_window(shown, visitor.now),
    };
    let content = if shown.is_empty() {
        no_jobs(only_user.is_some())
    } else {
        chart(shown, Axis { now: visitor.now, window }, pager)
    };

    let mut window_tabs = vec![("", "Fit")];
    window_tabs.extend(WINDOWS.map(|(name, _)| (name, name)));
    let title = counted(format::count(jobs.len() as u64), "job");
    let body = html! {
        (heading("Timeline", tabs))
        (card("timeline", &title, form.tabs("/timeline", "window", &window_tabs), content))
    };
    Ok(Page::new("Timeline", body).live())
}
