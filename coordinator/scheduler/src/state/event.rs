//! The scheduler's decisions, in the form in which the journal stores them.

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
        bundle::{Bundle, Saved},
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

use crate::state::{
    State,
    clock_step::ClockStep,
    dependencies::Outcome,
    gpu_share::GrantedShare,
    job::{Claim, Stop},
    node::Liveness,
    reputation::{Reputation, Score},
};

/// The resources that one attempt holds. They stay the same for as long as its command runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The role's position in the job.
    pub role: usize,
    pub node: NodeName,
    pub gpus: Vec<GpuUuid>,
    /// The attempt's share of each of its GPUs, rounded down.
    pub gpu_share: Gpus,
    /// The attempt's share of those GPUs' memory, in total.
    pub gpu_memory: Bytes,
    pub cpus: Cpus,
    pub memory: Bytes,
    /// The disk space that the role has asked for, if any.
    #[serde(default, skip_serializing_if = "Bytes::is_zero")]
    pub scratch: Bytes,
    /// What the node scored when it was chosen.
    #[serde(with = "crate::state::serde_compact")]
    pub score: ScoreParts,
    /// The attempt whose GPU this one takes over, and which still holds that GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<Handover>,
}

impl Grant {
    /// What is left of the grant while its attempt saves its files: only its place on the node.
    pub(crate) fn released(&self) -> Self {
        Self {
            gpus: Vec::new(),
            gpu_memory: Bytes(0),
            cpus: Cpus(0),
            memory: Bytes(0),
            follows: None,
            ..self.clone()
        }
    }

    pub fn gpu_amount(&self) -> Gpus {
        self.gpu_share.share(self.gpus.len() as u64, 1)
    }

