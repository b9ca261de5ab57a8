//! The card that says why a job waits, and when it should start.

use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::explanation::{BlockingJob, Explanation, FactValue, WHY_A_GUESS},
    base::{ids::JobId, text::counted, time::Timestamp},
};

use crate::{
    session::Visitor,
    ui::{
        components::{self, facts, job_link, node_links},
        format,
        table::{Column, row, table},
    },
};

const HOLDER_COLUMNS: &[Column] = &[
    Column::text("Job"),
    Column::text("User"),
    Column::text("Nodes").hide_on_phones(),
    Column::number("GPUs"),
    Column::text("Expected end"),
];

pub fn expected_start(at: Option<Timestamp>, is_guess: bool, now: Timestamp) -> Markup {
    html! {
        @match at {
            None => "unknown",
            Some(at) if at.since(now).as_secs() == 0 => "at once",
            Some(at) => {
                (format::relative(at, now)) ", at " (format::clock(at))
                @if is_guess { small { "A guess, " (WHY_A_GUESS) "." } }
            }
        }
    }
}

fn fact_value(value: FactValue, now: Timestamp) -> Markup {
    match value {
        FactValue::Text(text) => html! { (text) },
        FactValue::Reservation(reservation) => html! {
            (node_links(&reservation.nodes, 8))
            @if let Some(at) = reservation.latest_start { ", by " (format::clock(at)) }
        },
        FactValue::ExpectedStart { at, is_guess } => expected_start(at, is_guess, now),
        FactValue::ExpectedRun(duration) => html! { (format::roughly(duration)) },
        FactValue::Flags(flags) => html! { code { (flags) } },
    }
}

fn holder_row(holder: &BlockingJob, now: Timestamp) -> Vec<Markup> {
    let end = html! { (format::relative(holder.expected_end, now)) (holder.end_caveat()) };
    row![job_link(holder.job), holder.user, node_links(&holder.nodes, 2), holder.gpus, end]
}

fn explain(why: &Explanation, now: Timestamp) -> Markup {
    // The forecast comes first, then the reasons, and then the other facts.
    let mut rows = Vec::new();
    let mut other_rows = Vec::new();
    for fact in why.share_facts().into_iter().chain(why.queue_facts()) {
        let is_forecast =
            matches!(fact.value, FactValue::ExpectedStart { .. } | FactValue::ExpectedRun(_));
        let group = if is_forecast { &mut rows } else { &mut other_rows };
        group.push((fact.label, fact_value(fact.value, now)));
    }
    let reasons = html! {
        ul.plain { @for reason in &why.reasons { li { (format::prose(&reason.message)) } } }
    };
    rows.push(("reasons", reasons));
    rows.extend(other_rows);

    html! {
        (facts(rows))
        @if !why.holders.is_empty() {
            h3 { (counted(why.holder_count, "job")) " in its way" }
            (table(HOLDER_COLUMNS, why.holders.iter().map(|holder| holder_row(holder, now))))
        }
    }
}

/// A forecast runs the whole scheduler forward, so the page does not wait for it. The card is
/// filled in by a later live update.
pub fn card(visitor: &Visitor, job: JobId) -> Markup {
    let rest = visitor.rest.clone();
    let load = async move { rest.call(routes::explain_job(job)).await };
    let body = match visitor.portal.caches.explanations.peek(job, load) {
        Some(Ok(why)) => explain(&why, visitor.now),
        Some(Err(error)) => {
            html! { p.muted { "There is no forecast just now. " (format::error(error.body())) } }
        }
        None => html! { p.loading { "Working out when it will start. This fills in by itself." } },
    };
    components::card("why", "Why it waits", html! {}, body)
}
