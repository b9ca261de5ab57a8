//! Decisions, as the journal keeps them. Applying one never asks a policy anything.

use std::{collections::BTreeSet, sync::Arc};

use remuda_common::{
    api::booking::Booking,
    base::{
        ids::{AttemptId, BookingId, GpuUuid, JobId, NodeName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        array::Array,
        bundle::Saved,
        ending::{Ending, Exit},
        network::Ports,
        resource_usage::ResourceUsage,
        spec::Accepted,
        state::JobState,
    },
    node::{
        gpu_fault::{Incident, Quarantine},
        inventory::Inventory,
        maintenance::{Drain, LabelChanges},
        resources::Resources,
        score::ScoreParts,
    },
    policy::Policy,
    protocol::agent::Handover,
};
use serde::{Deserialize, Serialize};

use crate::{
    State,
    dependencies::Outcome,
    job::{Claim, Stop},
    node::Liveness,
    reputation::{Reputation, Score},
};

/// What one attempt holds. It stays the same for the whole attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The role's position in the job.
    pub role: usize,
    pub node: NodeName,
    pub gpus: Vec<GpuUuid>,
    /// Of each of those GPUs.
    pub gpu_share: Gpus,
    /// Its part of all their memory.
    pub gpu_memory: Bytes,
    pub cpus: Cpus,
    pub memory: Bytes,
    /// What the node scored when it was chosen.
    #[serde(with = "crate::compact")]
    pub score: ScoreParts,
    /// The attempt whose room it takes over, and which still has that for now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<Handover>,
}

impl Grant {
    pub fn gpu_amount(&self) -> Gpus {
        self.gpu_share.share(self.gpus.len() as u64, 1)
    }

    pub fn resources(&self) -> Resources {
        Resources {
            gpus: self.gpu_amount(),
            gpu_memory: self.gpu_memory,
            cpus: self.cpus,
            memory: self.memory,
        }
    }
}

/// What one attempt's end means for its job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NextAction {
    /// Other tasks still hold resources, and nothing changes for them.
    GoOn,
    StopTheRest(Stop),
    /// It was the last, and the job goes back to its place in the queue.
    Requeue(Stop),
    Finish(Ending),
    /// What becomes of one task of an array. The others go on.
    OfTask(Stop),
    /// It was one of two copies of a task, and the other counts.
    Withdrawn,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    JobSubmitted {
        at: Timestamp,
        job: JobId,
        accepted: Arc<Accepted>,
        predicted: Seconds,
        held_by: Option<UserName>,
        /// Of the jobs that it depends on and that have ended already.
        outcomes: Vec<Outcome>,
    },
    JobAmended {
        job: JobId,
        accepted: Arc<Accepted>,
        predicted: Seconds,
    },
    JobHeld {
        job: JobId,
        by: UserName,
    },
    JobReleased {
        at: Timestamp,
        job: JobId,
    },
    /// With the indexes that are left, if its array follows another task by task.
    DependenciesMet {
        at: Timestamp,
        job: JobId,
        array: Option<Array>,
    },
    /// Every unit whose back-off has passed is in the queue again. Unfit nodes whose time is up get another chance.
    BackOffEnded {
        at: Timestamp,
        job: JobId,
    },
    TaskDuplicated {
        at: Timestamp,
        job: JobId,
        task: u32,
        grant: Grant,
    },
    /// Its room is wanted.
    DuplicateDropped {
        attempt: AttemptId,
    },
    AttemptWarned {
        attempt: AttemptId,
    },
    /// One grant for each task of the unit, in order.
    JobPlaced {
        at: Timestamp,
        job: JobId,
        task: Option<u32>,
        grants: Vec<Grant>,
        /// For each grant, if the tasks must reach each other.
        ports: Vec<Ports>,
        sheltered_until: Option<Timestamp>,
    },
    /// With its node's new score.
    AttemptStarted {
        at: Timestamp,
        attempt: AttemptId,
        score: Option<Score>,
    },
    /// With no time, the warning is lifted.
    IdleWarning {
        job: JobId,
        task: Option<u32>,
        at: Option<Timestamp>,
    },
    /// A card or a node has gone bad under it.
    JobHarmed {
        at: Timestamp,
        job: JobId,
        to: String,
    },
    /// `stop` is what follows if the request reaches the tasks in time. With no `task`, it is for all.
    StopRequested {
        job: JobId,
        task: Option<u32>,
        stop: Stop,
    },
    /// A job that has been told to stop loses the rest of its grace period.
    JobKilled {
        job: JobId,
    },
    AttemptEnded {
        at: Timestamp,
        attempt: AttemptId,
        exit: Exit,
        log_bytes: Bytes,
        saved: Option<Box<Saved>>,
        #[serde(with = "crate::compact")]
        used: Option<Box<ResourceUsage>>,
        then: NextAction,
    },
    /// A job that held nothing has ended.
    JobEnded {
        at: Timestamp,
        job: JobId,
        ending: Ending,
    },
    JobWidened {
        job: JobId,
        width: u32,
    },
    RoomClaimed {
        job: JobId,
        claim: Claim,
    },
    ClaimDropped {
        job: JobId,
        position: usize,
    },
    PolicySet {
        policy: Arc<Policy>,
    },
    Booked {
        booking: Booking,
    },
    BookingClosed {
        at: Timestamp,
        booking: BookingId,
    },
    NodeDescribed {
        node: NodeName,
        inventory: Arc<Inventory>,
    },
    NodeLiveness {
        node: NodeName,
        liveness: Liveness,
    },
    NodeScored {
        node: NodeName,
        reputation: Reputation,
    },
    /// With the attempts that get a note of it.
    #[serde(rename = "incident_heard")]
    IncidentHandled {
        node: NodeName,
        incident: Incident,
        noted: Vec<AttemptId>,
    },
    GpuQuarantined {
        node: NodeName,
        card: GpuUuid,
        quarantine: Quarantine,
    },
    GpuResumed {
        node: NodeName,
        card: GpuUuid,
    },
    /// Of the node, or of one card. With no drain, it is back in service.
    DrainSet {
        node: NodeName,
        card: Option<GpuUuid>,
        drain: Option<Drain>,
    },
    /// All that operators have changed of its labels.
    NodeLabelled {
        node: NodeName,
        labels: LabelChanges,
    },
    NodeRemoved {
        node: NodeName,
    },
}

