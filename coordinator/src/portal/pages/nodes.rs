//! The list of nodes.

use axum::Extension;
use maud::html;
use remuda_common::{
    api::nodes::NodeView, base::error::excerpt, node::state::NodeState, protocol::heads::HeadState,
};

use crate::portal::{
    Answer, Page, Visit,
    map::{self, Machine},
    parts::{self, row},
};

const PER_PAGE: usize = 50;
const TROUBLE: &str = "trouble";

fn is_troubled(node: &NodeView) -> bool {
    node.state != NodeState::Ready || node.reason.is_some() || !node.warnings.is_empty()
}

fn line(machine: &Machine) -> Vec<maud::Markup> {
    let node = &machine.node;
    let name = html! {
        (parts::node_links([&node.name], 1))
        @if let Some(remark) = node.reason.as_ref().or(node.warnings.first()) { small { (excerpt(remark, 56)) } }
    };
    let cpus = node.cpus_total - node.cpus_free;
    let memory = node.memory_total_bytes - node.memory_free_bytes;
    row![
        name,
        parts::node_state(node.state),
        html! { (map::strip(machine)) span.whole-word { (node.gpus_free) " of " (node.gpus_total) " free" } },
        parts::or_dash(machine.gpus.first().and_then(|gpu| gpu.model.as_ref())),
        parts::gauge(
            cpus.count(),
            node.cpus_total.count(),
            format_args!("{cpus} of {}", node.cpus_total)
        ),
        parts::gauge(memory.0 as f64, node.memory_total_bytes.0 as f64, memory),
        node.pool,
        node.score,
    ]
}

pub async fn page(Extension(mut visitor): Visit) -> Answer {
    let panorama = visitor.panorama().await?;
    let form = &mut visitor.form;
    let only_troubled = form.text("state") == TROUBLE;
    let state: Option<NodeState> = if only_troubled { None } else { form.read("state") };
    let words = form.text("q").to_lowercase();
    let pool = form.text("pool");
    let has_words = |Machine { node, gpus }: &Machine| {
        let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let models = gpus.iter().filter_map(|gpu| gpu.model.clone());
        let mut texts = [node.name.to_string()].into_iter().chain(labels).chain(models);
        texts.any(|text| text.to_lowercase().contains(&words))
    };
    let wanted: Vec<_> = panorama
        .machines
        .iter()
        .filter(|machine| {
            state.is_none_or(|state| state == machine.node.state)
                && (!only_troubled || is_troubled(&machine.node))
                && (pool.is_empty() || pool == machine.node.pool.as_str())
                && (words.is_empty() || has_words(machine))
        })
        .collect();
    let (shown, pager) = parts::page_of(&wanted, PER_PAGE, "/nodes", form);
    let states =
        [TROUBLE.to_owned()].into_iter().chain(NodeState::ALL.iter().map(ToString::to_string));
    let headings =
        ["Node", "State", "GPUs", "Model?", "CPUs taken?", "Memory taken?", "Pool?", "#Score?"];
    let heads = panorama.status.heads.iter().map(|head| {
        let tone = if matches!(head.state, HeadState::Leading | HeadState::Standby) {
            "good"
        } else {
            "warn"
        };
        row![
            head.name,
            parts::badge(tone, head.state),
            head.url,
            head.reason.as_deref().unwrap_or_default()
        ]
    });
    let body = html! {
        (parts::heading("Nodes", html! {}))
        form.filters #filters role="search" action="/nodes" {
            (form.field("q", "Name, label or GPU model").of_type("search"))
            (form.field("state", "State").choices(Some("any"), states))
            (form.field("pool", "Pool").choices(Some("any"), &panorama.pools))
            button { "Search" }
        }
        section.card #nodes {
            @if panorama.machines.is_empty() {
                (parts::empty("No node has joined yet", parts::prose(
                    "Run `remuda token create` on the head, and then `remuda join TOKEN` on each GPU machine.")))
            } @else if shown.is_empty() {
                (parts::empty("No node matches", html! { a href="/nodes" { "Clear the filters" } " to see them all." }))
            } @else {
                (parts::table(&headings, shown.iter().copied().map(line)))
                (pager)
                p.muted { "A cell is a GPU, filled as far as it is busy. A ring is one that is held but idle." }
            }
        }
        @if !panorama.status.heads.is_empty() {
            (parts::card("heads", "Heads", html! {}, parts::table(&["Head", "State", "Address?", "Remark"], heads)))
        }
    };
    Ok(Page::new("Nodes", body).live().with(form))
}
