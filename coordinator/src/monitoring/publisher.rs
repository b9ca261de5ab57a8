//! Tells monitoring tools what has changed, and how the cluster stands.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use remuda_common::{
    api::monitoring::ClusterEvent,
    base::{
        ids::{GpuUuid, NodeName},
        time::Timestamp,
    },
    job::{ending::Exit, state::JobState},
    node::state::NodeState,
    protocol::{
        subjects,
        telemetry::{ClusterUsage, JobEvent, NodeEvent, NodeEventKind, SCHEMA},
    },
};
use remuda_scheduler::{Decision, Event, NextAction, Scheduler, Stop};

use crate::{
    Services,
    nats::connection::{Bus, Post},
};

const TOTALS_EVERY: Duration = Duration::from_secs(15);

/// Turns decisions into news. No I/O.
#[derive(Default)]
pub(crate) struct Announcer {
    news: Vec<ClusterEvent>,
    touched: BTreeSet<NodeName>,
    announced: BTreeMap<NodeName, (NodeState, Option<String>)>,
}

impl Announcer {
    pub fn hear(&mut self, scheduler: &Scheduler, time: Timestamp, decision: &Decision) {
        self.news.extend(of_job(scheduler, time, decision).map(ClusterEvent::Job));
        self.news.extend(of_gpu(scheduler, time, &decision.event).map(ClusterEvent::Node));
        self.touched.extend(decision.event.node().cloned());
        match &decision.event {
            // The last of these ends a drain.
            Event::AttemptEnded { .. } => {
                let is_draining = |node: &&NodeName| {
                    self.announced
                        .get(*node)
                        .is_some_and(|(state, _)| *state == NodeState::Draining)
                };
                self.touched.extend(decision.nodes.iter().filter(is_draining).cloned());
            }
            Event::NodeRemoved { node } => {
                self.announced.remove(node);
                let node = node.clone();
                let state = NodeState::Lost;
                let kind = NodeEventKind::Removed;
                let reason = Some("removed by an admin".to_owned());
                self.news.push(ClusterEvent::Node(NodeEvent {
                    schema: SCHEMA,
                    time,
                    node,
                    state,
                    kind,
                    gpu: None,
                    reason,
                }));
            }
            _ => {}
        }
    }

    pub fn take(&mut self, scheduler: &Scheduler, time: Timestamp) -> Vec<ClusterEvent> {
        for view in std::mem::take(&mut self.touched).iter().filter_map(|name| scheduler.node(name))
        {
            let standing = (view.state, view.reason.clone());
            if self.announced.insert(view.name.clone(), standing.clone()) != Some(standing) {
                let node = view.name;
                let state = view.state;
                let reason = view.reason;
                let kind = NodeEventKind::State;
                self.news.push(ClusterEvent::Node(NodeEvent {
                    schema: SCHEMA,
                    time,
                    node,
                    state,
                    kind,
                    gpu: None,
                    reason,
                }));
            }
        }
        std::mem::take(&mut self.news)
    }
}

fn of_gpu(scheduler: &Scheduler, time: Timestamp, event: &Event) -> Option<NodeEvent> {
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

/// Taken from the decision and not from the job, which may have moved on within the same round.
fn of_job(scheduler: &Scheduler, time: Timestamp, decision: &Decision) -> Option<JobEvent> {
    let job = scheduler.state().job(decision.event.job()?)?;
    let state = match &decision.event {
        Event::IdleWarning { at: Some(_), .. } | Event::JobHeld { .. } => job.state(),
        _ => decision.became?,
    };
    let reason = match &decision.event {
        Event::JobSubmitted { .. } => "submitted".to_owned(),
        Event::IdleWarning { .. } => scheduler.idle_warning(job)?,
        Event::JobHeld { by, .. } => format!("held by {by}"),
        Event::JobPlaced { .. } => format!(
            "placed on {}",
            Vec::from_iter(decision.nodes.iter().map(|node| node.as_str())).join(", ")
        ),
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

pub(crate) async fn publish(bus: &Bus, news: &ClusterEvent) {
    match news {
        ClusterEvent::Job(event) => bus.publish(subjects::job_events(event.job), event).await,
        ClusterEvent::Node(event) => {
            bus.publish(subjects::NODE_EVENTS.of(&event.node), event).await
        }
    }
}

/// The pools' history grows at the same times.
pub(crate) async fn publish_totals(bus: Bus, services: Arc<Services>) -> anyhow::Result<()> {
    loop {
        let time = services.clock.now();
        let totals = services.leader.read(move |cluster| {
            cluster.recent.add_pools(time, cluster.scheduler.pools());
            cluster.scheduler.totals()
        });
        match totals.await {
            Ok(totals) => {
                let message = ClusterUsage { schema: SCHEMA, time, totals };
                bus.publish(subjects::CLUSTER_USAGE.to_owned(), &message).await;
            }
            Err(error) => tracing::debug!("no totals this time: {error}"),
        }
        tokio::time::sleep(TOTALS_EVERY).await;
    }
}
