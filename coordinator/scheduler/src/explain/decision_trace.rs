//! A detailed log of how a job with `--trace` is scheduled. The log is not part of the state.

use std::collections::BTreeMap;

use remuda_common::base::{ids::JobId, text::counted, time::Timestamp, units::Seconds};

use crate::{
    allocation::{Candidate, PassView},
    explain::why::add_node_reasons,
    fair_share::order::jobs_ahead,
    state::{
        State,
        event::{Event, Grant, NextAction},
        job::Job,
    },
    text::listed,
};

/// Describing a wait asks every node, so it is done at most this often for each job.
const DESCRIBE_WAIT_EVERY: Seconds = Seconds(1);
const NODES_SHOWN: usize = 8;

/// The latest description of a job's wait.
#[derive(Clone)]
struct LastWait {
    at: Timestamp,
    text: String,
}

/// The part that collects the lines of the traces.
#[derive(Default, Clone)]
pub(crate) struct DecisionTrace {
    /// Every unfinished job that is traced.
    jobs: BTreeMap<JobId, Option<LastWait>>,
    lines: Vec<(JobId, Timestamp, String)>,
    is_off: bool,
}

impl DecisionTrace {
    pub fn is_traced(&self, job: JobId) -> bool {
        self.jobs.contains_key(&job)
    }

    pub fn traced_jobs(&self) -> Vec<JobId> {
        self.jobs.keys().copied().collect()
    }

    /// When the job's wait may next be described, if it has been before.
    pub fn next_description_at(&self, job: JobId) -> Option<Timestamp> {
        Some(self.jobs.get(&job)?.as_ref()?.at + DESCRIBE_WAIT_EVERY)
    }

    pub fn take_lines(&mut self) -> Vec<(JobId, Timestamp, String)> {
        std::mem::take(&mut self.lines)
    }

    pub fn turn_off(&mut self) {
        self.is_off = true;
        self.jobs.clear();
    }

    pub fn on_job_changed(&mut self, job: &Job) {
        if job.finish.is_some() {
            self.jobs.remove(&job.id);
        } else if job.accepted.spec.trace && !self.is_off {
            self.jobs.entry(job.id).or_default();
        }
    }

    pub fn on_event(&mut self, now: Timestamp, state: &State, event: &Event) {
        if !self.is_off
            && let Some(job) = event.job().and_then(|id| state.job(id))
            && job.accepted.spec.trace
            && let Some(line) = describe_event(event)
        {
            self.add_line(now, job.id, line);
        }
    }

    /// Logs the description of a job's wait, if it differs from the last one.
    pub fn on_wait(&mut self, now: Timestamp, job: JobId, text: String) {
        let last = self.jobs.insert(job, Some(LastWait { at: now, text: text.clone() })).flatten();
        if last.is_none_or(|last| last.text != text) {
            self.add_line(now, job, text);
        }
    }

    pub fn add_line(&mut self, now: Timestamp, job: JobId, line: String) {
        self.lines.push((job, now, line));
    }
}

/// How placement ranks the nodes for the job: one line for each role.
pub(crate) fn describe_choice(view: &PassView<'_>, candidate: &Candidate<'_>) -> Vec<String> {
    let index = view.cluster.index;
    let placement = view.cluster.rules.policy.placement;
    let rooms = candidate.eligibility.rooms(index.positions());
    let mut scorer = view.placer.scorer_for(view.cluster, candidate.job);
    let mut lines = Vec::new();
    for request in &candidate.class.gang.requests {
        let mut offers = Vec::new();
        for &(position, room) in &rooms {
            let node = &index.nodes[position];
            if let Ok(count) = request.slot_count(node, room) {
                offers.push((scorer.cost(request, node, room), &node.name, count));
            }
        }
        offers.sort();
        let best = offers
            .iter()
            .take(NODES_SHOWN)
            .map(|(cost, name, count)| format!("{name} (room for {count}, {cost})"));
        lines.push(format!(
            "{} could take it; by {placement}, the best first: {}",
            counted(offers.len(), "node"),
            listed(best.collect())
        ));
    }
    lines
}

