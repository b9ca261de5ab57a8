//! Nodes in Slurm's terms.

use remuda_client::{Client, routes};
use remuda_common::{
    api::slurm::{SlurmCluster, SlurmNode},
    base::{text::joined, units::Bytes},
    node::state::NodeState,
};

use crate::{
    failure::{Failure, Outcome},
    text::{self, or_null},
};

pub const LOAD_PARTITIONS_ERROR: &str = "slurm_load_partitions: ";

pub async fn load(client: &Client) -> Outcome<SlurmCluster> {
    let cluster = client.call(routes::slurm::cluster()).await;
    cluster.map_err(|error| Failure::of_query(LOAD_PARTITIONS_ERROR, error))
}

/// A node's state, in the order in which `sinfo` lists them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Down,
    Draining,
    Drained,
    Mixed,
    Allocated,
    Idle,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Down, Self::Draining, Self::Drained, Self::Mixed, Self::Allocated, Self::Idle];

    pub fn of(node: &SlurmNode) -> Self {
        match node.view.state {
            NodeState::Faulty | NodeState::Lost => Self::Down,
            NodeState::Draining => Self::Draining,
            NodeState::Drained => Self::Drained,
            NodeState::Ready | NodeState::Suspect => Self::of_use(node),
        }
    }

    /// How much of the node its jobs use, whatever else its state is.
    pub fn of_use(node: &SlurmNode) -> Self {
        if node.view.jobs.is_empty() {
            Self::Idle
        } else if allocated_cpus(node) < text::cpus(node.view.cpus_total) {
            Self::Mixed
        } else {
            Self::Allocated
        }
    }

    pub fn long_name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Draining => "draining",
            Self::Drained => "drained",
            Self::Mixed => "mixed",
            Self::Allocated => "allocated",
            Self::Idle => "idle",
        }
    }

    pub fn short_name(self) -> &'static str {
        match self {
            Self::Draining => "drng",
            Self::Drained => "drain",
            Self::Mixed => "mix",
            Self::Allocated => "alloc",
            Self::Down | Self::Idle => self.long_name(),
        }
    }

    pub fn takes_jobs(self) -> bool {
        matches!(self, Self::Mixed | Self::Allocated | Self::Idle)
    }
}

pub fn is_responding(node: &SlurmNode) -> bool {
    !matches!(node.view.state, NodeState::Suspect | NodeState::Lost)
}

pub fn allocated_cpus(node: &SlurmNode) -> u64 {
    if node.view.jobs.is_empty() {
        return 0;
    }
    text::cpus(node.view.cpus_total).saturating_sub(node.view.cpus_free.0 / 1000)
}

pub fn allocated_memory(node: &SlurmNode) -> Bytes {
    if node.view.jobs.is_empty() {
        return Bytes(0);
    }
    Bytes(node.view.memory_total_bytes.0.saturating_sub(node.view.memory_free_bytes.0))
}

/// So many of a node's GPUs, as in `gpu:a100:8`. `--gres` takes the same words.
fn gres_of(node: &SlurmNode, count: u32) -> String {
    if node.view.gpus_total == 0 {
        return "(null)".to_owned();
    }
    let Some(model) = &node.gpu_model else { return format!("gpu:{count}") };
    let model = model.to_lowercase();
    let words = model.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    format!("gpu:{}:{count}", joined(words, "_"))
}

pub fn gres(node: &SlurmNode) -> String {
    gres_of(node, node.view.gpus_total)
}

/// A GPU that no job can get counts as used.
pub fn used_gres(node: &SlurmNode) -> String {
    gres_of(node, node.view.gpus_total.saturating_sub(node.view.gpus_free))
}

/// The words of a node's labels that `--constraint` takes.
pub fn features(node: &SlurmNode) -> String {
    let words = node.view.labels.iter().map(|(key, value)| {
        if ["", "true", "yes"].contains(&value.as_str()) { key } else { value }
    });
    or_null(words.map(String::as_str).collect::<Vec<_>>().join(","))
}

pub fn reason(node: &SlurmNode) -> Option<&str> {
    let of_drain = node
        .view
        .drain
        .as_ref()
        .filter(|drain| drain.has_begun)
        .and_then(|drain| drain.reason.as_deref());
    of_drain.or(node.view.reason.as_deref())
}