    pub(crate) fn granted_share(&self) -> GrantedShare {
        GrantedShare { fraction: self.gpu_share, memory: self.gpu_memory }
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
    /// The job's other tasks are stopped.
    StopTheRest(Stop),
    /// The attempt was the job's last, and the job goes back to its place in the queue.
    Requeue(Stop),
    /// The attempt was the job's last, and the job ends.
    Finish(Ending),
    /// What becomes of one task of an array. The others go on.
    OfTask(Stop),
    /// The attempt was one of two copies of a task, and the other copy counts.
    Withdrawn,
}

/// One decision of the scheduler.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    JobSubmitted {
        at: Timestamp,
        job: JobId,
        accepted: Arc<Accepted>,
        predicted: Seconds,
        held_by: Option<UserName>,
        /// The outcomes of the job's dependencies that have ended already.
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
        /// Whether the job has run on in the time that a restore or a repair has lost.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        may_have_finished: bool,
    },
    JobReleased {
        at: Timestamp,
        job: JobId,
    },
    /// The job's user has lost the right to run jobs, or has it again. Without that right the job
    /// is held, whatever its other holds are.
    OwnerAccessChanged {
        at: Timestamp,
        job: JobId,
        has_access: bool,
    },
    /// The job may start. If its array follows another task by task, `array` has the indexes that
    /// are left.
    DependenciesMet {
        at: Timestamp,
        job: JobId,
        array: Option<Array>,
    },
    /// The job's units whose backoff has passed are in the queue again, and its expired unfit nodes
    /// are forgotten.
    #[serde(rename = "back_off_ended")]
    BackoffEnded {
        at: Timestamp,
        job: JobId,
    },
    /// A straggling task gets a speculative copy.
    TaskDuplicated {
        at: Timestamp,
        job: JobId,
        task: u32,
        grant: Grant,
    },
    /// A speculative copy is stopped, because its resources are needed.
    DuplicateDropped {
        attempt: AttemptId,
    },
    /// The attempt gets a signal that its time limit is near.
    AttemptWarned {
        attempt: AttemptId,
    },
    /// A unit gets resources: one grant for each of its tasks, in order.
    JobPlaced {
        at: Timestamp,
        job: JobId,
        task: Option<u32>,
        grants: Vec<Grant>,
        /// Ports for each grant, if the tasks must reach each other.
        ports: Vec<Ports>,
        #[serde(rename = "sheltered_until")]
        preempt_exempt_until: Option<Timestamp>,
    },
    /// The attempt's container runs. `score` is the new score of its node.
    AttemptStarted {
        at: Timestamp,
        attempt: AttemptId,
        score: Option<Score>,
    },
    /// A unit is warned that its GPUs are idle. If `at` is `None`, the warning is lifted.
    IdleWarning {
        job: JobId,
        task: Option<u32>,
        at: Option<Timestamp>,
    },
    /// A GPU or a node, which `to` names, has failed while the job ran on it.
    #[serde(rename = "job_harmed")]
    JobImplicated {
        at: Timestamp,
        job: JobId,
        to: String,
    },
    /// One task, or all if `task` is `None`, must stop. `stop` follows if the request reaches the
    /// tasks in time.
    StopRequested {
        job: JobId,
        task: Option<u32>,
        stop: Stop,
    },
    /// A task of an array is cancelled while it is in the queue.
    TaskCancelled {
        at: Timestamp,
        job: JobId,
        task: u32,
        by: UserName,
    },
    /// A job that is stopping loses the rest of its grace period.
    JobKilled {
        job: JobId,
    },
    /// The attempt's command has ended at this time, and its resources are free. The attempt lives
    /// on until its files are saved.
    AttemptReleased {
        at: Timestamp,
        attempt: AttemptId,
    },
    /// These checkpoints count from now on: that of one task, or those of a whole gang.
    CheckpointSaved {
        job: JobId,
        parts: Vec<(AttemptId, Bundle)>,
    },
    /// A running attempt's checkpoint cannot be saved.
    CheckpointBlocked {
        attempt: AttemptId,
        reason: String,
    },
    AttemptEnded {
        at: Timestamp,
        attempt: AttemptId,
        exit: Exit,
        log_bytes: Bytes,
        saved: Option<Box<Saved>>,
        #[serde(with = "crate::state::serde_compact")]
        used: Option<Box<ResourceUsage>>,
        then: NextAction,
    },
    /// A job that held nothing has ended.
    JobEnded {
        at: Timestamp,
        job: JobId,
        ending: Ending,
    },
    /// An array or an elastic role may grow to this many tasks.
    JobWidened {
        job: JobId,
        width: u32,
    },
    /// Resources are held for the job while the jobs that it preempts stop.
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
    /// The cluster's time is set, and the times in the records move with it.
    ClockStepped {
        step: ClockStep,
    },
    Booked {
        booking: Booking,
    },
    BookingClosed {
        at: Timestamp,
        booking: BookingId,
    },
    /// An admin has confirmed what a restore or a repair brought back.
    ReviewConfirmed {
        at: Timestamp,
    },
    /// A node has joined, or its inventory has changed.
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
    /// A GPU incident has been handled. The attempts in `noted` get a note of it.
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
    /// The node, or one card, is drained. If `drain` is `None`, it is back in service.
    DrainSet {
        node: NodeName,
        card: Option<GpuUuid>,
        drain: Option<Drain>,
    },
    /// `labels` holds every change that operators have made to the node's labels.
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
    /// The nodes whose free resources or desired set the event may have changed.
    pub nodes: Vec<NodeName>,
    /// The new state of the event's job, if the event has changed that state.
    pub became: Option<JobState>,
}

/// What an event is about.
enum Subject<'a> {
    Job(JobId),
    Node(&'a NodeName),
    Cluster,
}

impl Event {
    /// The job that the event is about.
    pub fn job(&self) -> Option<JobId> {
        match self.subject() {
            Subject::Job(job) => Some(job),
            Subject::Node(_) | Subject::Cluster => None,
        }
    }

