//! The cluster at a glance.

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    api::monitoring::LoggedEvent, base::text::counted, job::state::JobState, node::state::GpuState,
};

use crate::portal::{
    Answer, Page, Visit,
    panorama::{PERIODS, Panorama},
    parts::{self, card, count},
};

const MAX_PROBLEMS: usize = 6;
const COLOURINGS: [(&str, &str); 3] =
    [("owner", "Owner"), ("utilisation", "Utilisation"), ("health", "Health")];

fn tile(link: &str, label: &str, figure: &str, detail: &str) -> Markup {
    html! { a.tile href=(link) { span { (label) } b { (figure) } small { (detail) } } }
}

fn tiles(panorama: &Panorama) -> Markup {
    let totals = &panorama.status.totals;
    let jobs = |state| totals.jobs.get(&state).copied().unwrap_or(0);
    let gpus = |state| totals.gpus.get(&state).copied().unwrap_or(0);
    let finished = JobState::ALL.iter().filter(|state| state.is_final()).map(|state| jobs(*state));
    let wanted: f64 = totals.classes.values().map(|share| share.waiting_gpus.count()).sum();
    let busy = match panorama.busy {
        Some(busy) => [parts::amount(busy), "by utilisation".to_owned()],
        None => ["–".to_owned(), "not measured".to_owned()],
    };
    html! {
        div.tiles #tiles {
            (tile("/jobs?who=all&state=running", "Jobs running", &count(jobs(JobState::Running)),
                &format!("{} starting", count(jobs(JobState::Starting)))))
            (tile("/jobs?who=all&state=pending", "Jobs waiting", &count(jobs(JobState::Pending)),
                &format!("for {}", counted(parts::amount(wanted), "GPU"))))
            (tile("/jobs?who=all", "Jobs finished", &count(finished.sum()),
                &format!("{} failed", count(jobs(JobState::Failed)))))
            (tile("/nodes", "GPUs free", &count(gpus(GpuState::Free)),
                &format!("{} unavailable", count(gpus(GpuState::Unavailable)))))
            (tile("/?map=owner", "GPUs in use", &count(gpus(GpuState::Allocated)),
                &format!("of {}", count(totals.gpus.values().sum()))))
            (tile("/?map=utilisation", "Really busy", &busy[0], &busy[1]))
        }
    }
}

fn attention(panorama: &Panorama) -> Markup {
    let problems = &panorama.status.problems;
    let idle = panorama.held_but_idle;
    let node_of = |problem: &str| {
        let name = problem.split([' ', ':']).next()?;
        let found = panorama.machines.binary_search_by(|it| it.node.name.as_str().cmp(name));
        found.ok().map(|position| &panorama.machines[position].node.name)
    };
    html! {
        ul.problems {
            @for problem in problems.iter().take(MAX_PROBLEMS) {
                li.warn {
                    @match node_of(problem) {
                        Some(node) => { (parts::node_links([node], 1)) (parts::prose(&problem[node.as_str().len()..])) }
                        None => (parts::prose(&parts::sentence(problem))),
                    }
                }
            }
            @if problems.len() > MAX_PROBLEMS {
                li.warn { a href="/nodes?state=trouble" { (problems.len() - MAX_PROBLEMS) " more" } }
            }
            @if idle > 0 {
                li.warn { a href="/?map=utilisation" { (counted(idle, "GPU")) } " held by jobs, but idle" }
            }
            @if problems.is_empty() && idle == 0 { li.good { "Nothing needs attention." } }
        }
    }
}

pub async fn page(Extension(visitor): Visit) -> Answer {
    let panorama = visitor.panorama().await?;
    let form = &visitor.form;
    let events: Vec<LoggedEvent> = visitor.api.get("events?limit=6").await?;
    let colouring = COLOURINGS.iter().position(|(name, _)| *name == form.text("map"));
    let period = PERIODS.iter().position(|(name, _)| *name == form.text("period"));
    let map = html! {
        @if panorama.machines.is_empty() {
            (parts::empty("No node has joined yet", parts::prose(
                "Run `remuda token create` on the head, and then `remuda join TOKEN` on each GPU machine.")))
        } @else if panorama.status.totals.gpus.values().all(|count| *count == 0) {
            (parts::empty("No node has a GPU", parts::prose(
                "If one should, run `remuda doctor` there. `remuda dev --demo` pretends a whole cluster.")))
        } @else { (panorama.maps[colouring.unwrap_or(0)]) }
    };
    let body = html! {
        (parts::heading("Overview", html! {
            @if visitor.may("POST", "/jobs") { a.button.primary href="/submit" { "Submit a job" } }
        }))
        (tiles(&panorama))
        (card("map", &counted(count(panorama.machines.len() as u64), "node"), form.tabs("/", "map", &COLOURINGS), map))
        div.columns #lower {
            (card("history", "History", form.tabs("/", "period", &PERIODS.map(|(name, _)| (name, name))),
                panorama.histories[period.unwrap_or(0)].clone()))
            (card("attention", "Needs attention", html! {}, attention(&panorama)))
        }
        (card("events", "Lately", html! {}, parts::events(&events, true)))
    };
    Ok(Page::new("Overview", body).live())
}
