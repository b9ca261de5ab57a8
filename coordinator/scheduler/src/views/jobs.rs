//! Unfinished jobs, with what only a live scheduler knows about them.

use std::collections::BTreeMap;

use remuda_common::{
    api::{
        jobs::{JobSummary, JobView, TaskView},
        pending_reason::PendingReason,
        slurm::SlurmJob,
    },
    job::state::JobState,
    node::resources::Resources,
    protocol::agent::Progress,
};

use crate::{
    explain::{
        StatusView,
        node_fit::{NodeFit, likely_charge, node_fit},
        why::pending_reason,
    },
    lifecycle::start_throttle::StartThrottle,
    preemption::idle_reclaim::idle_warning,
    queue::{entry::BypassMask, shape_class::ShapeClassId},
    state::job::{Attempt, Job, Stop},
    views::{efficiency::verdicts, slurm::reason_to_wait},
};

/// Describes jobs at one moment. Jobs of one shape fit the nodes alike, so that is worked out once.
pub struct Viewer<'a> {
    view: StatusView<'a>,
    fits: BTreeMap<(ShapeClassId, BypassMask), Option<NodeFit>>,
    charges: BTreeMap<(ShapeClassId, BypassMask), Resources>,
}

impl<'a> Viewer<'a> {
    pub(crate) fn new(view: StatusView<'a>) -> Self {
        Self { view, fits: BTreeMap::new(), charges: BTreeMap::new() }
    }

    /// The job's summary, but with no reason if the job is in the queue, since that takes a look at
    /// every node.
    pub fn brief(&mut self, job: &Job) -> JobSummary {
        let is_queued = self.view.pass.queue.entry(job.id).is_some();
        if is_queued && job.state() == JobState::Pending {
            job.summary()
        } else {
            self.summary(job)
        }
    }

    /// The job's summary, with what the job is doing or waiting for.
    pub fn summary(&mut self, job: &Job) -> JobSummary {
        let mut summary = job.summary();
        if !summary.state.is_final() {
            summary.waiting = self.pending_reason(job);
            summary.reason = status_line(&self.view, job, &summary);
        }
        summary
    }

    /// The job as Slurm's commands show it.
    pub fn in_slurm_terms(&mut self, job: &Job, with_details: bool) -> SlurmJob {
        let is_blocked = job.blocking_reason().is_some();
        let waiting = if is_blocked { None } else { self.pending_reason(job) };
        let reason = reason_to_wait(job, waiting.as_ref());
        job.in_slurm_terms(&self.view.pass.cluster.rules.policy, reason, with_details)
    }

    fn pending_reason(&mut self, job: &Job) -> Option<PendingReason> {
        let pass = &self.view.pass;
        let entry = pass.queue.entry(job.id)?;
        // A reader cannot record a broken invariant. The job's next turn records it.
        let candidate = pass.candidate(&entry).ok()?;
        let key = (entry.shape_class, candidate.bypass);
        let fit = self.fits.entry(key).or_insert_with(|| node_fit(pass, &candidate)).clone()?;
        let charge = || *self.charges.entry(key).or_insert_with(|| likely_charge(pass, &candidate));
        Some(pending_reason(&self.view, &candidate, fit, charge))
    }

    /// The job's summary, its spec, and the first page of its tasks.
    pub fn view(&mut self, job: &Job) -> JobView {
        let tasks = self.tasks(job, 0);
        JobView {
            commands: None,
            summary: self.summary(job),
            verdicts: verdicts(&tasks),
            tasks,
            spec: Some(job.accepted.spec.clone()),
        }
    }

    /// A page of the job's tasks, with what the running ones have used so far, and who else is on
    /// their GPUs.
    pub fn tasks(&self, job: &Job, from: u32) -> Vec<TaskView> {
        let mut tasks = job.tasks(from);
        for task in &mut tasks {
            let Some(attempt) =
                job.latest_attempt(task.id).filter(|attempt| attempt.exit.is_none())
            else {
                continue;
            };
            let Some(node) = self.view.pass.cluster.node(&attempt.grant.node) else { continue };
            task.used = node.usage_of(attempt.id).map(|usage| usage.so_far.clone());
            for gpu in
                node.inventory().gpus.iter().filter(|gpu| attempt.grant.gpus.contains(&gpu.uuid))
            {
                if let Some(cause) = &gpu.withheld {
                    task.notes.push(format!("its GPU {} is also {cause}", gpu.index));
                }
            }
        }
        tasks
    }
}

