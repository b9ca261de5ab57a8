//! Pretended GPUs, for trying remuda on a machine that has none.

use std::str::FromStr;

use remuda_common::{
    ids::NodeName,
    inventory::Gpu,
    mistake::{Mistake, excerpt, quoted},
    telemetry::GpuReading,
    units::{Bytes, Cpus},
};

use super::Probe;

const MOST: usize = 64;

/// Each GPU's model and memory, from `4` or `A100:80G:4,T4:16G:1`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FakeGpus(Vec<(String, Bytes)>);

impl FromStr for FakeGpus {
    type Err = Mistake;

    fn from_str(text: &str) -> Result<Self, Mistake> {
        let malformed = || {
            Mistake::new(format!("{} does not describe 1 to {MOST} GPUs", quoted(text)))
                .hint("write a count such as `4`, or a list such as `A100:80G:4,T4:16G:1`")
        };
        let mut gpus = Vec::new();
        for group in text.split(',') {
            let (model, memory, count) = match group.split(':').map(str::trim).collect::<Vec<_>>()[..]
            {
                [count] => ("A100", Bytes::gib(80), count),
                [model, memory, count] if !model.is_empty() => (model, memory.parse()?, count),
                _ => return Err(malformed()),
            };
            let count = count.parse().ok().filter(|count| (1..=MOST - gpus.len()).contains(count));
            gpus.extend(vec![(excerpt(model, 64), memory); count.ok_or_else(malformed)?]);
        }
        Ok(Self(gpus))
    }
}

impl FakeGpus {
    pub(crate) fn capacity(&self) -> (Cpus, Bytes) {
        let count = self.0.len() as u64;
        (Cpus::whole(12 * count), Bytes::gib(96 * count))
    }

    /// Nothing is measured, so every reading is missing.
    pub(crate) fn probe(&self, node: &NodeName) -> Probe {
        let gpus = self.0.iter().zip(0..).filter_map(|((model, memory), index)| {
            let uuid = format!("GPU-{node}-{index}").parse().ok()?;
            let (model, memory) = (Some(model.clone()), Some(*memory));
            Some(GpuReading::unmeasured(Gpu::new(uuid, index, model, memory)))
        });
        Probe { gpus: gpus.collect(), ..Probe::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_each_gpu_its_model_and_memory() {
        let gpus: FakeGpus = "A100:80G:2, T4:16G:1".parse().unwrap();
        let a100 = ("A100".to_owned(), Bytes::gib(80));
        assert_eq!(gpus.0, [a100.clone(), a100, ("T4".to_owned(), Bytes::gib(16))]);
        assert_eq!(gpus.capacity(), (Cpus::whole(36), Bytes::gib(288)));
        for bad in ["", "0", "65", "64,1", "-1", "A100:4", "A100:80:4"] {
            assert!(bad.parse::<FakeGpus>().is_err(), "{bad}");
        }
    }
}
