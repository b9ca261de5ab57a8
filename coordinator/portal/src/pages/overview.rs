//! The front page: the cluster at a glance.

use axum::Extension;
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::monitoring::EventFilter,
    base::{ids::NodeName, text::counted},
    job::state::JobState,
    node::state::GpuState,
};

use crate::{
    caches::cluster_snapshot::{ClusterSnapshot, PERIODS},
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{self, JobNames, card, empty_state, heading, no_nodes_yet, node_links},
        form::Form,
        format::{self, amount, count},
    },
};

const MAX_PROBLEMS_SHOWN: usize = 6;
const MAX_EVENTS_SHOWN: usize = 6;
/// The tabs of the map, in the order of [`ClusterSnapshot::maps`].
const MAP_TABS: [(&str, &str); 3] =
    [("owner", "Owner"), ("utilisation", "Utilisation"), ("health", "Health")];

fn tile(url: &str, label: &str, figure: &str, detail: &str) -> Markup {
    html! { a.tile href=(url) { span { (label) } b { (figure) } small { (detail) } } }
}

fn tiles(cluster: &ClusterSnapshot) -> Markup {
    let totals = &cluster.status.totals;
    let jobs = |state| totals.jobs.get(&state).copied().unwrap_or(0);
    let gpus = |state| totals.gpus.get(&state).copied().unwrap_or(0);
    let final_states = JobState::ALL.iter().filter(|state| state.is_final());
    let finished_jobs = final_states.map(|state| jobs(*state)).sum();
    let wanted_gpus: f64 = totals.classes.values().map(|share| share.waiting_gpus.count()).sum();
    let busy_gpus = format::or_dash(cluster.busy_gpus.map(amount));
    let busy_detail = if cluster.busy_gpus.is_some() { "by utilisation" } else { "not measured" };
    html! {
        div.tiles #tiles {
            (tile("/jobs?who=all&state=running", "Jobs running", &count(jobs(JobState::Running)),
                &format!("{} starting", count(jobs(JobState::Starting)))))
            (tile("/jobs?who=all&state=pending", "Jobs waiting", &count(jobs(JobState::Pending)),
                &format!("for {}", counted(amount(wanted_gpus), "GPU"))))
            (tile("/jobs?who=all", "Jobs finished", &count(finished_jobs),
                &format!("{} failed", count(jobs(JobState::Failed)))))
            (tile("/nodes", "GPUs free", &count(gpus(GpuState::Free)),
                &format!("{} unavailable", count(gpus(GpuState::Unavailable)))))
            (tile("/?map=owner", "GPUs in use", &count(gpus(GpuState::Allocated)),
                &format!("of {}", count(totals.gpus.values().sum()))))
            (tile("/?map=utilisation", "Really busy", &busy_gpus, busy_detail))
        }
    }
}

/// The node whose name is the first word of `text`.
fn leading_node<'a>(cluster: &'a ClusterSnapshot, text: &str) -> Option<&'a NodeName> {
    let first_word = text.split([' ', ':']).next()?;
    let nodes = &cluster.nodes;
    let position = nodes.binary_search_by(|other| other.node.name.as_str().cmp(first_word)).ok()?;
    Some(&nodes[position].node.name)
}

/// One problem as a sentence. A node's name at its start becomes a link.
fn problem_line(cluster: &ClusterSnapshot, problem: &str) -> Markup {
    let Some(node) = leading_node(cluster, problem) else {
        return format::prose(&format::sentence(problem));
    };
    let after_name = &problem[node.as_str().len()..];
    html! { (node_links([node], 1)) (format::prose(after_name)) }
}

fn problem_list(cluster: &ClusterSnapshot) -> Markup {
    let problems = &cluster.status.problems;
    let left_out = problems.len().saturating_sub(MAX_PROBLEMS_SHOWN);
    html! {
        ul.problems {
            @for problem in problems.iter().take(MAX_PROBLEMS_SHOWN) {
                li.warn { (problem_line(cluster, problem)) }
            }
            @if left_out > 0 { li.warn { a href="/nodes?state=trouble" { (left_out) " more" } } }
            @if cluster.idle_gpus > 0 {
                li.warn { a href="/?map=utilisation" { (counted(cluster.idle_gpus, "GPU")) } " held by jobs, but idle" }
            }
            @if problems.is_empty() && cluster.idle_gpus == 0 { li.good { "Nothing needs attention." } }
        }
    }
}

fn map_card(cluster: &ClusterSnapshot, form: &Form) -> Markup {
    let chosen = MAP_TABS.iter().position(|(name, _)| *name == form.text("map")).unwrap_or(0);
    let body = if cluster.nodes.is_empty() {
        no_nodes_yet()
    } else if cluster.status.totals.gpus.values().all(|count| *count == 0) {
        let advice = "If one should, run `remuda doctor` there. `remuda dev --demo` pretends a whole cluster.";
        empty_state("No node has a GPU", format::prose(advice))
    } else {
        cluster.maps[chosen].clone()
    };
    let title = counted(count(cluster.nodes.len() as u64), "node");
    card("map", &title, form.tabs("/", "map", &MAP_TABS), body)
}

fn history_card(cluster: &ClusterSnapshot, form: &Form) -> Markup {
    let chosen = PERIODS.iter().position(|(name, _)| *name == form.text("period")).unwrap_or(0);
    let tabs = form.tabs("/", "period", &PERIODS.map(|(name, _)| (name, name)));
    card("history", "History", tabs, cluster.history_charts[chosen].clone())
}

pub async fn page(Extension(visitor): Extension<Visitor>) -> ApiResult<Page> {
    let cluster = visitor.cluster_snapshot().await?;
    let filter = EventFilter { limit: Some(MAX_EVENTS_SHOWN), ..EventFilter::default() };
    let events = visitor.rest.call(routes::list_events(&filter)).await?;
    let body = html! {
        (heading("Overview", html! {
            @if visitor.may("POST", "/jobs") { a.button.primary href="/submit" { "Submit a job" } }
        }))
        (tiles(&cluster))
        (map_card(&cluster, &visitor.form))
        div.columns #lower {
            (history_card(&cluster, &visitor.form))
            (card("attention", "Needs attention", html! {}, problem_list(&cluster)))
        }
        (card("events", "Lately", html! {}, components::events(&events, JobNames::Shown)))
    };
    Ok(Page::new("Overview", body).live())
}
