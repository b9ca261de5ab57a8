//! How a GPU is connected to the others, and to the CPUs.

use std::ffi::c_ulong;

use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel},
};
use remuda_common::node::inventory::Topology;

use super::raw;

const MAX_CPUS: u32 = 4096;

/// The runs of set bits in a mask of CPUs, each as its first and last CPU.
fn ranges(mask: &[c_ulong]) -> Vec<[u32; 2]> {
    let is_set = |cpu: &u32| {
        mask.get((cpu / c_ulong::BITS) as usize)
            .is_some_and(|word| word >> (cpu % c_ulong::BITS) & 1 == 1)
    };
    let cpus: Vec<_> = (0..MAX_CPUS).filter(is_set).collect();
    cpus.chunk_by(|a, b| a + 1 == *b).map(|run| [run[0], run[run.len() - 1]]).collect()
}

/// Reads the topology of the GPU at `index`, one of `count` GPUs.
pub fn read(nvml: &Nvml, device: &Device<'_>, index: u32, count: u32) -> Topology {
    let mask = device.cpu_affinity((MAX_CPUS / c_ulong::BITS) as usize).unwrap_or_default();
    let mut topology = Topology {
        numa_node: raw::numa_node(nvml, device),
        near_cpus: ranges(&mask),
        ..Topology::default()
    };
    for peer in (0..count).filter(|peer| *peer != index) {
        let Ok(other) = nvml.device_by_index(peer) else { continue };
        let has_nvlink =
            matches!(device.p2p_status(&other, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok));
        let ancestor = device.topology_common_ancestor(other);
        let shares_a_switch = matches!(
            ancestor,
            Ok(TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple)
        );
        if has_nvlink {
            topology.nvlink_peers.push(peer);
        }
        if shares_a_switch {
            topology.switch_peers.push(peer);
        }
    }
    topology
}
