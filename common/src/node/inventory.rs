//! What a node has to offer. It changes rarely, so the journal keeps it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        error::{UserError, excerpt, quoted},
        ids::{GpuUuid, UserName},
        limits::LABELS,
        units::{Bytes, Cpus, yes_or_no},
    },
    node::{cuda::CudaVersion, score::NodeScoring},
};

pub type Labels = BTreeMap<String, String>;

/// The label that names a node's rack.
pub const RACK: &str = "rack";

/// Reads `KEY=VALUE` pairs with commas between them.
pub fn read_labels(text: &str) -> Result<Labels, UserError> {
    let pairs = text.split(',').filter(|pair| !pair.trim().is_empty());
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let labels = pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect();
    check_labels(&labels).map(|()| labels)
}

pub fn check_labels(labels: &Labels) -> Result<(), UserError> {
    let is_word =
        |text: &str| !text.is_empty() && excerpt(text, 63) == text && !text.contains([',', '=']);
    match labels.iter().find(|(key, value)| !is_word(key) || !is_word(value)) {
        Some((key, value)) => {
            Err(UserError::new(format!("{} is not a label", quoted(&format!("{key}={value}"))))
                .hint("write `KEY=VALUE`, each of 1 to 63 characters with no `,` or `=`"))
        }
        None if labels.len() > LABELS => {
            Err(UserError::new(format!("there are more than {LABELS} labels")))
        }
        None => Ok(()),
    }
}

/// What a node has to offer, as its agent describes it.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Inventory {
    pub hostname: String,
    /// The address at which tasks on other nodes reach this node's tasks.
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    /// The CPUs that jobs may use, after the reserve for the host.
    pub cpus: Cpus,
    /// The memory that jobs may use, after the reserve for the host.
    #[serde(rename = "memory_bytes")]
    pub memory: Bytes,
    /// The disk space that jobs may use: what is free or theirs already, less the reserve for remuda.
    #[serde(rename = "scratch_bytes", default, skip_serializing_if = "Bytes::is_zero")]
    pub scratch: Bytes,
    /// The part of `cpus` that processes outside remuda keep using.
    pub outside_cpus: Cpus,
    /// The part of `memory_bytes` that processes outside remuda keep using.
    pub outside_memory_bytes: Bytes,
    pub scoring: NodeScoring,
    pub gpus: Vec<Gpu>,
    /// The labels that an admin has set. `rack` says which nodes are near each other.
    pub labels: BTreeMap<String, String>,
    pub driver_version: Option<String>,
    /// The newest CUDA that the driver supports.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub cuda_version: Option<CudaVersion>,
    /// Whether Docker can give GPUs to an image. Null if that is not known.
    #[serde(default)]
    pub has_toolkit: Option<bool>,
    /// The users whose home directories do not work here, each with the cause.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    pub failed_homes: BTreeMap<UserName, String>,
    /// Whether the GPUs, CPUs and memory are fake, as in `remuda dev`.
    pub fake: bool,
    /// Why some or all GPUs are not listed.
    pub gpu_fault: Option<String>,
    /// Why the node can start no job.
    pub fault: Option<String>,
    /// Features that jobs on this node must do without.
    pub warnings: Vec<String>,
}

/// A whole GPU, or a MIG slice of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Gpu {
    pub uuid: GpuUuid,
    /// NVML's index, for people to read. It can change at a reboot.
    pub index: u32,
    pub model: Option<String>,
    #[serde(rename = "memory_bytes")]
    pub memory: Option<Bytes>,
    /// What is wrong with the GPU. While this is set, the GPU takes no job.
    pub fault: Option<String>,
    /// Who is using the GPU outside remuda. While this is set, the GPU takes no new job.
    pub withheld: Option<String>,
    /// For a MIG slice, the card that it is part of. A slice has its card's index.
    pub slice_of: Option<GpuUuid>,
    /// Whether the GPU shares the host's memory.
    pub is_unified: bool,
    /// Whether the driver can limit a task to its part of the GPU's memory.
    #[serde(default)]
    pub has_hard_limit: bool,
    pub topology: Topology,
}

