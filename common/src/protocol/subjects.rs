//! NATS subjects. A node's name is always the last token of a subject, so NATS permissions can
//! restrict each node to its own subjects.

use crate::base::ids::{JobId, NodeName};

/// A family of subjects, with one subject for each node.
#[derive(Debug, Clone, Copy)]
pub struct PerNode(&'static str);

impl PerNode {
    /// The subject for `node`.
    pub fn of(self, node: &NodeName) -> String {
        format!("{}.{node}", self.0)
    }

    /// The wildcard that matches every node's subject.
    pub fn all(self) -> String {
        format!("{}.*", self.0)
    }

    /// The node that `subject` names, if the subject belongs to this family.
    pub fn node_in(self, subject: &str) -> Option<NodeName> {
        subject.strip_prefix(self.0)?.strip_prefix('.')?.parse().ok()
    }
}

// Monitoring tools may rely on the subjects in this first group.

pub const HEARTBEAT: PerNode = PerNode("remuda.heartbeat");
pub const NODE_USAGE: PerNode = PerNode("remuda.metrics.node");
pub const NODE_EVENTS: PerNode = PerNode("remuda.events.node");
pub const CLUSTER_USAGE: &str = "remuda.metrics.cluster";

pub fn job_events(job: JobId) -> String {
    format!("remuda.events.job.{job}")
}

/// The only subjects that a monitoring credential may subscribe to.
pub const MONITORED: [&str; 3] = ["remuda.heartbeat.>", "remuda.metrics.>", "remuda.events.>"];

// The subjects below are private to coordinators and agents, and may change in any release.

/// An agent reports the attempts on its node.
pub const REPORT: PerNode = PerNode("remuda.control.report");
/// An agent asks for what it needs to launch an attempt.
pub const LAUNCH: PerNode = PerNode("remuda.control.launch");
/// The leader sends a node its desired set.
pub const DESIRED: PerNode = PerNode("remuda.control.desired");
/// The leader asks an agent for part of a log.
pub const LOG: PerNode = PerNode("remuda.control.log");
/// The leader asks an agent to open an interactive session to an attempt.
pub const SESSION: PerNode = PerNode("remuda.control.dial");
/// The leader sends an agent a command.
pub const COMMAND: PerNode = PerNode("remuda.control.errand");
/// The prefix of the subjects on which an agent receives replies.
pub const NODE_INBOX: PerNode = PerNode("_INBOX.node");
/// The leader renews the leases of a node's attempts. This is an answer, so it goes to the inbox.
pub fn lease_renewals(node: &NodeName) -> String {
    format!("{}.lease", NODE_INBOX.of(node))
}
/// A coordinator that has just started asks every agent to report.
pub const ROLL_CALL: &str = "remuda.control.roll-call";
/// The leader's heartbeat, in a cluster with several heads. An agent that stops receiving it knows
/// that its NATS server may be cut off from the others.
pub const LEADER_HEARTBEAT: &str = "remuda.control.pulse";
