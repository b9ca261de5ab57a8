//! A detailed record of how jobs that ask for one are scheduled. It is no part of the state.

use std::collections::BTreeMap;

use remuda_common::base::{
    error::UserError,
    ids::{JobId, UserName},
    text::counted,
    time::Timestamp,
    units::Seconds,
};

use crate::{
    Scheduler,
    event::{Event, Grant, NextAction},
    pass::Pass,
    queue::Entry,
    terms::listed,
};

/// Each look asks every node, so few jobs are traced, and not at every pass.
const TRACED_PER_USER: usize = 8;
const LOOK_EVERY: Seconds = Seconds(1);
const NODES_SHOWN: usize = 8;

#[derive(Default, Clone)]
pub(crate) struct Traces {
    /// For each unfinished job that is traced, when its wait was last looked at, and what that found.
    pub jobs: BTreeMap<JobId, Option<(Timestamp, String)>>,
    lines: Vec<(JobId, Timestamp, String)>,
}

fn describe_grant(grant: &Grant) -> String {
    let gpus = if grant.gpus.is_empty() {
        String::new()
    } else {
        format!(", {} of {}", grant.gpu_share, listed(Vec::from_iter(&grant.gpus)))
    };
    format!("{} ({}, {}{gpus})", grant.node, counted(grant.cpus, "CPU"), grant.memory)
}

fn describe(event: &Event) -> Option<String> {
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
        Event::DependenciesMet { .. } => "its dependencies are met".to_owned(),
        Event::BackOffEnded { .. } => "its back-off has ended".to_owned(),
        Event::JobPlaced { task: Some(task), grants: own, .. } => {
            format!("task {task} placed on {}", grants(own))
        }
        Event::JobPlaced { grants: own, .. } => format!("placed on {}", grants(own)),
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

impl Scheduler {
    pub fn take_trace(&mut self) -> Vec<(JobId, Timestamp, String)> {
        std::mem::take(&mut self.traces.lines)
    }

    pub(crate) fn check_trace_room(&self, user: &UserName) -> Result<(), UserError> {
        let jobs = self.traces.jobs.keys().filter_map(|job| self.state.job(*job));
        if jobs.filter(|job| job.accepted.user.name == *user).count() < TRACED_PER_USER {
            Ok(())
        } else {
            Err(UserError::new(format!(
                "a user has at most {TRACED_PER_USER} unfinished jobs with `--trace`"
            )))
        }
    }

    pub(crate) fn trace_event(&mut self, now: Timestamp, event: &Event) {
        let job = event.job().filter(|job| {
            !self.is_forecast && self.state.job(*job).is_some_and(|job| job.accepted.spec.trace)
        });
        self.traces.lines.extend(job.and_then(|job| Some((job, now, describe(event)?))));
    }

    /// How placement ranks the nodes, just before it places a unit.
    pub(crate) fn trace_choice(&mut self, now: Timestamp, entry: &Entry) {
        let Some(lane) =
            self.queue.lane(entry.lane).filter(|_| self.traces.jobs.contains_key(&entry.job()))
        else {
            return;
        };
        let rooms = self
            .access(now, &lane.shape, self.leave(now, entry))
            .rooms(0..self.fleet.machines.len());
        let mut scorer = self.scorer();
        scorer.taste = crate::starting::taste_of(&self.state, entry, self.placements);
        let lines = lane.gang.wants.iter().map(|want| {
            let offers = rooms.iter().filter_map(|&(node, room)| {
                let machine = &self.fleet.machines[node];
                let slots = want.slots(machine, room).ok()?;
                Some((scorer.cost(want, machine, room), &machine.name, slots))
            });
            let mut offers = Vec::from_iter(offers);
            offers.sort();
            let best = offers
                .iter()
                .take(NODES_SHOWN)
                .map(|(cost, name, slots)| format!("{name} (room for {slots}, {cost})"));
            let placement = self.rules.policy.placement;
            (
                entry.job(),
                now,
                format!(
                    "{} could take it; by {placement}, the best first: {}",
                    counted(offers.len(), "node"),
                    listed(best.collect())
                ),
            )
        });
        let lines = Vec::from_iter(lines);
        self.traces.lines.extend(lines);
    }

    /// At the end of a pass, each new reason for a wait.
    pub(crate) fn trace_waits(&mut self, now: Timestamp, pass: &mut Pass) {
        for (id, last) in self.traces.jobs.clone() {
            let Some((job, entry)) = self.state.job(id).zip(self.queue.entry(id)) else { continue };
            if let Some(next) =
                last.as_ref().map(|(at, _)| *at + LOOK_EVERY).filter(|next| *next > now)
            {
                pass.wake_by(next);
                continue;
            }
            let mut parts = Vec::from_iter(self.viewer(now).summary(job).reason);
            if let Some(lane) = self.queue.lane(entry.lane).filter(|_| entry.is_listed) {
                let mut reasons = Vec::new();
                self.add_reasons(now, job, &entry, &lane.shape, &mut reasons);
                parts.extend(
                    reasons
                        .into_iter()
                        .filter(|reason| reason.role.is_some())
                        .map(|reason| reason.message),
                );
                parts.push(format!("{} ahead", counted(self.jobs_ahead(now, &entry), "job")));
            }
            let text = parts.join("; ");
            self.traces
                .lines
                .extend(last.is_none_or(|(_, said)| said != text).then(|| (id, now, text.clone())));
            self.traces.jobs.insert(id, Some((now, text)));
        }
    }
}