/// How a GPU is connected to other GPUs and to the CPUs. Other GPUs are given by index.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Topology {
    pub nvlink_peers: Vec<u32>,
    /// The GPUs that it reaches through PCIe switches alone.
    pub switch_peers: Vec<u32>,
    pub numa_node: Option<u32>,
    /// Ranges of the CPUs nearest to it, each from its first to its last.
    pub near_cpus: Vec<[u32; 2]>,
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
}

impl Inventory {
    pub fn cards(&self) -> BTreeSet<&GpuUuid> {
        self.gpus.iter().map(Gpu::card).collect()
    }

    /// The CPUs and memory that jobs may use, less what processes outside remuda are using.
    pub fn usable(&self) -> (Cpus, Bytes) {
        (self.cpus - self.outside_cpus, self.memory - self.outside_memory_bytes)
    }

    /// Whether the node has a feature that `--constraint` asks for.
    ///
    /// A feature is a label's key, one of the words of a label's value, or a GPU model. `a|b` is either.
    pub fn has_feature(&self, wanted: &str) -> bool {
        let in_label = |(key, value): (&String, &String), name: &str| {
            (key == name && yes_or_no(value) != Ok(false))
                || value.split_whitespace().any(|word| word == name)
        };
        wanted.split('|').any(|name| self.labels.iter().any(|label| in_label(label, name)))
            || self.gpus.iter().any(|gpu| gpu.is_model(Some(wanted)))
    }
}

impl Gpu {
    pub fn new(uuid: GpuUuid, index: u32, model: Option<String>, memory: Option<Bytes>) -> Self {
        let topology = Topology::default();
        Self {
            uuid,
            index,
            model,
            memory,
            fault: None,
            withheld: None,
            slice_of: None,
            is_unified: false,
            has_hard_limit: false,
            topology,
        }
    }

    /// The physical device. A fault belongs to the card, and so affects all its MIG slices.
    pub fn card(&self) -> &GpuUuid {
        self.slice_of.as_ref().unwrap_or(&self.uuid)
    }

    /// The card's model, and a MIG slice's profile. Either may be empty.
    pub fn model_and_profile(&self) -> (&str, &str) {
        let name = self.model.as_deref().unwrap_or_default();
        name.split_once(" MIG ").unwrap_or((name, ""))
    }

    /// Whether a request is for such a MIG slice, and not merely for its card's model.
    pub fn is_profile(&self, wanted: &str) -> bool {
        let card = Self { model: Some(self.model_and_profile().0.to_owned()), ..self.clone() };
        wanted.split('|').any(|one| self.is_model(Some(one)) && !card.is_model(Some(one)))
    }

    /// Why the GPU takes no new job, if it takes none.
    pub fn unavailable_reason(&self) -> Option<&String> {
        self.fault.as_ref().or(self.withheld.as_ref())
    }

    /// Whether the GPU is of the wanted model.
    ///
    /// The match is by whole words, alone or run together: `a10` is no A100, and `rtx4090` is an RTX 4090.
    /// `a100|h100` matches either.
    pub fn is_model(&self, wanted: Option<&str>) -> bool {
        let Some(wanted) = wanted else { return true };
        let model_words: Vec<String> = words(self.model.as_deref().unwrap_or_default()).collect();
        let has = |word: String| {
            (1..=model_words.len())
                .flat_map(|run| model_words.windows(run))
                .any(|run| run.concat() == word)
        };
        wanted.split('|').any(|model| words(model).all(has))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_match_by_whole_words() {
        for (model, wanted, matches) in [
            ("NVIDIA H100 80GB HBM3", "h100", true),
            ("NVIDIA A100-SXM4-80GB", "A100-80gb", true),
            ("NVIDIA A100-SXM4-40GB", "a100-80gb", false),
            ("NVIDIA A100-SXM4-80GB", "a10", false),
            ("NVIDIA GeForce RTX 4090", "rtx4090", true),
            ("NVIDIA L40S", "l4", false),
            ("Tesla T4", "a10|t4", true),
        ] {
            let uuid = "GPU-1".parse().unwrap();
            let gpu = Gpu::new(uuid, 0, Some(model.into()), None);
            assert_eq!(gpu.is_model(Some(wanted)), matches, "{wanted} in {model}");
        }
    }
}
