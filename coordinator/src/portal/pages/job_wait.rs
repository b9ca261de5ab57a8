//! Why a job waits, and when it should start.

use maud::{Markup, html};
use remuda_common::{
    api::explanation::Explanation,
    base::{ids::JobId, text::counted, time::Timestamp},
};

use crate::portal::{
    Visitor,
    parts::{self, row},
};

pub fn start(why: &Explanation, now: Timestamp) -> Markup {
    html! {
        @match why.expected_start {
            Some(at) if at.since(now).as_secs() == 0 => "at once",
            Some(at) => {
                (parts::relative(at, now)) ", at " (parts::clock(at))
                @if why.is_guess { small { "A guess, since jobs that go before it have no time limit." } }
            }
            None => "unknown",
        }
    }
}

fn reasons(why: &Explanation) -> Markup {
    html! { ul.plain { @for reason in &why.reasons { li { (parts::prose(&reason.message)) } } } }
}

fn explain(why: &Explanation, now: Timestamp) -> Markup {
    let mut facts = vec![
        ("expected start", start(why, now)),
        ("expected run", html! { (parts::roughly(why.expected_run)) }),
        ("reasons", reasons(why)),
        ("jobs ahead", html! { (why.jobs_ahead) }),
    ];
    for (label, share) in [("its class", why.class_share), ("its user", why.user_share)] {
        facts.extend(share.map(|it| {
            let entitled = parts::amount(it.entitled_gpus.count());
            (label, html! { "holds " (counted(it.held.gpus, "GPU")) ", and is entitled to " (entitled) })
        }));
    }
    facts.extend(why.reservation.iter().map(|it| ("held for it", parts::node_links(&it.nodes, 8))));
    facts.extend(why.meets_deadline.map(|meets| {
        ("deadline", html! { @if meets { "will be met" } @else { "will be missed" } })
    }));
    facts.extend(
        why.would_start_with.iter().map(|flags| ("starts now with", html! { code { (flags) } })),
    );
    let holders = why.holders.iter().map(|it| {
        let end = html! { (parts::relative(it.expected_end, now)) @if !it.has_time_limit { ", a guess" } };
        row![parts::job_link(it.job), it.user, parts::node_links(&it.nodes, 2), it.gpus, end]
    });
    html! {
        (parts::facts(facts))
        @if !why.holders.is_empty() {
            h3 { (counted(why.holder_count, "job")) " in its way" }
            (parts::table(&["Job", "User", "Nodes?", "#GPUs", "Expected end"], holders))
        }
    }
}

/// A forecast runs the whole scheduler forward, so the page does not wait for it.
pub fn card(visitor: &Visitor, job: JobId) -> Markup {
    let api = visitor.api.clone();
    let why =
        visitor.portal.whys.peek(job, async move { api.get(&format!("jobs/{job}/why")).await });
    let body = match why {
        Some(Ok(why)) => explain(&why, visitor.now),
        Some(Err(error)) => {
            html! { p.muted { "There is no forecast just now. " (parts::mistake(&error.1)) } }
        }
        None => html! { p.loading { "Working out when it will start. This fills in by itself." } },
    };
    parts::card("why", "Why it waits", html! {}, body)
}
