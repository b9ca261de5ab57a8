//! Messages between the coordinator and agents. Any of them may be lost, repeated or late.
//!
//! The coordinator sends each node a [`DesiredSet`], and the node's agent sends back a [`Report`].
//! Both describe the whole node, so the next message repairs the loss of an earlier one. The other
//! messages are requests with replies: for a [`Launch`], a log, a session or an [`AgentCommand`].

mod command;
mod desired;
mod endpoint;
mod fence;
mod launch;
mod logs;
mod report;
mod results;
mod session;

pub use self::{
    command::AgentCommand,
    desired::{Assignment, DesiredSet, Generation, Handover, StopCause, StopOrder},
    endpoint::ApiEndpoint,
    fence::{Fence, LeaseRenewal},
    launch::{Colocated, InitMode, Launch, LaunchReply, Network, Staging, UpstreamArtifacts},
    logs::{LOG_WAIT, LogRead, LogRequest, LogStatus, MAX_LOG_REPLY},
    report::{Ended, LastSet, Observed, Progress, Release, Report},
    results::{
        CHECKPOINT_SETTLE_TIME, CheckpointReport, CheckpointStatus, KeptReport, KeptVerdict,
    },
    session::{SESSION_PROTOCOL, SessionRequest},
};
