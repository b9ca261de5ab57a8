//! When a task that has been placed behind another may have the GPU.

use remuda_common::{
    base::units::Bytes,
    protocol::{
        agent::{Assignment, Handover},
        telemetry::NodeUsage,
    },
};

use crate::Node;

const QUIET_BELOW_PERCENT: u32 = 10;
const QUIET_READINGS: u32 = 2;

/// Whether the GPU is quiet, and both it and the host have room for the newcomer beside the other.
fn is_ready(
    usage: &NodeUsage,
    assignment: &Assignment,
    handover: Handover,
    memory: Bytes,
) -> Option<bool> {
    let reading = usage.gpus.iter().find(|reading| assignment.gpus.contains(&reading.gpu.uuid))?;
    let other = usage.attempts.iter().find(|other| other.id() == handover.from)?;
    // One that has not been busy yet is still warming up.
    Some(
        other.so_far.after_busy_s.is_some()
            && reading.utilization_percent? < QUIET_BELOW_PERCENT
            && reading.gpu.memory? - reading.memory_used_bytes? >= handover.gpu_memory?
            && usage.host.memory_total_bytes - usage.host.memory_used_bytes >= memory,
    )
}

pub(crate) async fn wait(node: &Node, assignment: &Assignment, memory: Bytes) {
    let Some(handover) = assignment.follows else { return };
    let mut usage = node.usage.subscribe();
    let mut present = node.present.subscribe();
    let quiet = async {
        let mut readings = 0;
        while readings < QUIET_READINGS && usage.changed().await.is_ok() {
            let is_ready = usage
                .borrow_and_update()
                .as_ref()
                .and_then(|usage| is_ready(usage, assignment, handover, memory));
            readings = if is_ready == Some(true) { readings + 1 } else { 0 };
        }
    };
    let gone = async { drop(present.wait_for(|present| !present.contains(&handover.from)).await) };
    tokio::select! {
        () = quiet => {}
        () = gone => {}
    }
}
