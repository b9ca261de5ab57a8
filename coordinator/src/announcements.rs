//! Tells monitoring tools what has changed, and how the cluster stands.

use std::{collections::BTreeSet, time::Duration};

use remuda_common::{
    api::JobState,
    ending::Exit,
    subjects,
    telemetry::{ClusterUsage, JobEvent, NodeEvent, SCHEMA},
    time::Timestamp,
};
use remuda_scheduler::{Decision, Event, Scheduler, Sequel, Stop};

use crate::{
    bus::Bus,
    fold::Change,
    leader::{Clock, Handle},
};

const TOTALS_EVERY: Duration = Duration::from_secs(15);

/// Taken from the decision and not from the job, which may have moved on within the same round.
pub(crate) fn of_job(
    scheduler: &Scheduler,
    time: Timestamp,
    decision: &Decision,
) -> Option<JobEvent> {
    let (state, job) = (decision.became?, scheduler.state().job(decision.event.job()?)?);
    let reason = match &decision.event {
        Event::JobSubmitted { .. } => "submitted".to_owned(),
        Event::JobPlaced { .. } => format!(
            "placed on {}",
            Vec::from_iter(decision.nodes.iter().map(|node| node.as_str())).join(", ")
        ),
        Event::AttemptEnded { then: Sequel::Finish(ending), .. }
        | Event::JobEnded { ending, .. } => ending.to_string(),
        Event::AttemptEnded { then: Sequel::OfTask(Stop::End(_)), .. } if job.finish.is_some() => {
            return None;
        }
        Event::AttemptEnded { then: Sequel::OfTask(Stop::End(_)), .. } => {
            "its next tasks wait".to_owned()
        }
        Event::AttemptEnded { then: Sequel::Requeue(Stop::NextStage), .. } => {
            "its next roles wait".to_owned()
        }
        Event::AttemptEnded { then: Sequel::Withdrawn, .. } => {
            "another copy of a task counts".to_owned()
        }
        Event::AttemptEnded { exit: Exit::NodeFault { detail }, .. } => {
            format!("requeued: {detail}")
        }
        Event::AttemptEnded { then: Sequel::Requeue(stop) | Sequel::OfTask(stop), .. } => {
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
        reason,
    })
}

pub(crate) async fn publish(
    bus: &Bus,
    scheduler: &Scheduler,
    time: Timestamp,
    changes: &[Change],
    of_jobs: Vec<JobEvent>,
) {
    for message in of_jobs {
        bus.publish(subjects::job_events(message.job), &message).await;
    }
    let nodes = changes.iter().filter_map(|change| match change {
        Change::Decided { event, .. } => event.node(),
        _ => None,
    });
    for view in BTreeSet::from_iter(nodes).into_iter().filter_map(|name| scheduler.node(name)) {
        let subject = subjects::NODE_EVENTS.of(&view.name);
        let (node, state, reason) = (view.name, view.state, view.reason);
        bus.publish(subject, &NodeEvent { schema: SCHEMA, time, node, state, reason }).await;
    }
}

pub(crate) async fn publish_totals(bus: Bus, leader: Handle, clock: Clock) -> anyhow::Result<()> {
    loop {
        match leader.read(|cluster| cluster.scheduler.totals()).await {
            Ok(totals) => {
                let message = ClusterUsage { schema: SCHEMA, time: clock.now(), totals };
                bus.publish(subjects::CLUSTER_USAGE.to_owned(), &message).await;
            }
            Err(error) => tracing::debug!("no totals this time: {error}"),
        }
        tokio::time::sleep(TOTALS_EVERY).await;
    }
}