/// The job's one-line `reason`, what the nodes have against the job, and its place in the queue.
pub(crate) fn describe_wait(
    view: &PassView<'_>,
    candidate: &Candidate<'_>,
    reason: Option<String>,
) -> String {
    let mut parts: Vec<String> = reason.into_iter().collect();
    if candidate.entry.is_listed {
        let mut reasons = Vec::new();
        add_node_reasons(view, candidate, &mut reasons);
        parts.extend(
            reasons.into_iter().filter(|reason| reason.role.is_some()).map(|reason| reason.message),
        );
        let ahead = jobs_ahead(view.now, view.shares, view.queue, &candidate.entry);
        parts.push(format!("{} ahead", counted(ahead, "job")));
    }
    parts.join("; ")
}

fn describe_event(event: &Event) -> Option<String> {
    let grants = |grants: &[Grant]| listed(grants.iter().map(describe_grant).collect());
    Some(match event {
        Event::JobSubmitted { accepted, predicted, .. } => {
            format!(
                "submitted to class {}, and predicted to run for {predicted}",
                accepted.spec.class.clone().unwrap_or_default()
            )
        }
        Event::JobAmended { .. } => "updated".to_owned(),
        Event::JobHeld { by, .. } => format!("held by {by}"),
        Event::JobReleased { .. } => "released".to_owned(),
        Event::OwnerAccessChanged { has_access: true, .. } => {
            "its user has access again".to_owned()
        }
        Event::OwnerAccessChanged { .. } => "held, since its user has lost access".to_owned(),
        Event::DependenciesMet { .. } => "its dependencies are met".to_owned(),
        Event::BackoffEnded { .. } => "its back-off has ended".to_owned(),
        Event::JobPlaced { task: Some(task), grants: placed, .. } => {
            format!("task {task} placed on {}", grants(placed))
        }
        Event::JobPlaced { grants: placed, .. } => format!("placed on {}", grants(placed)),
        Event::TaskDuplicated { task, grant, .. } => {
            format!("task {task} straggles, and gets a duplicate on {}", describe_grant(grant))
        }
        Event::DuplicateDropped { attempt } => {
            format!("attempt {attempt} is a duplicate, and its room is wanted")
        }
        Event::AttemptStarted { attempt, .. } => format!("attempt {attempt} has started"),
        Event::AttemptWarned { attempt } => {
            format!("attempt {attempt} is told that its time limit is near")
        }
        Event::StopRequested { stop, .. } => format!("told to stop: {stop}"),
        Event::AttemptReleased { attempt, .. } => {
            format!("attempt {attempt} has released its resources, and saves its files")
        }
        Event::CheckpointSaved { .. } => "its checkpoint is saved".to_owned(),
        Event::TaskCancelled { task, by, .. } => format!("{by} has cancelled task {task}"),
        Event::JobKilled { .. } => "killed".to_owned(),
        Event::AttemptEnded { attempt, exit, then, .. } => {
            let code = exit.code().map(|code| format!(" with code {code}")).unwrap_or_default();
            let then = match then {
                NextAction::GoOn => "the others go on".to_owned(),
                NextAction::StopTheRest(stop) => format!("the others are stopped: {stop}"),
                NextAction::Requeue(stop) => format!("back in the queue: {stop}"),
                NextAction::Finish(ending) => format!("the job has ended: {ending}"),
                NextAction::OfTask(stop) => format!("of its task: {stop}"),
                NextAction::Withdrawn => "another copy of the task counts".to_owned(),
            };
            format!("attempt {attempt} has ended{code}; {then}")
        }
        Event::JobEnded { ending, .. } => format!("the job has ended: {ending}"),
        Event::JobWidened { width, .. } => format!("it may grow to {}", counted(width, "task")),
        Event::RoomClaimed { claim, .. } => format!(
            "it preempts jobs {}, and claims {}",
            listed(claim.victims.clone()),
            grants(&claim.grants)
        ),
        _ => return None,
    })
}

fn describe_grant(grant: &Grant) -> String {
    let gpus = if grant.gpus.is_empty() {
        String::new()
    } else {
        format!(", {} of {}", grant.gpu_share, listed(grant.gpus.iter().collect()))
    };
    format!("{} ({}, {}{gpus})", grant.node, counted(grant.cpus, "CPU"), grant.memory)
}
