//! `nodes`, `gpus` and `status`.

use std::{collections::BTreeMap, fmt::Display};

use remuda_client::{Client, routes};
use remuda_common::{
    api::{
        nodes::{GpuView, NodeView},
        status::Status,
    },
    base::text::counted,
    node::state::GpuState,
};

use crate::output::{self, Format, joined, or_dash};

/// The CPUs and the memory that processes outside remuda use on a node, in words.
fn external_load(node: &NodeView) -> Vec<String> {
    let mut amounts = Vec::new();
    if node.outside_cpus.0 > 0 {
        amounts.push(counted(node.outside_cpus, "CPU"));
    }
    if node.outside_memory_bytes.0 > 0 {
        amounts.push(format!("{} of memory", node.outside_memory_bytes));
    }
    amounts
}

fn notes(node: &NodeView) -> Vec<String> {
    let mut notes = Vec::new();
    if node.fake {
        notes.push("fake".to_owned());
    }
    notes.extend(node.reason.clone());
    if node.has_toolkit == Some(false) {
        notes.push("no GPUs for images".to_owned());
    }
    if let Some(until) = node.back_off_until {
        notes.push(format!("starts nothing until {until}"));
    }
    let external_load = external_load(node);
    if !external_load.is_empty() {
        notes.push(format!("{} in use outside remuda", external_load.join(" and ")));
    }
    notes.extend(node.warnings.clone());
    notes
}

fn node_table(nodes: &[NodeView]) -> String {
    let rows = nodes.iter().map(|node| {
        [
            node.name.to_string(),
            node.state.to_string(),
            node.pool.to_string(),
            node.score_parts.to_string(),
            format!("{}/{}", node.starts_in_flight, node.starts_allowed),
            format!("{}/{}", node.gpus_free, node.gpus_total),
            format!("{}/{}", node.cpus_free, node.cpus_total),
            format!("{}/{}", node.memory_free_bytes, node.memory_total_bytes),
            node.jobs.len().to_string(),
            joined(node.labels.iter().map(|(key, value)| format!("{key}={value}")), ","),
            joined(notes(node), "; "),
        ]
    });
    let header = [
        "NODE",
        "STATE",
        "POOL",
        "SCORE",
        "STARTS",
        "FREE GPUS",
        "FREE CPUS",
        "FREE MEMORY",
        "JOBS",
        "LABELS",
        "NOTES",
    ];
    output::table(header, rows)
}

pub async fn nodes(client: &Client, format: Format) -> anyhow::Result<()> {
    let nodes = client.call(routes::list_nodes()).await?;
    format.print(nodes.as_slice(), node_table)
}

fn gpu_state(gpu: &GpuView) -> String {
    if gpu.share_free.is_whole() {
        gpu.state.to_string()
    } else {
        format!("{}, {} free", gpu.state, gpu.share_free)
    }
}

fn gpu_table(gpus: &[GpuView]) -> String {
    let rows = gpus.iter().map(|gpu| {
        [
            format!("{}:{}", gpu.node, gpu.index),
            or_dash(gpu.model.as_ref()) + if gpu.fake { " (fake)" } else { "" },
            or_dash(gpu.memory_bytes),
            or_dash(gpu.memory_used_bytes),
            output::percent(gpu.utilization_percent),
            gpu_state(gpu),
            joined(&gpu.jobs, ","),
            gpu.uuid.to_string(),
            if gpu.has_hard_limit { "driver" } else { "watchdog" }.to_owned(),
            gpu.reason.clone().or(gpu.drain.as_ref().map(ToString::to_string)).unwrap_or_default(),
        ]
    });
    output::table(
        ["GPU", "MODEL", "MEMORY", "USED", "BUSY", "STATE", "JOBS", "UUID", "LIMITED BY", "REASON"],
        rows,
    )
}

pub async fn gpus(client: &Client, only_free: bool, format: Format) -> anyhow::Result<()> {
    let mut gpus = client.call(routes::list_gpus()).await?;
    if only_free {
        gpus.retain(|gpu| gpu.state == GpuState::Free);
    }
    format.print(gpus.as_slice(), gpu_table)
}

/// As in "2 ready, 1 drained".
fn counts(by_state: &BTreeMap<impl Display, u64>) -> String {
    let present = by_state.iter().filter(|(_, count)| **count > 0);
    joined(present.map(|(state, count)| format!("{count} {state}")), ", ")
}

fn describe_status(status: &Status, url: &str) -> String {
    let mut rows = vec![
        ("cluster", format!("{} at {url}", status.cluster)),
        ("version", status.version.clone()),
        ("you are", format!("{} ({})", status.user, status.role)),
        ("nodes", counts(&status.totals.nodes)),
        ("gpus", counts(&status.totals.gpus)),
        ("jobs", counts(&status.totals.jobs)),
    ];
    if !status.heads.is_empty() {
        let heads = status.heads.iter().map(|head| format!("{} ({})", head.name, head.state));
        rows.push(("heads", joined(heads, ", ")));
    }
    for problem in &status.problems {
        rows.push(("problem", problem.clone()));
    }
    output::fields(rows)
}

pub async fn status(client: &Client, format: Format) -> anyhow::Result<()> {
    let status = client.call(routes::status()).await?;
    format.print(&status, |status| describe_status(status, &client.url()))
}
