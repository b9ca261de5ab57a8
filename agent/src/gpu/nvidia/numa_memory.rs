//! The GPU memory that Linux counts as the host's. On Grace machines each GPU's memory is a NUMA node
//! of its own. Everything here blocks.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use remuda_common::base::units::Bytes;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Memory {
    pub total: Bytes,
    pub available: Bytes,
}

pub(crate) struct GpuNodes {
    /// `/`, except in tests.
    root: PathBuf,
    /// The NUMA nodes with memory and with CPUs, as they were when the driver was last asked.
    layout: [String; 2],
    nodes: BTreeSet<u32>,
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows a word in one of the kernel's tables.
fn number_after(table: &str, word: &str) -> Option<u64> {
    table.split_whitespace().skip_while(|other| *other != word).nth(1)?.parse().ok()
}

impl GpuNodes {
    pub fn new(root: PathBuf) -> Self {
        Self { root, layout: Default::default(), nodes: BTreeSet::new() }
    }

    /// Asking wakes each GPU, so it is done only when memory has come or gone, and some node has no CPU.
    fn ask_the_driver(&mut self, numa: &Path) {
        let layout = ["has_memory", "has_cpu"].map(|name| read(&numa.join(name)));
        if layout == self.layout {
            return;
        }
        self.nodes.clear();
        if layout[0] != layout[1] {
            let gpus = fs::read_dir(self.root.join("proc/driver/nvidia/gpus"));
            for gpu in gpus.into_iter().flatten().flatten() {
                let node = number_after(&read(&gpu.path().join("numa_status")), "Node:");
                self.nodes.extend(node.and_then(|node| u32::try_from(node).ok()));
            }
        }
        self.layout = layout;
    }

    pub fn memory(&mut self) -> Memory {
        let numa = self.root.join("sys/devices/system/node");
        self.ask_the_driver(&numa);
        let mut memory = Memory::default();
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
        let mut nodes = GpuNodes::new(root.path().into());
        assert_eq!(nodes.memory(), Memory::default());
        write("sys/devices/system/node/has_memory", "0-2\n");
        assert_eq!(nodes.memory(), Memory { total: Bytes::kib(9000), available: Bytes::kib(2000) });
    }
}
