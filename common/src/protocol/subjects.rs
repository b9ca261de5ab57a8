//! NATS subjects. A node's name is always the last token, so permissions can pin it.

use crate::base::ids::{JobId, NodeName};

/// A family of subjects with one for each node.
#[derive(Debug, Clone, Copy)]
pub struct PerNode(&'static str);

impl PerNode {
    pub fn of(self, node: &NodeName) -> String {
        format!("{}.{node}", self.0)
    }

    pub fn all(self) -> String {
        format!("{}.*", self.0)
    }

    pub fn node_in(self, subject: &str) -> Option<NodeName> {
        subject.strip_prefix(self.0)?.strip_prefix('.')?.parse().ok()
    }
}

pub const HEARTBEAT: PerNode = PerNode("remuda.heartbeat");
pub const NODE_USAGE: PerNode = PerNode("remuda.metrics.node");
pub const NODE_EVENTS: PerNode = PerNode("remuda.events.node");
pub const CLUSTER_USAGE: &str = "remuda.metrics.cluster";

pub fn job_events(job: JobId) -> String {
    format!("remuda.events.job.{job}")
}

/// All that a monitoring credential may subscribe to.
pub const MONITORED: [&str; 3] = ["remuda.heartbeat.>", "remuda.metrics.>", "remuda.events.>"];

// The rest is between coordinators and agents, and may change in any release.

pub const REPORT: PerNode = PerNode("remuda.control.report");
pub const LAUNCH: PerNode = PerNode("remuda.control.launch");
pub const DESIRED: PerNode = PerNode("remuda.control.desired");
pub const LOG: PerNode = PerNode("remuda.control.log");
pub const DIAL: PerNode = PerNode("remuda.control.dial");
pub const ERRAND: PerNode = PerNode("remuda.control.errand");
pub const NODE_INBOX: PerNode = PerNode("_INBOX.node");
/// A coordinator that has just started asks every agent to speak.
pub const ROLL_CALL: &str = "remuda.control.roll-call";
/// A leader among several heads says that it is there, so that an agent notices a server that is cut off.
pub const PULSE: &str = "remuda.control.pulse";
