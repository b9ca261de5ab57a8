//! The `[health]` table: how GPU faults are handled.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::node::gpu_fault::{GpuFault, Severity};

/// How GPU faults are handled. An Xid in one of the three lists loses its usual severity.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// Xids that quarantine the GPU.
    pub quarantine_xids: BTreeSet<u32>,
    /// Xids that fail the job, and leave the GPU in service.
    pub fail_job_xids: BTreeSet<u32>,
    /// Xids that are only recorded as events.
    pub ignore_xids: BTreeSet<u32>,
    /// The maximum percentage of the cluster's cards in quarantine. Unless it is 0, one card can
    /// always be quarantined.
    pub most_quarantined_percent: u32,
    /// A job is held once this many GPUs or nodes have failed under it within an hour. 0 means
    /// never.
    pub hold_after: u32,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            quarantine_xids: BTreeSet::new(),
            fail_job_xids: BTreeSet::new(),
            ignore_xids: BTreeSet::new(),
            most_quarantined_percent: 25,
            hold_after: 3,
        }
    }
}

impl Health {
    /// How serious `fault` is under this policy.
    pub fn severity(&self, fault: GpuFault) -> Severity {
        match fault {
            GpuFault::Xid(xid) if self.quarantine_xids.contains(&xid) => Severity::Quarantine,
            GpuFault::Xid(xid) if self.fail_job_xids.contains(&xid) => Severity::Contained,
            GpuFault::Xid(xid) if self.ignore_xids.contains(&xid) => Severity::Notice,
            GpuFault::Xid(xid) => Severity::of_xid(xid),
            _ => Severity::Quarantine,
        }
    }
}
