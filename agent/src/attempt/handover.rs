//! Decides when a task that has been placed behind another on one GPU may start.

use std::collections::BTreeSet;

use remuda_common::{
    base::{ids::AttemptId, units::Bytes},
    protocol::{
        agent::{Assignment, Handover},
        telemetry::NodeUsage,
    },
};
use tokio::sync::watch;

const QUIET_BELOW_PERCENT: u32 = 10;
/// The GPU must be quiet in this many samples in a row.
const QUIET_SAMPLES: u32 = 2;

/// Whether the GPU is quiet, and both it and the node have room for the new task beside the old one.
/// Returns `None` if a reading is missing.
fn is_ready(
    usage: &NodeUsage,
    assignment: &Assignment,
    handover: Handover,
    memory: Bytes,
) -> Option<bool> {
    let reading = usage.gpus.iter().find(|reading| assignment.gpus.contains(&reading.gpu.uuid))?;
    let old_task = usage.attempts.iter().find(|other| other.id() == handover.from)?;
    // A task that has not been busy yet is still warming up.
    let has_been_busy = old_task.so_far.after_busy_s.is_some();
    let is_quiet = reading.utilization_percent? < QUIET_BELOW_PERCENT;
    let fits_gpu = reading.gpu.memory? - reading.memory_used_bytes? >= handover.gpu_memory?;
    let fits_node = usage.host.memory_total_bytes - usage.host.memory_used_bytes >= memory;
    Some(has_been_busy && is_quiet && fits_gpu && fits_node)
}

/// Watches the tasks that others are waiting to follow.
pub struct HandoverWatch {
    pub usage: watch::Receiver<Option<NodeUsage>>,
    /// The attempts on the node that hold resources.
    pub live_attempts: watch::Receiver<BTreeSet<AttemptId>>,
}

impl HandoverWatch {
    /// Waits until the old task has ended, or has gone quiet and left room for one with this much memory.
    pub async fn wait(&self, assignment: &Assignment, memory: Bytes) {
        let Some(handover) = assignment.follows else { return };
        let mut usage = self.usage.clone();
        usage.mark_unchanged();
        let quiet = async {
            let mut quiet_samples = 0;
            while quiet_samples < QUIET_SAMPLES && usage.changed().await.is_ok() {
                let sample = usage.borrow_and_update();
                let ready =
                    sample.as_ref().and_then(|usage| is_ready(usage, assignment, handover, memory));
                quiet_samples = if ready == Some(true) { quiet_samples + 1 } else { 0 };
            }
        };
        let mut live_attempts = self.live_attempts.clone();
        let ended =
            async { drop(live_attempts.wait_for(|live| !live.contains(&handover.from)).await) };
        tokio::select! {
            () = quiet => {}
            () = ended => {}
        }
    }
}
