//! Divides the node's process table among its tasks. A thread takes an entry as a process does.
//!
//! Tasks together may use three quarters of the table, so the node's own services can always start a
//! process. A third of that is divided evenly among as many tasks as a node can have. The rest goes by
//! each task's part of the node's CPUs and memory.

use std::{fs, io, num::NonZeroU32};

use remuda_common::base::{
    limits::ATTEMPTS_PER_NODE,
    units::{Bytes, Cpus},
};

use super::status::NodeSize;
use crate::base::Capacity;

/// Enough for the init's threads and a shell.
const MIN_PER_TASK: u64 = 16;

/// Works out each task's limit on processes.
#[derive(Clone, Copy)]
pub struct ProcessLimits {
    node: Capacity,
    /// The admin's figure for all tasks together.
    configured: Option<NonZeroU32>,
}

/// The size of the process table, which an admin may change at any time. This blocks.
fn table_size() -> io::Result<u64> {
    let read = |name: &str| -> io::Result<u64> {
        let text = fs::read_to_string(format!("/proc/sys/kernel/{name}"))?;
        text.trim().parse().map_err(io::Error::other)
    };
    Ok(read("pid_max")?.min(read("threads-max")?))
}

impl ProcessLimits {
    pub fn new(size: NodeSize, configured: Option<NonZeroU32>) -> Self {
        // A part of a made-up node says nothing about how many threads a task's real CPUs can use.
        let node = if size.is_pretended { size.total } else { size.offered };
        Self { node, configured }
    }

    /// This blocks.
    pub fn of_task(&self, cpus: Cpus, memory: Bytes) -> io::Result<u64> {
        let table = table_size()?;
        let for_all_tasks = match self.configured {
            Some(configured) => u64::from(configured.get()).min(table),
            None => table / 4 * 3,
        };
        Ok(divide(for_all_tasks, Capacity { cpus, memory }, self.node))
    }
}

fn divide(for_all_tasks: u64, task: Capacity, node: Capacity) -> u64 {
    let third = for_all_tasks / 3;
    let even_part = (third / u64::from(ATTEMPTS_PER_NODE)).max(MIN_PER_TASK);
    let part_by = |of_task: u64, of_node: u64| {
        let fraction = of_task as f64 / of_node.max(1) as f64;
        (third as f64 * fraction.min(1.0)) as u64
    };
    even_part + part_by(task.cpus.0, node.cpus.0) + part_by(task.memory.0, node.memory.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: Capacity = Capacity { cpus: Cpus(128_000), memory: Bytes::gib(1024) };

    fn one_of(tasks: u64) -> Capacity {
        Capacity { cpus: NODE.cpus.share(1, tasks), memory: NODE.memory.share(1, tasks) }
    }

    #[test]
    fn the_tasks_of_a_full_node_stay_within_the_total() {
        for total in [24_576, 3_145_728] {
            for tasks in [1, 8, 100, u64::from(ATTEMPTS_PER_NODE)] {
                assert!(tasks * divide(total, one_of(tasks), NODE) <= total, "{tasks} of {total}");
            }
        }
    }

    #[test]
    fn an_eighth_of_a_usual_node_has_room_for_any_training() {
        assert_eq!(divide(3_145_728, one_of(8), NODE), 264_192);
    }
}