/// Everything that there is to say about an unfinished job, in one line.
fn status_line(view: &StatusView<'_>, job: &Job, summary: &JobSummary) -> Option<String> {
    let is_pending = summary.state == JobState::Pending;
    let mut parts = Vec::new();
    if let Some(counts) = summary.array
        && counts.begun > 0
    {
        let failed =
            if counts.failed > 0 { format!(", {} failed", counts.failed) } else { String::new() };
        parts.push(format!(
            "{} of {} done{failed}, {} running",
            counts.succeeded + counts.failed,
            counts.tasks,
            counts.running
        ));
    }
    add_activity(view, job, &mut parts);
    if job.stopping.is_none() {
        parts.extend(idle_warning(view.pass.cluster.rules, job));
    }
    parts.extend(job.fault_hold_reason());
    if is_pending
        && let Some(stop @ (Stop::Preempt(_) | Stop::Retry { .. })) =
            job.attempts().find_map(|attempt| attempt.stop.as_ref())
    {
        parts.push(stop.to_string());
    }
    if let Some((at, Some(task))) = job.backoffs.first() {
        parts.push(format!("task {task} tries again at {at:#}"));
    }
    if let Some(reason) = &summary.waiting {
        let waits_to_grow = !is_pending && reason.restraint.is_none();
        parts.push(if waits_to_grow {
            format!("more tasks are {reason}")
        } else {
            reason.to_string()
        });
    }
    if is_pending && let Some(reservation) = view.pass.backfill.public_reservation_of(job.id) {
        parts.push(match reservation.plan.at {
            Some(at) => format!("it starts by {at:#}"),
            None => "nodes are held for it".to_owned(),
        });
    }
    if is_pending
        && summary.deadline.is_some_and(|deadline| view.pass.now + job.predicted > deadline)
    {
        parts.push("it cannot make its deadline".to_owned());
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// Says that the job is stopping or has a silent node, or else what its tasks are busy with.
fn add_activity(view: &StatusView<'_>, job: &Job, parts: &mut Vec<String>) {
    if let Some(stop) = &job.stopping {
        parts.push(match stop {
            Stop::End(_) | Stop::NextStage | Stop::Superseded => format!("stopping: {stop}"),
            Stop::Requeue | Stop::Withdrawn | Stop::Preempt(_) | Stop::Retry { .. } => {
                format!("stopping, to be requeued: {stop}")
            }
        });
    }
    let heartbeats = view.pass.cluster.nodes.heartbeats();
    let mut nodes = job.live_attempts().map(|attempt| &attempt.grant.node);
    if let Some(silent) = nodes.find(|node| !heartbeats.is_answering(node)) {
        parts.push(heartbeats.describe_silence(silent));
    } else if job.stopping.is_none() {
        parts.extend(progress(view.start_throttle, job).or_else(|| failure_beside_lead(job)));
    }
}

/// The progress of a task that has not started yet, or that is saving its files.
fn progress(throttle: &StartThrottle, job: &Job) -> Option<String> {
    let is_starting = job.state() == JobState::Starting;
    job.live_attempts().find_map(|attempt| {
        let progress = throttle.progress(&attempt.grant.node, attempt.id);
        let is_shown = (is_starting && attempt.started_at.is_none())
            || matches!(progress, Progress::Saving { .. });
        is_shown.then(|| format!("{progress} on {}", attempt.grant.node))
    })
}

fn failure_beside_lead(job: &Job) -> Option<String> {
    if job.live.tasks == 0 || job.is_array() {
        return None;
    }
    let has_failed = |attempt: &&Attempt| {
        attempt
            .exit
            .as_ref()
            .is_some_and(|exit| exit.code() != Some(0) && job.defers_to_lead(attempt, exit))
    };
    let failed = job.attempts().find(has_failed)?;
    let role = &job.accepted.spec.roles[failed.grant.role].name;
    Some(format!("{role}.{} has failed, and the lead goes on", failed.index))
}
