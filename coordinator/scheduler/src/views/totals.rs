//! Figures for the whole cluster.

use std::{collections::BTreeMap, time::Duration};

use remuda_common::{
    base::{ids::JobId, time::Timestamp},
    job::state::JobState,
    node::state::{GpuState, NodeState},
    protocol::telemetry::Totals,
};

use crate::{
    fair_share::ShareView,
    nodes::ClusterView,
    state::State,
    views::{
        classes::class_shares,
        nodes::{gpu_state, node_state},
    },
};

pub(crate) fn totals(cluster: ClusterView<'_>, shares: ShareView<'_>) -> Totals {
    let records = cluster.state.records();
    let unfinished = records.jobs.values().map(|job| job.state()).filter(|state| !state.is_final());
    let mut jobs = count_by_state(JobState::ALL, unfinished);
    jobs.extend(&records.finished);
    let gpu_states = cluster
        .all_nodes()
        .flat_map(|node| node.inventory().gpus.iter().map(move |gpu| gpu_state(node, gpu)));
    Totals {
        jobs,
        classes: class_shares(shares),
        nodes: count_by_state(NodeState::ALL, cluster.all_nodes().map(node_state)),
        gpus: count_by_state(GpuState::ALL, gpu_states),
    }
}

/// Counts by state, with a zero for each state that does not occur.
fn count_by_state<S: Ord + Copy>(all: &[S], states: impl Iterator<Item = S>) -> BTreeMap<S, u64> {
    let mut counts: BTreeMap<S, u64> = all.iter().map(|state| (*state, 0)).collect();
    for state in states {
        *counts.entry(state).or_default() += 1;
    }
    counts
}

/// The longest wait of any job that has never run, and that waits for resources, not for a person,
/// a time or another job.
pub(crate) fn longest_wait(state: &State, now: Timestamp) -> Duration {
    let jobs = state.jobs_after(JobId::NONE).filter(|job| {
        job.started_at.is_none() && job.blocking_reason().is_none() && job.is_waiting()
    });
    jobs.map(|job| now.since(job.eligible_at)).max().unwrap_or_default()
}
