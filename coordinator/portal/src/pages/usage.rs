//! The GPU-hours that users, classes and jobs have held and used.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::{
        shares::{Usage, UsageBy, UsageQuery},
        usage_table,
    },
    base::{error::UserError, time::Timestamp, units::Seconds},
};

use crate::{
    caches::usage::{MAX_ROWS_SHOWN, UsageKey, UsageRequest, UsageSummary},
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{bar, card, empty_state, heading},
        form::Form,
        format::{self, amount, or_dash},
        table::{Column, row, table},
    },
};

const DEFAULT_PERIOD: Seconds = Seconds::days(7);

/// Returns `None` if the form has errors.
fn parse_request(form: &mut Form, now: Timestamp) -> Option<UsageRequest> {
    let by = form.parse("by").unwrap_or(UsageBy::User);
    let zone = form.zone.clone();
    let parse_time = |text: &str| Timestamp::typed_past(text, now, &zone);
    let since = form.parse_with("since", parse_time).unwrap_or(now - DEFAULT_PERIOD);
    let until = form.parse_with("until", parse_time).unwrap_or(now);
    if since > until {
        form.add_error("since", UserError::new("the period starts after its end"));
    }
    if form.has_errors() { None } else { Some(UsageRequest { by, since, until }) }
}

/// One row of the table. It has a bar only if it is given the bars' scale.
fn usage_row(name: Markup, usage: &Usage, bar_scale: Option<f64>) -> Vec<Markup> {
    let is_measured = usage.measured_gpu_hours > 0.0;
    let busy_percent = 100.0 * usage.used_gpu_hours / usage.measured_gpu_hours;
    let bar = html! {
        @if let Some(scale) = bar_scale { div.stretch { (bar(usage.used_gpu_hours, scale, Some(usage.gpu_hours))) } }
    };
    row![
        name,
        bar,
        amount(usage.gpu_hours),
        or_dash(is_measured.then(|| amount(usage.used_gpu_hours))),
        or_dash(is_measured.then(|| format!("{busy_percent:.0}%"))),
        amount(usage.preempted_gpu_hours),
        amount(usage.cpu_hours),
    ]
}

fn consumer_name(by: UsageBy, usage: &Usage) -> Markup {
    let consumer = &usage.consumer;
    match (by, consumer.job) {
        (UsageBy::User, _) => html! { (or_dash(consumer.user.as_ref())) },
        (UsageBy::Class, _) => html! { (or_dash(consumer.class.as_ref())) },
        (UsageBy::Job, Some(job)) => html! {
            a.name href={ "/jobs/" (job) } { (consumer.name.as_deref().unwrap_or_default()) }
            small { (job) " · " (or_dash(consumer.user.as_ref())) }
        },
        (UsageBy::Job, None) if consumer.booking.is_none() => html! {
            "Jobs that history no longer has"
            small { (or_dash(consumer.user.as_ref())) }
        },
        (UsageBy::Job, None) => html! { "Booking " (or_dash(consumer.booking)) },
    }
}

fn usage_table(summary: &UsageSummary) -> Markup {
    let UsageRequest { by, since, until } = summary.request;
    // A little over the largest, so that a mark at the end stays inside its bar.
    let bar_scale = summary.largest.first().map(|largest| largest.gpu_hours * 1.02);
    let mut rows = Vec::new();
    for usage in &summary.largest {
        rows.push(usage_row(consumer_name(by, usage), usage, bar_scale));
    }
    rows.push(usage_row(html! { strong { "Total" } }, &summary.total, None));

    let name_heading = match by {
        UsageBy::User => "User",
        UsageBy::Class => "Class",
        UsageBy::Job => "Job",
    };
    let columns = [
        Column::text(name_heading),
        Column::text("Used of held").hide_on_phones(),
        Column::number("Held"),
        Column::number("Used"),
        Column::number("Busy"),
        Column::number("Preempted").hide_on_phones(),
        Column::number("CPU-hours").hide_on_phones(),
    ];
    html! {
        (table(&columns, rows))
        p.muted {
            "From " (format::clock(since)) " to " (format::clock(until)) ". "
            "Used hours are weighted by utilisation, where that was measured."
            span.extra { " The bar is what was used, and the mark what was held." }
            @if summary.row_count > MAX_ROWS_SHOWN {
                " These are the largest " (MAX_ROWS_SHOWN) " of " (format::count(summary.row_count as u64))
                ". The CSV has them all."
            }
        }
    }
}

/// The report that the form asks for. Returns `None` if the form has errors.
async fn report(visitor: &mut Visitor) -> Option<Markup> {
    let form = &mut visitor.form;
    let request = parse_request(form, visitor.now)?;
    let key = UsageKey {
        by: request.by,
        since: form.text("since").to_owned(),
        until: form.text("until").to_owned(),
        zone: form.text("zone").to_owned(),
    };
    let load = UsageSummary::load(visitor.portal.backend.clone(), request);
    let result = visitor.portal.caches.usage.get(key, load).await;
    let summary = form.check("since", result)?;
    if summary.row_count == 0 {
        let advice = html! { "Try an earlier start, such as " code { "90d" } "." };
        return Some(empty_state("Nothing ran in this period", advice));
    }
    Some(usage_table(&summary))
}

pub async fn page(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Page> {
    visitor.require("GET", "/usage")?;
    let report = report(&mut visitor).await.unwrap_or_default();
    let form = &visitor.form;
    let tabs =
        form.tabs("/usage", "by", &[("user", "By user"), ("class", "By class"), ("job", "By job")]);
    let body = html! {
        (heading("Usage", html! { a.button download href=(form.url("/usage.csv", &[])) { "Download CSV" } }))
        form.filters #filters action="/usage" {
            (form.hidden("by"))
            input type="hidden" name="zone";
            (form.field("since", "Since").example("7d, or 2031-05-01"))
            (form.field("until", "Until").example("now"))
            button { "Show" }
        }
        (card("usage", "GPU-hours", tabs, report))
    };
    Ok(Page::new("Usage", body).live().with_errors_of(form))
}

/// The whole report as a download.
pub async fn csv(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Response> {
    let Some(UsageRequest { by, since, until }) = parse_request(&mut visitor.form, visitor.now)
    else {
        return Ok(page(Extension(visitor)).await.into_response());
    };
    let query = UsageQuery { by, since: Some(since), until: Some(until) };
    let rows = visitor.rest.call(routes::usage(&query)).await?;
    let write = tokio::task::spawn_blocking(move || usage_table::csv(by, &rows));
    let text = write.await.map_err(anyhow::Error::from)?.map_err(anyhow::Error::from)?;
    Ok(super::download("text/csv; charset=utf-8", &format!("usage-by-{by}.csv"), text))
}
