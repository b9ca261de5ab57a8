//! Who has changed what, and who was refused.

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter, Outcome},
    base::time::Timestamp,
};

use crate::portal::{
    Answer, Page, Visit,
    api::with_query,
    parts::{self, row},
};

const PER_PAGE: usize = 50;

fn line(entry: &AuditEntry) -> Vec<Markup> {
    let tone = match entry.outcome {
        Outcome::Done => "good",
        Outcome::Refused => "bad",
        Outcome::Failed => "warn",
    };
    row![
        parts::clock(entry.time),
        html! { (entry.who.as_deref().unwrap_or("someone unknown")) small.extra { (entry.from) } },
        html! { (entry.action) @if let Some(detail) = &entry.detail { small { (detail) } } },
        html! { code { (entry.request) } },
        parts::badge(tone, entry.outcome),
    ]
}

pub async fn page(Extension(mut visitor): Visit) -> Answer {
    let form = &mut visitor.form;
    let now = visitor.now;
    let zone = form.zone.clone();
    let mut moment = |name| form.read_with(name, |text| Timestamp::typed_past(text, now, &zone));
    let since = moment("since");
    let until = moment("until");
    let refused = form.read_with("refused", remuda_common::base::units::yes_or_no);
    // Entries may share a millisecond, so the next page says how many of those it has seen.
    let seen: usize = form.number("seen").unwrap_or(0).min(5000);
    let filter = AuditFilter {
        who: form.stated("who"),
        refused,
        since,
        until,
        limit: Some(seen + PER_PAGE + 1),
    };
    let found: Vec<AuditEntry> = visitor.api.get(&with_query("audit", &filter)?).await?;
    let shown: Vec<_> = found.iter().rev().skip(seen).take(PER_PAGE).collect();
    let older = shown.last().filter(|_| found.len() > seen + PER_PAGE).map(|last| {
        let seen = found[1..].iter().filter(|entry| entry.time == last.time).count();
        (
            form.link("/audit", &[("until", &last.time.to_string()), ("seen", &seen.to_string())]),
            "Older",
        )
    });
    let newest = until.map(|_| (form.link("/audit", &[("until", ""), ("seen", "")]), "Newest"));
    let body = html! {
        (parts::heading("Audit log", html! {}))
        form.filters #filters role="search" action="/audit" {
            input type="hidden" name="zone";
            (form.field("who", "Who"))
            (form.field("refused", "Outcome").labelled([("", "any"), ("yes", "refused"), ("no", "not refused")]))
            (form.field("since", "Since").example("2h, or 2031-05-01"))
            (form.field("until", "Until").example("now"))
            button { "Search" }
        }
        section.card #entries {
            @if shown.is_empty() {
                (parts::empty("No entry matches", html! { a href="/audit" { "Clear the filters" } " to see the latest." }))
            } @else {
                (parts::table(&["When", "Who", "What", "Request?", "Outcome"], shown.into_iter().map(line)))
                (parts::pager(newest, "", older))
            }
        }
    };
    Ok(Page::new("Audit log", body).live().with(form))
}
