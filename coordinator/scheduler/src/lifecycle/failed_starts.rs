//! What follows when a healthy node cannot start a job. The job moves or waits, and the node keeps
//! its score, so that one user's job never costs the others a node.

use std::sync::Arc;

use remuda_common::{
    base::time::Timestamp,
    job::{
        ending::{Ending, NextTry},
        spec::Accepted,
    },
    node::cuda::CudaVersion,
};

use crate::{
    admission::{
        AdmissionView,
        feasibility::{could_ever_hold, is_admissible},
    },
    placement::shape::Shape,
    state::{
        event::Event,
        job::{Attempt, Job, Stop},
        unfit_nodes::{MAX_ATTEMPTS, pause_after},
    },
};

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

/// How to try again after a failed start.
pub(crate) struct RetryPlan {
    /// `None` if the cluster can offer no next try.
    pub next_try: Option<NextTry>,
    /// Makes the job ask for the CUDA version that it has turned out to need.
    pub amendment: Option<Event>,
}

/// Turns the next try that an agent suggests into one that the cluster can offer.
pub(crate) fn plan_next_try(
    view: AdmissionView<'_>,
    job: &Job,
    attempt: &Attempt,
    suggested: NextTry,
) -> RetryPlan {
    let next_try = match suggested {
        NextTry::WithCuda(version) => return require_cuda(view, job, attempt, version),
        NextTry::ByInventory => Some(suggested),
        NextTry::OnAnotherNode => could_start_elsewhere(view, job, attempt).then_some(suggested),
        _ if could_start_elsewhere(view, job, attempt) => Some(NextTry::LaterElsewhere),
        NextTry::Later | NextTry::LaterElsewhere => Some(NextTry::Later),
    };
    RetryPlan { next_try, amendment: None }
}

fn could_start_elsewhere(view: AdmissionView<'_>, job: &Job, attempt: &Attempt) -> bool {
    // An elastic role can do without a task that it has added.
    if attempt.is_alone && !job.is_array() {
        return true;
    }
    let mut shape = Shape::of_unit(job, attempt.is_alone, view.cluster.rules);
    for demand in &mut shape.roles {
        demand.exclude.extend(job.unfit_nodes.keys().cloned());
        demand.exclude.insert(attempt.grant.node.clone());
        // A node that is down or drained may stay so for a long time.
        let closed = view.cluster.index.nodes.iter().filter(|node| !node.open);
        demand.exclude.extend(closed.map(|node| node.name.clone()));
    }
    could_ever_hold(view, &shape)
}

fn require_cuda(
    view: AdmissionView<'_>,
    job: &Job,
    attempt: &Attempt,
    version: CudaVersion,
) -> RetryPlan {
    let next_try = Some(NextTry::WithCuda(version));
    let mut accepted = Accepted::clone(&job.accepted);
    let role = &mut accepted.spec.roles[attempt.grant.role];
    if role.cuda >= Some(version) {
        return RetryPlan { next_try, amendment: None };
    }
    role.cuda = Some(version);
    if !is_admissible(view, &accepted.spec) {
        return RetryPlan { next_try: None, amendment: None };
    }
    let amendment =
        Event::JobAmended { job: job.id, accepted: Arc::new(accepted), predicted: job.predicted };
    RetryPlan { next_try, amendment: Some(amendment) }
}
