//! The GPU memory that Linux counts as the host's. On Grace machines each GPU's memory is a NUMA node
//! of its own. Everything here blocks.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use remuda_common::base::units::Bytes;

use crate::gpu::MemoryTotals;

/// The NUMA nodes that are the memory of GPUs.
pub struct GpuNumaNodes {
    /// The root of the file system, which tests replace.
    root: PathBuf,
    /// The kernel's list of the NUMA nodes that have memory, when the driver was last asked.
    with_memory: String,
    /// The kernel's list of the NUMA nodes that have CPUs, at the same time.
    with_cpus: String,
    nodes: BTreeSet<u32>,
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows a word in one of the kernel's tables.
fn number_after(table: &str, word: &str) -> Option<u64> {
    table.split_whitespace().skip_while(|other| *other != word).nth(1)?.parse().ok()
}

impl GpuNumaNodes {
    pub fn new(root: PathBuf) -> Self {
        Self { root, with_memory: String::new(), with_cpus: String::new(), nodes: BTreeSet::new() }
    }

    /// Asking the driver wakes each GPU. So it is asked only when memory has come or gone, and some NUMA
    /// node has no CPU.
    fn refresh(&mut self, numa: &Path) {
        let with_memory = read(&numa.join("has_memory"));
        let with_cpus = read(&numa.join("has_cpu"));
        if with_memory == self.with_memory && with_cpus == self.with_cpus {
            return;
        }
        self.nodes.clear();
        if with_memory != with_cpus {
            let gpus = fs::read_dir(self.root.join("proc/driver/nvidia/gpus"));
            for gpu in gpus.into_iter().flatten().flatten() {
                let node = number_after(&read(&gpu.path().join("numa_status")), "Node:");
                self.nodes.extend(node.and_then(|node| u32::try_from(node).ok()));
            }
        }
        self.with_memory = with_memory;
        self.with_cpus = with_cpus;
    }

    pub fn memory(&mut self) -> MemoryTotals {
        let numa = self.root.join("sys/devices/system/node");
        self.refresh(&numa);
        let mut memory = MemoryTotals::default();
        for node in &self.nodes {
            let table = read(&numa.join(format!("node{node}/meminfo")));
            let size = |key| Bytes::kib(number_after(&table, key).unwrap_or(0));
            memory.total += size("MemTotal:");
            memory.available += size("MemFree:") + size("Active(file):") + size("Inactive(file):");
        }
        memory
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpus_numa_node_counts_once_it_is_online_and_a_memory_expander_does_not() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write(
            "proc/driver/nvidia/gpus/0009:01:00.0/numa_status",
            "Node:      1\nStatus:    online\n",
        );
        write(
            "proc/driver/nvidia/gpus/0019:01:00.0/numa_status",
            "Node:      -1\nStatus:    disabled\n",
        );
        for node in 0..3 {
            let table = format!("Node {node} MemTotal:  9000 kB\nNode {node} MemFree:  2000 kB\n");
            write(&format!("sys/devices/system/node/node{node}/meminfo"), &table);
        }
        write("sys/devices/system/node/has_cpu", "0\n");
        write("sys/devices/system/node/has_memory", "0\n");
        let mut nodes = GpuNumaNodes::new(root.path().into());
        assert_eq!(nodes.memory(), MemoryTotals::default());
        write("sys/devices/system/node/has_memory", "0-2\n");
        assert_eq!(
            nodes.memory(),
            MemoryTotals { total: Bytes::kib(9000), available: Bytes::kib(2000) }
        );
    }
}
