//! The parts of a policy that act on what the machines are measured to do.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    base::units::Seconds,
    job::ending::StartFailureKind,
    node::{
        gpu_fault::{GpuFault, Severity},
        score::Points,
    },
};

words!(Choice {
    Best = "best",
    WeightedRandom = "weighted-random",
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scores {
    /// Without it, every node's learnt score is neutral, and none backs off.
    pub learn: bool,
    pub choice: Choice,
    pub success: Points,
    pub node_fault: Points,
    pub refused_connection: Points,
    pub timeout: Points,
    pub slow_start: Points,
    /// Pulls and transfers are no part of this.
    pub slow_after: Seconds,
    /// For each start, pull and transfer.
    pub in_flight: Points,
    /// For each image and input.
    pub cached: Points,
    pub half_life: Seconds,
    pub throttle: Points,
    pub back_off_base: Points,
    pub longest_back_off: Seconds,
    /// Across the cluster. 0 is no cap.
    pub most_starts: u32,
    pub most_transfers: u32,
}

impl Default for Scores {
    fn default() -> Self {
        Self {
            learn: true,
            choice: Choice::Best,
            success: Points(100),
            node_fault: Points::whole(-3),
            refused_connection: Points::whole(-4),
            timeout: Points::whole(-5),
            slow_start: Points(-500),
            slow_after: Seconds(20),
            in_flight: Points(-200),
            cached: Points::whole(1),
            half_life: Seconds::minutes(10),
            throttle: Points::whole(7),
            back_off_base: Points::whole(3),
            longest_back_off: Seconds::minutes(45),
            most_starts: 0,
            most_transfers: 0,
        }
    }
}

impl Scores {
    pub fn for_lapse(&self, lapse: StartFailureKind) -> Points {
        match lapse {
            StartFailureKind::Fault => self.node_fault,
            StartFailureKind::RefusedConnection => self.refused_connection,
            StartFailureKind::TimedOut => self.timeout,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// Each of these three takes its Xids out of their usual class.
    pub quarantine_xids: BTreeSet<u32>,
    pub fail_job_xids: BTreeSet<u32>,
    pub ignore_xids: BTreeSet<u32>,
    /// Of the cluster's cards. Unless it is 0, one card may always be.
    pub most_quarantined_percent: u32,
    /// A job is held once so many GPUs or nodes have gone bad under it within an hour. 0 is never.
    pub hold_after: u32,
}

impl Default for Health {
    fn default() -> Self {
        let [quarantine_xids, fail_job_xids, ignore_xids] = Default::default();
        Self {
            quarantine_xids,
            fail_job_xids,
            ignore_xids,
            most_quarantined_percent: 25,
            hold_after: 3,
        }
    }
}

impl Health {
    pub fn gravity(&self, symptom: GpuFault) -> Severity {
        match symptom {
            GpuFault::Xid(xid) if self.quarantine_xids.contains(&xid) => Severity::Quarantine,
            GpuFault::Xid(xid) if self.fail_job_xids.contains(&xid) => Severity::Contained,
            GpuFault::Xid(xid) if self.ignore_xids.contains(&xid) => Severity::Notice,
            GpuFault::Xid(xid) => Severity::of_xid(xid),
            _ => Severity::Quarantine,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packing {
    pub by_use: bool,
    /// What the predicted utilisations on one GPU must sum to less than.
    pub under_percent: u32,
    pub overlap: bool,
}

impl Default for Packing {
    fn default() -> Self {
        Self { by_use: false, under_percent: 130, overlap: false }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idle {
    pub warn_after: Option<Seconds>,
    pub stop_after: Option<Seconds>,
    pub below_percent: u32,
}

impl Default for Idle {
    fn default() -> Self {
        Self { warn_after: None, stop_after: None, below_percent: 5 }
    }
}
