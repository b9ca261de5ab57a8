//! Turns the scheduler's decisions into the events that monitoring tools receive. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::monitoring::ClusterEvent,
    base::{
        ids::{GpuUuid, NodeName},
        time::Timestamp,
    },
    job::{ending::Exit, state::JobState},
    node::state::NodeState,
    protocol::telemetry::{JobEvent, NodeEvent, NodeEventKind, SCHEMA},
};
use remuda_scheduler::{Decision, Event, NextAction, Scheduler, Stop};

/// Collects the events of one round.
#[derive(Default)]
pub(super) struct Announcer {
    events: Vec<ClusterEvent>,
    /// Nodes whose state may have changed in this round.
    touched: BTreeSet<NodeName>,
    /// The state and the reason that were last announced for each node.
    announced: BTreeMap<NodeName, (NodeState, Option<String>)>,
}

impl Announcer {
    pub fn on_decision(&mut self, scheduler: &Scheduler, time: Timestamp, decision: &Decision) {
        self.events.extend(job_event(scheduler, time, decision).map(ClusterEvent::Job));
        self.events.extend(gpu_event(scheduler, time, &decision.event).map(ClusterEvent::Node));
        self.touched.extend(decision.event.node().cloned());
        match &decision.event {
            // A draining node becomes drained when its last attempt ends.
            Event::AttemptEnded { .. } => {
                for node in &decision.nodes {
                    if matches!(self.announced.get(node), Some((NodeState::Draining, _))) {
                        self.touched.insert(node.clone());
                    }
                }
            }
            Event::NodeRemoved { node } => {
                self.announced.remove(node);
                self.events.push(ClusterEvent::Node(NodeEvent {
                    schema: SCHEMA,
                    time,
                    node: node.clone(),
                    state: NodeState::Lost,
                    kind: NodeEventKind::Removed,
                    gpu: None,
                    reason: Some("removed by an admin".to_owned()),
                }));
            }
            _ => {}
        }
    }

    /// Returns the round's events, with one for each node whose state or reason has changed.
    pub fn take_events(&mut self, scheduler: &Scheduler, time: Timestamp) -> Vec<ClusterEvent> {
        for name in std::mem::take(&mut self.touched) {
            let Some(view) = scheduler.node(&name) else { continue };
            let current = (view.state, view.reason.clone());
            if self.announced.get(&name) == Some(&current) {
                continue;
            }
            self.announced.insert(name, current);
            self.events.push(ClusterEvent::Node(NodeEvent {
                schema: SCHEMA,
                time,
                node: view.name,
                state: view.state,
                kind: NodeEventKind::State,
                gpu: None,
                reason: view.reason,
            }));
        }
        std::mem::take(&mut self.events)
    }
}

fn gpu_event(scheduler: &Scheduler, time: Timestamp, event: &Event) -> Option<NodeEvent> {
    let (kind, card, what): (_, &GpuUuid, _) = match event {
        Event::IncidentHandled { incident, .. } => {
            (NodeEventKind::GpuError, &incident.card, incident.symptom.to_string())
        }
        Event::GpuQuarantined { card, quarantine, .. } => {
            (NodeEventKind::Quarantined, card, quarantine.to_string())
        }
        Event::GpuResumed { card, .. } => {
            (NodeEventKind::Resumed, card, "resumed by an operator".to_owned())
        }
        _ => return None,
    };
    let view = scheduler.node(event.node()?)?;
    let name = scheduler
        .index_of(&view.name, card)
        .map_or_else(|| card.to_string(), |index| format!("GPU {index}"));
    let gpu = Some(card.clone());
    let reason = Some(format!("{name}: {what}"));
    Some(NodeEvent { schema: SCHEMA, time, node: view.name, state: view.state, kind, gpu, reason })
}

/// The state comes from the decision and not from the job, which may have moved on within the round.
fn job_event(scheduler: &Scheduler, time: Timestamp, decision: &Decision) -> Option<JobEvent> {
    let job = scheduler.state().job(decision.event.job()?)?;
    let state = match &decision.event {
        Event::IdleWarning { at: Some(_), .. } | Event::JobHeld { .. } => job.state(),
        Event::OwnerAccessChanged { .. } => job.state(),
        _ => decision.became?,
    };
    let reason = match &decision.event {
        Event::JobSubmitted { .. } => "submitted".to_owned(),
        Event::IdleWarning { .. } => scheduler.idle_warning(job)?,
        Event::JobHeld { by, .. } => format!("held by {by}"),
        Event::OwnerAccessChanged { has_access: true, .. } => {
            "its user has access again".to_owned()
        }
        Event::OwnerAccessChanged { .. } => "held, since its user has lost access".to_owned(),
        Event::JobPlaced { .. } => {
            let nodes: Vec<_> = decision.nodes.iter().map(NodeName::as_str).collect();
            format!("placed on {}", nodes.join(", "))
        }
        Event::AttemptEnded { then: NextAction::Finish(ending), .. }
        | Event::JobEnded { ending, .. } => ending.to_string(),
        Event::AttemptEnded { then: NextAction::OfTask(Stop::End(_)), .. }
            if job.finish.is_some() =>
        {
            return None;
        }
        Event::AttemptEnded { then: NextAction::OfTask(Stop::End(_)), .. } => {
            "its next tasks wait".to_owned()
        }
        Event::AttemptEnded { then: NextAction::Requeue(Stop::NextStage), .. } => {
            "its next roles wait".to_owned()
        }
        Event::AttemptEnded { then: NextAction::Withdrawn, .. } => {
            "another copy of a task counts".to_owned()
        }
        Event::AttemptEnded {
            exit: Exit::NodeFault { detail, .. } | Exit::CannotStart { detail, next_try: Some(_) },
            ..
        } => {
            format!("requeued: {detail}")
        }
        Event::AttemptEnded {
            then: NextAction::Requeue(stop) | NextAction::OfTask(stop), ..
        } => {
            format!("requeued: {stop}")
        }
        _ if state == JobState::Running => "started".to_owned(),
        _ => return None,
    };
    Some(JobEvent {
        schema: SCHEMA,
        time,
        job: job.id,
        user: job.accepted.user.name.clone(),
        state,
        nodes: decision.nodes.clone(),
        reason,
    })
}
