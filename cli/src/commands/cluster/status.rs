//! `nodes`, `gpus` and `status`.

use std::{collections::BTreeMap, fmt::Display};

use remuda_common::{
    api::{
        nodes::{GpuView, NodeView},
        status::Status,
    },
    node::state::GpuState,
};

use crate::{
    client::Client,
    output::{self, Format, joined, or_dash},
};

fn notes(node: &NodeView) -> impl Iterator<Item = String> {
    let cpus = node.outside_cpus;
    let memory = node.outside_memory_bytes;
    let outside = [
        (cpus.0 > 0).then(|| remuda_common::base::text::counted(cpus, "CPU")),
        (memory.0 > 0).then(|| format!("{memory} of memory")),
    ];
    let outside = outside.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    let notes = [
        node.fake.then(|| "fake".to_owned()),
        node.reason.clone(),
        (node.has_toolkit == Some(false)).then(|| "no GPUs for images".to_owned()),
        node.back_off_until.map(|until| format!("starts nothing until {until}")),
        (!outside.is_empty()).then(|| format!("{outside} in use outside remuda")),
    ];
    notes.into_iter().flatten().chain(node.warnings.clone())
}

pub async fn nodes(client: &Client, format: Format) -> anyhow::Result<()> {
    let nodes: Vec<NodeView> = client.call(client.get("nodes")).await?;
    format.print(&nodes, |nodes| {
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
    })
}

pub async fn gpus(client: &Client, only_free: bool, format: Format) -> anyhow::Result<()> {
    let mut gpus: Vec<GpuView> = client.call(client.get("gpus")).await?;
    gpus.retain(|gpu| !only_free || gpu.state == GpuState::Free);
    format.print(&gpus, |gpus| {
        let rows = gpus.iter().map(|gpu| {
            [
                format!("{}:{}", gpu.node, gpu.index),
                or_dash(gpu.model.as_ref()) + if gpu.fake { " (fake)" } else { "" },
                or_dash(gpu.memory_bytes),
                or_dash(gpu.memory_used_bytes),
                output::percent(gpu.utilization_percent),
                gpu.state.to_string()
                    + &Some(gpu.share_free)
                        .filter(|free| !free.is_whole())
                        .map(|free| format!(", {free} free"))
                        .unwrap_or_default(),
                joined(&gpu.jobs, ","),
                gpu.uuid.to_string(),
                if gpu.has_hard_limit { "driver" } else { "watchdog" }.to_owned(),
                gpu.reason
                    .clone()
                    .or(gpu.drain.as_ref().map(ToString::to_string))
                    .unwrap_or_default(),
            ]
        });
        output::table(
            [
                "GPU",
                "MODEL",
                "MEMORY",
                "USED",
                "BUSY",
                "STATE",
                "JOBS",
                "UUID",
                "LIMITED BY",
                "REASON",
            ],
            rows,
        )
    })
}

fn counts(by_state: &BTreeMap<impl Display, u64>) -> String {
    let present = by_state.iter().filter(|(_, count)| **count > 0);
    joined(present.map(|(state, count)| format!("{count} {state}")), ", ")
}

pub async fn status(client: &Client, format: Format) -> anyhow::Result<()> {
    let status: Status = client.call(client.get("status")).await?;
    format.print(&status, |status| {
        let rows = [
            ("cluster", format!("{} at {}", status.cluster, client.url())),
            ("version", status.version.clone()),
            ("you are", format!("{} ({})", status.user, status.role)),
            ("nodes", counts(&status.totals.nodes)),
            ("gpus", counts(&status.totals.gpus)),
            ("jobs", counts(&status.totals.jobs)),
        ];
        let problems = status.problems.iter().map(|problem| ("problem", problem.clone()));
        let heads = status.heads.iter().map(|head| format!("{} ({})", head.name, head.state));
        let heads = (!status.heads.is_empty()).then(|| ("heads", joined(heads, ", ")));
        output::fields(rows.into_iter().chain(heads).chain(problems))
    })
}