    /// The match is exhaustive, because the engine reindexes only what an event is about.
    fn subject(&self) -> Subject<'_> {
        match self {
            Self::JobSubmitted { job, .. }
            | Self::JobPlaced { job, .. }
            | Self::StopRequested { job, .. }
            | Self::TaskCancelled { job, .. }
            | Self::JobKilled { job }
            | Self::JobEnded { job, .. }
            | Self::JobWidened { job, .. }
            | Self::IdleWarning { job, .. }
            | Self::JobImplicated { job, .. }
            | Self::JobAmended { job, .. }
            | Self::JobHeld { job, .. }
            | Self::JobReleased { job, .. }
            | Self::OwnerAccessChanged { job, .. }
            | Self::DependenciesMet { job, .. }
            | Self::BackoffEnded { job, .. }
            | Self::TaskDuplicated { job, .. }
            | Self::RoomClaimed { job, .. }
            | Self::CheckpointSaved { job, .. }
            | Self::ClaimDropped { job, .. } => Subject::Job(*job),
            Self::AttemptStarted { attempt, .. }
            | Self::AttemptEnded { attempt, .. }
            | Self::DuplicateDropped { attempt }
            | Self::AttemptReleased { attempt, .. }
            | Self::CheckpointBlocked { attempt, .. }
            | Self::AttemptWarned { attempt } => Subject::Job(attempt.job),
            Self::NodeDescribed { node, .. }
            | Self::NodeLiveness { node, .. }
            | Self::NodeScored { node, .. }
            | Self::IncidentHandled { node, .. }
            | Self::GpuQuarantined { node, .. }
            | Self::GpuResumed { node, .. }
            | Self::DrainSet { node, .. }
            | Self::NodeLabelled { node, .. }
            | Self::NodeRemoved { node } => Subject::Node(node),
            Self::ClockStepped { .. }
            | Self::PolicySet { .. }
            | Self::Booked { .. }
            | Self::BookingClosed { .. }
            | Self::ReviewConfirmed { .. } => Subject::Cluster,
        }
    }

    /// The job that this event ends.
    pub fn finished_job(&self) -> Option<JobId> {
        match self {
            Self::JobEnded { .. } | Self::AttemptEnded { then: NextAction::Finish(_), .. } => {
                self.job()
            }
            _ => None,
        }
    }

    /// The node that the event is about, if it is about a node and not a job.
    pub fn node(&self) -> Option<&NodeName> {
        match self.subject() {
            Subject::Node(node) => Some(node),
            Subject::Job(_) | Subject::Cluster => None,
        }
    }

    /// The job and the unit whose attempts the event changes.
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
            | Self::AttemptReleased { attempt, .. }
            | Self::AttemptWarned { attempt } => Some((attempt.job, Some(attempt.task))),
            _ => None,
        }
    }

    /// The nodes that the event touches, given the state just before the event.
    pub(crate) fn nodes(&self, state: &State) -> Vec<NodeName> {
        let claims = self.job().and_then(|job| state.job(job)).map_or(&[][..], |job| &job.claims);
        let mut grants: Vec<&Grant> = Vec::new();
        match self {
            Self::JobPlaced { grants: new, .. }
            | Self::RoomClaimed { claim: Claim { grants: new, .. }, .. } => grants.extend(new),
            Self::TaskDuplicated { grant, .. } => grants.push(grant),
            Self::ClaimDropped { position, .. } => {
                grants.extend(claims.get(*position).into_iter().flat_map(|claim| &claim.grants))
            }
            Self::AttemptEnded { then: NextAction::GoOn | NextAction::OfTask(_), .. }
            | Self::AttemptStarted { .. } => {}
            // Any other event of a job may drop the job's claims.
            _ => grants.extend(claims.iter().flat_map(|claim| &claim.grants)),
        }
        if let Some((job, unit)) = self.unit() {
            grants.extend(state.attempts_of(job, unit).map(|attempt| &attempt.grant));
        }
        let booking = match self {
            Self::Booked { booking } => Some(booking),
            Self::BookingClosed { booking, .. } => state.records().bookings.get(booking),
            _ => None,
        };
        let mut nodes: BTreeSet<&NodeName> = grants.into_iter().map(|grant| &grant.node).collect();
        nodes.extend(self.node());
        nodes.extend(booking.into_iter().flat_map(|booking| &booking.nodes));
        nodes.into_iter().cloned().collect()
    }

    /// Whether a new pass over the queue must follow the event.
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
                | Self::CheckpointSaved { .. }
                | Self::CheckpointBlocked { .. }
                | Self::IdleWarning { .. }
                | Self::JobImplicated { .. }
                | Self::IncidentHandled { .. }
        )
    }
}
