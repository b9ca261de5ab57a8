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

pub const RACK: &str = "rack";

/// `KEY=VALUE`, with commas between them.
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

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Inventory {
    pub hostname: String,
    /// Where tasks on other nodes reach its tasks.
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    /// What jobs may use, after the host's reserve.
    pub cpus: Cpus,
    /// What jobs may use, after the host's reserve.
    #[serde(rename = "memory_bytes")]
    pub memory: Bytes,
    /// The parts of those two that processes outside remuda keep taking.
    pub outside_cpus: Cpus,
    pub outside_memory_bytes: Bytes,
    pub scoring: NodeScoring,
    pub gpus: Vec<Gpu>,
    /// Set by the admin. `rack` says which nodes are near each other.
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
    /// The GPUs, CPUs and memory are pretended.
    pub fake: bool,
    /// Why some or all GPUs are not listed.
    pub gpu_fault: Option<String>,
    /// Why the node can start no job.
    pub fault: Option<String>,
    /// What jobs here must do without.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Gpu {
    pub uuid: GpuUuid,
    /// NVML's index, for people to read. It can change at a reboot.
    pub index: u32,
    pub model: Option<String>,
    #[serde(rename = "memory_bytes")]
    pub memory: Option<Bytes>,
    /// What is wrong with it, so that it takes no job.
    pub fault: Option<String>,
    /// Who else is on it, so that it takes no new job.
    pub withheld: Option<String>,
    /// For a MIG slice, its card, whose index it has too.
    pub slice_of: Option<GpuUuid>,
    /// Its memory is the host's.
    pub is_unified: bool,
    /// The driver can hold a task to its part of the memory.
    #[serde(default)]
    pub has_hard_limit: bool,
    pub topology: Topology,
}

/// Other GPUs are given by index.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Topology {
    pub nvlink_peers: Vec<u32>,
    /// Those that it reaches through PCIe switches alone.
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

    /// What jobs may use as things are.
    pub fn usable(&self) -> (Cpus, Bytes) {
        (self.cpus - self.outside_cpus, self.memory - self.outside_memory_bytes)
    }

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

    /// The physical device. Faults are its, and so strike all its slices.
    pub fn card(&self) -> &GpuUuid {
        self.slice_of.as_ref().unwrap_or(&self.uuid)
    }

    /// Its card's model, and a MIG slice's profile. Either may be empty.
    pub fn model_and_profile(&self) -> (&str, &str) {
        let name = self.model.as_deref().unwrap_or_default();
        name.split_once(" MIG ").unwrap_or((name, ""))
    }

    /// Whether a request is for such a MIG slice, and not merely for its card's model.
    pub fn is_profile(&self, wanted: &str) -> bool {
        let card = Self { model: Some(self.model_and_profile().0.to_owned()), ..self.clone() };
        wanted.split('|').any(|one| self.is_model(Some(one)) && !card.is_model(Some(one)))
    }

    /// Why it takes no new job.
    pub fn hindrance(&self) -> Option<&String> {
        self.fault.as_ref().or(self.withheld.as_ref())
    }

    /// Matches whole words, alone or run together: `a10` is no A100, and `rtx4090` is an RTX 4090.
    /// `a100|h100` matches either.
    pub fn is_model(&self, wanted: Option<&str>) -> bool {
        let Some(wanted) = wanted else { return true };
        let own: Vec<String> = words(self.model.as_deref().unwrap_or_default()).collect();
        let has = |word: String| {
            (1..=own.len()).flat_map(|run| own.windows(run)).any(|run| run.concat() == word)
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
