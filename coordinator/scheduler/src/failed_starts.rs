//! What follows when a sound node cannot start a job. The job moves or waits, and the node keeps its
//! score, so that one user's job never costs the others a node.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{
        ending::{Ending, Exit, NextTry},
        spec::Accepted,
    },
    node::cuda::CudaVersion,
};
use serde::{Deserialize, Serialize};

use crate::{
    Scheduler,
    event::Event,
    gang::Shape,
    job::{Attempt, Job, Stop},
};

/// A job that this many nodes could not start, or soon went down under, is probably the cause itself.
pub(crate) const MAX_ATTEMPTS: u32 = 5;
/// A job must fit one journal record, with the cause that each of these nodes gave.
const MAX_UNFIT_NODES: usize = 32;
const FIRST_PAUSE: Seconds = Seconds(5);
const PAUSE_GROWTH: u64 = 6;
/// After the pause, for so long only other nodes are tried.
const OTHER_NODES_FIRST_FOR: Seconds = Seconds::minutes(5);

/// Why a job keeps off a sound node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Unfit {
    detail: String,
    /// Set if the cause may pass.
    until: Option<Timestamp>,
}

fn pause_after(attempt: &Attempt) -> Seconds {
    FIRST_PAUSE.share(PAUSE_GROWTH.pow(attempt.failed_starts.min(MAX_ATTEMPTS)), 1)
}

/// The stop that leads to the next try, unless the job has had enough of them.
pub(crate) fn stop_for(
    now: Timestamp,
    attempt: &Attempt,
    next_try: NextTry,
    detail: &str,
) -> Option<Stop> {
    match next_try {
        NextTry::ByInventory => Some(Stop::Withdrawn),
        _ if attempt.failed_starts + 1 >= MAX_ATTEMPTS => None,
        NextTry::OnAnotherNode | NextTry::WithCuda(_) => Some(Stop::Requeue),
        NextTry::Later | NextTry::LaterElsewhere => {
            let after = Ending::CannotStart { detail: detail.to_owned() };
            Some(Stop::Retry { after, at: now + pause_after(attempt) })
        }
    }
}

impl Job {
    pub(crate) fn note_failed_start(&mut self, at: Timestamp, attempt: &Attempt) {
        let Some(Exit::CannotStart { detail, next_try: Some(next_try) }) = &attempt.exit else {
            return;
        };
        let until = match next_try {
            NextTry::OnAnotherNode => None,
            NextTry::LaterElsewhere => Some(at + pause_after(attempt) + OTHER_NODES_FIRST_FOR),
            // No other node is left, so after the pause each gets another chance.
            NextTry::Later => return self.unfit_nodes.clear(),
            NextTry::WithCuda(_) | NextTry::ByInventory => return,
        };
        if self.unfit_nodes.len() >= MAX_UNFIT_NODES {
            self.unfit_nodes.pop_first();
        }
        self.unfit_nodes
            .insert(attempt.grant.node.clone(), Unfit { detail: detail.clone(), until });
    }

    /// When a node that could not start the job is next given another chance.
    pub(crate) fn next_second_chance(&self) -> Option<Timestamp> {
        self.unfit_nodes.values().filter_map(|unfit| unfit.until).min()
    }

    pub(crate) fn give_second_chances(&mut self, at: Timestamp) {
        self.unfit_nodes.retain(|_, unfit| unfit.until.is_none_or(|until| until > at));
    }
}

impl Scheduler {
    /// The shape of the job's gang, or else of one more task, without the nodes that cannot start it.
    pub(crate) fn shape_of(&self, job: &Job, is_alone: bool) -> Shape {
        let mut shape = Shape::of(job, is_alone, &self.rules);
        let causes =
            job.unfit_nodes.iter().map(|(node, unfit)| (node.clone(), unfit.detail.clone()));
        let mut unfit_nodes = BTreeMap::from_iter(causes);
        for machine in self.fleet.with_failed_homes() {
            if let Some(detail) = machine.inventory.failed_homes.get(&job.accepted.user.name) {
                unfit_nodes.insert(machine.name.clone(), detail.clone());
            }
        }
        for demand in &mut shape.roles {
            demand.unfit_nodes.clone_from(&unfit_nodes);
        }
        shape
    }

    /// Files these users' jobs again, since a node has begun or ceased to be unfit for them.
    pub(crate) fn refile_jobs_of(&mut self, now: Timestamp, users: &BTreeMap<UserName, String>) {
        for user in users.keys() {
            let jobs: Vec<_> = self.state.jobs_of(user, JobId::NONE).map(|job| job.id).collect();
            for job in jobs {
                self.job_changed(now, job);
            }
            self.begin_pass();
        }
    }

    /// Turns the next try that an agent suggests into one that the cluster can offer, if there is any.
    pub(crate) fn choose_next_try(
        &mut self,
        now: Timestamp,
        id: AttemptId,
        suggested: NextTry,
    ) -> Option<NextTry> {
        match suggested {
            NextTry::ByInventory => Some(suggested),
            NextTry::WithCuda(version) => self.require_cuda(now, id, version).then_some(suggested),
            NextTry::OnAnotherNode => self.could_start_elsewhere(id).then_some(suggested),
            _ if self.could_start_elsewhere(id) => Some(NextTry::LaterElsewhere),
            NextTry::Later | NextTry::LaterElsewhere => Some(NextTry::Later),
        }
    }

    fn could_start_elsewhere(&self, id: AttemptId) -> bool {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return false };
        // An elastic role can do without a task that it has added.
        if attempt.is_alone && !job.is_array() {
            return true;
        }
        let mut shape = Shape::of(job, attempt.is_alone, &self.rules);
        for demand in &mut shape.roles {
            demand.exclude.extend(job.unfit_nodes.keys().cloned());
            demand.exclude.insert(attempt.grant.node.clone());
            // A node that is down or drained may stay so for long.
            let closed = self.fleet.machines.iter().filter(|machine| !machine.open);
            demand.exclude.extend(closed.map(|machine| machine.name.clone()));
        }
        self.could_ever_hold(&shape)
    }

    /// Makes the attempt's role ask for this CUDA. False if no node could then hold the job.
    fn require_cuda(&mut self, now: Timestamp, id: AttemptId, version: CudaVersion) -> bool {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return false };
        let mut accepted = Accepted::clone(&job.accepted);
        let role = &mut accepted.spec.roles[attempt.grant.role];
        if role.cuda >= Some(version) {
            return true;
        }
        role.cuda = Some(version);
        if self.admit(&accepted.spec, false).is_err() {
            return false;
        }
        let predicted = job.predicted;
        let accepted = Arc::new(accepted);
        self.decide(now, Event::JobAmended { job: id.job, accepted, predicted });
        true
    }
}