/// An event, with what others need to know of its effect.
#[derive(Debug, Clone)]
pub struct Decision {
    pub event: Event,
    /// Those whose room or desired set it may have changed.
    pub nodes: Vec<NodeName>,
    /// Its job's state, if that is new.
    pub became: Option<JobState>,
}

impl Event {
    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::JobSubmitted { job, .. }
            | Self::JobPlaced { job, .. }
            | Self::StopRequested { job, .. }
            | Self::JobKilled { job }
            | Self::JobEnded { job, .. }
            | Self::JobWidened { job, .. }
            | Self::IdleWarning { job, .. }
            | Self::JobHarmed { job, .. }
            | Self::JobAmended { job, .. }
            | Self::JobHeld { job, .. }
            | Self::JobReleased { job, .. }
            | Self::DependenciesMet { job, .. }
            | Self::BackOffEnded { job, .. }
            | Self::TaskDuplicated { job, .. }
            | Self::RoomClaimed { job, .. }
            | Self::ClaimDropped { job, .. } => Some(*job),
            Self::AttemptStarted { attempt, .. }
            | Self::AttemptEnded { attempt, .. }
            | Self::DuplicateDropped { attempt }
            | Self::AttemptWarned { attempt } => Some(attempt.job),
            _ => None,
        }
    }

    pub fn finished_job(&self) -> Option<JobId> {
        self.job().filter(|_| {
            matches!(
                self,
                Self::JobEnded { .. } | Self::AttemptEnded { then: NextAction::Finish(_), .. }
            )
        })
    }

    pub fn node(&self) -> Option<&NodeName> {
        match self {
            Self::NodeDescribed { node, .. }
            | Self::NodeLiveness { node, .. }
            | Self::NodeScored { node, .. }
            | Self::IncidentHandled { node, .. }
            | Self::GpuQuarantined { node, .. }
            | Self::GpuResumed { node, .. }
            | Self::DrainSet { node, .. }
            | Self::NodeLabelled { node, .. }
            | Self::NodeRemoved { node } => Some(node),
            _ => None,
        }
    }

    /// The unit whose attempts it changes.
    pub(crate) fn unit(&self) -> Option<(JobId, Option<u32>)> {
        match self {
            Self::JobPlaced { job, task, .. } | Self::StopRequested { job, task, .. } => {
                Some((*job, *task))
            }
            Self::JobKilled { job } | Self::JobAmended { job, .. } => Some((*job, None)),
            Self::TaskDuplicated { job, task, .. } => Some((*job, Some(*task))),
            Self::AttemptEnded { attempt, then: NextAction::StopTheRest(_), .. } => {
                Some((attempt.job, None))
            }
            Self::AttemptStarted { attempt, .. }
            | Self::AttemptEnded { attempt, .. }
            | Self::DuplicateDropped { attempt }
            | Self::AttemptWarned { attempt } => Some((attempt.job, Some(attempt.task))),
            _ => None,
        }
    }

    /// The nodes that it touches, given the state just before it.
    pub(crate) fn nodes(&self, state: &State) -> Vec<NodeName> {
        let claims = self.job().and_then(|job| state.job(job)).map_or(&[][..], |job| &job.claims);
        let (new, dropped) = match self {
            Self::JobPlaced { grants, .. }
            | Self::RoomClaimed { claim: Claim { grants, .. }, .. } => (&grants[..], &[][..]),
            Self::TaskDuplicated { grant, .. } => (std::slice::from_ref(grant), &[][..]),
            Self::ClaimDropped { position, .. } => {
                (&[][..], claims.get(*position..=*position).unwrap_or_default())
            }
            Self::AttemptEnded { then: NextAction::GoOn | NextAction::OfTask(_), .. }
            | Self::AttemptStarted { .. } => Default::default(),
            _ => (&[][..], claims),
        };
        let booked = match self {
            Self::Booked { booking } => Some(booking),
            Self::BookingClosed { booking, .. } => state.records().bookings.get(booking),
            _ => None,
        };
        let held = self
            .unit()
            .into_iter()
            .flat_map(|(job, task)| state.attempts_of(job, task))
            .map(|attempt| &attempt.grant);
        let grants = new.iter().chain(dropped.iter().flat_map(|claim| &claim.grants)).chain(held);
        let others =
            self.node().into_iter().chain(booked.into_iter().flat_map(|booking| &booking.nodes));
        let nodes: BTreeSet<&NodeName> = grants.map(|grant| &grant.node).chain(others).collect();
        nodes.into_iter().cloned().collect()
    }

    pub(crate) fn may_let_a_job_start(&self) -> bool {
        !matches!(
            self,
            Self::JobPlaced { .. }
                | Self::AttemptStarted { .. }
                | Self::StopRequested { .. }
                | Self::RoomClaimed { .. }
                | Self::TaskDuplicated { .. }
                | Self::DuplicateDropped { .. }
                | Self::AttemptWarned { .. }
                | Self::IdleWarning { .. }
                | Self::JobHarmed { .. }
                | Self::IncidentHandled { .. }
        )
    }
}
