//! The audit log: who has changed what, and who was refused.

use axum::Extension;
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter, AuditOutcome},
    base::{time::Timestamp, units::yes_or_no},
};

use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{Tone, badge, empty_state, heading},
        form::Form,
        format,
        paging::{PageLink, pager},
        table::{Column, row, table},
    },
};

const PER_PAGE: usize = 50;
const MAX_SEEN: usize = 5000;
const COLUMNS: &[Column] = &[
    Column::text("When"),
    Column::text("Who"),
    Column::text("What"),
    Column::text("Request").hide_on_phones(),
    Column::text("Outcome"),
];

fn entry_row(entry: &AuditEntry) -> Vec<Markup> {
    let tone = match entry.outcome {
        AuditOutcome::Done => Tone::Good,
        AuditOutcome::Refused => Tone::Bad,
        AuditOutcome::Failed => Tone::Warning,
    };
    row![
        format::clock(entry.time),
        html! { (entry.who.as_deref().unwrap_or("someone unknown")) small.extra { (entry.from) } },
        html! { (entry.action) @if let Some(detail) = &entry.detail { small { (detail) } } },
        html! { code { (entry.request) } },
        badge(tone, entry.outcome),
    ]
}

/// The link to the entries before `shown`, which are this page's and all newer ones that were
/// fetched, oldest first. Entries may share a millisecond, so the link has both the time of the
/// oldest and the number of entries with that time that the visitor has seen.
fn older_link(form: &Form, shown: &[AuditEntry]) -> Option<PageLink> {
    let until = shown.first()?.time;
    let seen = shown.iter().filter(|entry| entry.time == until).count();
    let url = form.url("/audit", &[("until", &until.to_string()), ("seen", &seen.to_string())]);
    Some(PageLink { url, label: "Older" })
}

pub async fn page(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Page> {
    let form = &mut visitor.form;
    let now = visitor.now;
    let zone = form.zone.clone();
    let parse_time = |text: &str| Timestamp::typed_past(text, now, &zone);
    let since = form.parse_with("since", parse_time);
    let until = form.parse_with("until", parse_time);
    let refused = form.parse_with("refused", yes_or_no);
    let seen: usize = form.number("seen").unwrap_or(0).min(MAX_SEEN);

    // One more entry than is needed shows whether there is an older page.
    let limit = Some(seen + PER_PAGE + 1);
    let filter = AuditFilter { who: form.value("who"), refused, since, until, limit };
    let found = visitor.rest.call(routes::audit_log(&filter)).await?;
    let shown: Vec<_> = found.iter().rev().skip(seen).take(PER_PAGE).collect();

    let older = if found.len() > seen + PER_PAGE { older_link(form, &found[1..]) } else { None };
    let newest = until.is_some().then(|| PageLink {
        url: form.url("/audit", &[("until", ""), ("seen", "")]),
        label: "Newest",
    });
    let outcomes = [("", "any"), ("yes", "refused"), ("no", "not refused")];
    let body = html! {
        (heading("Audit log", html! {}))
        form.filters #filters role="search" action="/audit" {
            input type="hidden" name="zone";
            (form.field("who", "Who"))
            (form.field("refused", "Outcome").labelled_choices(&outcomes))
            (form.field("since", "Since").example("2h, or 2031-05-01"))
            (form.field("until", "Until").example("now"))
            button { "Search" }
        }
        section.card #entries {
            @if shown.is_empty() {
                (empty_state("No entry matches", html! { a href="/audit" { "Clear the filters" } " to see the latest." }))
            } @else {
                (table(COLUMNS, shown.into_iter().map(entry_row)))
                (pager(newest, "", older))
            }
        }
    };
    Ok(Page::new("Audit log", body).live().with_errors_of(form))
}
