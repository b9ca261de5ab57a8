//! Tells monitoring tools what has changed, and how the cluster stands.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use remuda_common::{
    api::JobState,
    ending::Exit,
    ids::AttemptId,
    subjects,
    telemetry::{ClusterUsage, JobEvent, NodeEvent, SCHEMA},
    time::Timestamp,
};
use remuda_scheduler::{Event, Job, Scheduler, Sequel};

use crate::{
    bus::Bus,
    fold::Change,
    leader::{Clock, Handle},
};

const TOTALS_EVERY: Duration = Duration::from_secs(15);

/// Taken from the event and not from the job, which may have moved on within the same round.
fn change_of_state(
    event: &Event,
    job: &Job,
    last_to_start: Option<&AttemptId>,
) -> Option<(JobState, String)> {
    Some(match event {
        Event::JobSubmitted { .. } => (JobState::Pending, "submitted".to_owned()),
        Event::JobPlaced { grants, .. } => {
            let nodes =
                Vec::from_iter(BTreeSet::from_iter(grants.iter().map(|grant| grant.node.as_str())));
            (JobState::Starting, format!("placed on {}", nodes.join(", ")))
        }
        Event::AttemptStarted { attempt, .. }
            if last_to_start == Some(attempt)
                && job.attempts.iter().all(|a| a.started_at.is_some()) =>
        {
            (JobState::Running, "started".to_owned())
        }
        Event::AttemptEnded { then: Sequel::Finish(ending), .. }
        | Event::JobWithdrawn { ending, .. } => (job.state(), ending.to_string()),
        Event::AttemptEnded { then: Sequel::Requeue, exit, .. } => match exit {
            Exit::NodeFault { detail } => (JobState::Pending, format!("requeued: {detail}")),
            _ => {
                (JobState::Pending, "requeued: a node could not start one of its tasks".to_owned())
            }
        },
        _ => return None,
    })
}

pub(crate) async fn publish(bus: &Bus, scheduler: &Scheduler, time: Timestamp, changes: &[Change]) {
    let starts = changes.iter().filter_map(|change| match change {
        Change::Decided { event: Event::AttemptStarted { attempt, .. }, .. } => {
            Some((attempt.job, *attempt))
        }
        _ => None,
    });
    let (last_to_start, mut nodes) = (BTreeMap::from_iter(starts), BTreeSet::new());
    for change in changes {
        let Change::Decided { event, .. } = change else { continue };
        nodes.extend(event.node());
        if let Some(job) = event.job().and_then(|id| scheduler.state().job(id))
            && let Some((state, reason)) = change_of_state(event, job, last_to_start.get(&job.id))
        {
            let user = job.accepted.user.name.clone();
            let message = JobEvent { schema: SCHEMA, time, job: job.id, user, state, reason };
            bus.publish(subjects::job_events(job.id), &message).await;
        }
    }
    for view in nodes.into_iter().filter_map(|name| scheduler.node(name)) {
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
