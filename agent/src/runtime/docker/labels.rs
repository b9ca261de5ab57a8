//! The labels on an attempt's container. They let an agent that restarts find its containers, and know
//! which GPUs those hold.

use std::collections::HashMap;

use remuda_common::{
    base::{ids::NodeName, units::Gpus},
    protocol::agent::Assignment,
};

use crate::runtime::{Owner, comma_separated, leftover_assignment};

type Labels = HashMap<String, String>;

const CLUSTER: &str = "remuda.cluster";
const NODE: &str = "remuda.node";
const JOB: &str = "remuda.job";
const ATTEMPT: &str = "remuda.attempt";
const GPUS: &str = "remuda.gpus";
const GPU_SHARE: &str = "remuda.gpu-share";
const GRACE: &str = "remuda.grace";
const INCARNATION: &str = "remuda.incarnation";

/// The filters that select an owner's containers.
pub fn filters(owner: &Owner) -> Vec<String> {
    vec![format!("{CLUSTER}={}", owner.cluster), format!("{NODE}={}", owner.node)]
}

pub fn from_assignment(owner: &Owner, assignment: &Assignment) -> Labels {
    let labels = [
        (CLUSTER, owner.cluster.to_string()),
        (NODE, owner.node.to_string()),
        (JOB, assignment.id.job.to_string()),
        (ATTEMPT, assignment.id.to_string()),
        (GPUS, comma_separated(&assignment.gpus)),
        (GPU_SHARE, assignment.gpu_share.to_string()),
        (GRACE, assignment.grace.to_string()),
        (INCARNATION, assignment.incarnation.to_string()),
    ];
    labels.map(|(key, value)| (key.to_owned(), value)).into()
}

/// Returns `None` for a container that is not an attempt's.
pub fn to_assignment(labels: &Labels) -> Option<Assignment> {
    let id = labels.get(ATTEMPT)?.parse().ok()?;
    Some(Assignment {
        gpus: labels.get(GPUS)?.split(',').filter_map(|gpu| gpu.parse().ok()).collect(),
        gpu_share: Gpus::from_count(labels.get(GPU_SHARE)?.parse().ok()?),
        grace: labels.get(GRACE)?.parse().ok()?,
        incarnation: labels.get(INCARNATION)?.parse().ok()?,
        ..leftover_assignment(id)
    })
}

pub fn is_of_node(labels: &Labels, node: &NodeName) -> bool {
    labels.get(NODE).is_some_and(|name| name == node.as_str())
}
