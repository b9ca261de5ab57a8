//! The list of nodes, and the heads.

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    api::{nodes::NodeView, status::Status},
    base::error::excerpt,
    node::state::NodeState,
    protocol::heads::HeadState,
};
use remuda_coordinator::portal_backend::NodeSnapshot;

use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{
            Tone, badge, card, empty_state, gauge, heading, no_nodes_yet, node_links, node_state,
        },
        form::Form,
        format::or_dash,
        gpu_map,
        paging::paginate,
        table::{Column, row, table},
    },
};

const PER_PAGE: usize = 50;
/// The choice in the state filter that stands for any node with a problem.
const TROUBLE: &str = "trouble";
const NODE_COLUMNS: &[Column] = &[
    Column::text("Node"),
    Column::text("State"),
    Column::text("GPUs"),
    Column::text("Model").hide_on_phones(),
    Column::text("CPUs taken").hide_on_phones(),
    Column::text("Memory taken").hide_on_phones(),
    Column::text("Pool").hide_on_phones(),
    Column::number("Score").hide_on_phones(),
];
const HEAD_COLUMNS: &[Column] = &[
    Column::text("Head"),
    Column::text("State"),
    Column::text("Address").hide_on_phones(),
    Column::text("Remark"),
];

struct NodeFilter {
    only_with_problems: bool,
    state: Option<NodeState>,
    pool: Option<String>,
    /// A part of a name, a label or a GPU model, in lower case.
    text: String,
}

impl NodeFilter {
    fn parse(form: &mut Form) -> Self {
        let only_with_problems = form.text("state") == TROUBLE;
        Self {
            only_with_problems,
            state: if only_with_problems { None } else { form.parse("state") },
            pool: form.value("pool"),
            text: form.text("q").to_lowercase(),
        }
    }

    fn matches(&self, snapshot: &NodeSnapshot) -> bool {
        let node = &snapshot.node;
        self.state.is_none_or(|state| state == node.state)
            && (!self.only_with_problems || has_problem(node))
            && self.pool.as_ref().is_none_or(|pool| pool == node.pool.as_str())
            && (self.text.is_empty() || self.matches_text(snapshot))
    }

    fn matches_text(&self, NodeSnapshot { node, gpus, .. }: &NodeSnapshot) -> bool {
        let matches = |text: &str| text.to_lowercase().contains(&self.text);
        matches(node.name.as_str())
            || node.labels.iter().any(|(key, value)| matches(&format!("{key}={value}")))
            || gpus.iter().filter_map(|gpu| gpu.model.as_deref()).any(matches)
    }
}

fn has_problem(node: &NodeView) -> bool {
    node.state != NodeState::Ready || node.reason.is_some() || !node.warnings.is_empty()
}

fn node_row(NodeSnapshot { node, gpus, .. }: &NodeSnapshot) -> Vec<Markup> {
    let remark = node.reason.as_ref().or(node.warnings.first());
    let name = html! {
        (node_links([&node.name], 1))
        @if let Some(remark) = remark { small { (excerpt(remark, 56)) } }
    };
    let free_gpus = html! {
        (gpu_map::strip(gpus))
        span.whole-word { (node.gpus_free) " of " (node.gpus_total) " free" }
    };
    let cpus_taken = node.cpus_total - node.cpus_free;
    let cpus_label = format!("{cpus_taken} of {}", node.cpus_total);
    let memory_taken = node.memory_total_bytes - node.memory_free_bytes;
    row![
        name,
        node_state(node.state),
        free_gpus,
        or_dash(gpus.first().and_then(|gpu| gpu.model.as_ref())),
        gauge(cpus_taken.count(), node.cpus_total.count(), &cpus_label),
        gauge(memory_taken.0 as f64, node.memory_total_bytes.0 as f64, memory_taken),
        node.pool,
        node.score,
    ]
}

fn head_table(status: &Status) -> Markup {
    let rows = status.heads.iter().map(|head| {
        let tone = match head.state {
            HeadState::Leading | HeadState::Standby => Tone::Good,
            _ => Tone::Warning,
        };
        row![
            head.name,
            badge(tone, head.state),
            head.url,
            head.reason.as_deref().unwrap_or_default()
        ]
    });
    table(HEAD_COLUMNS, rows)
}

pub async fn page(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Page> {
    let cluster = visitor.cluster_snapshot().await?;
    let filter = NodeFilter::parse(&mut visitor.form);
    let form = &visitor.form;
    let matching: Vec<_> = cluster.nodes.iter().filter(|node| filter.matches(node)).collect();
    let (shown, pager) = paginate(&matching, PER_PAGE, "/nodes", form);

    let mut states = vec![TROUBLE.to_owned()];
    states.extend(NodeState::ALL.iter().map(ToString::to_string));
    let body = html! {
        (heading("Nodes", html! {}))
        form.filters #filters role="search" action="/nodes" {
            (form.field("q", "Name, label or GPU model").of_type("search"))
            (form.field("state", "State").choices(Some("any"), states))
            (form.field("pool", "Pool").choices(Some("any"), &cluster.pools))
            button { "Search" }
        }
        section.card #nodes {
            @if cluster.nodes.is_empty() {
                (no_nodes_yet())
            } @else if shown.is_empty() {
                (empty_state("No node matches", html! { a href="/nodes" { "Clear the filters" } " to see them all." }))
            } @else {
                (table(NODE_COLUMNS, shown.iter().copied().map(node_row)))
                (pager)
                p.muted { "A cell is a GPU, filled as far as it is busy. A ring is one that is held but idle." }
            }
        }
        @if !cluster.status.heads.is_empty() { (card("heads", "Heads", html! {}, head_table(&cluster.status))) }
    };
    Ok(Page::new("Nodes", body).live().with_errors_of(form))
}
