//! The attempts that an agent must have on its node.

use remuda_common::{
    base::{ids::NodeName, units::Gpus},
    job::ending::Ending,
    protocol::agent::{Assignment, StopCause, StopOrder},
};

use crate::{
    lifecycle::start_throttle::StartThrottle,
    state::{
        State,
        job::{Attempt, Job, Stop},
    },
};

/// Every attempt that should be on the node.
pub(crate) fn assignments(
    state: &State,
    throttle: &StartThrottle,
    node: &NodeName,
) -> Vec<Assignment> {
    state.attempts_on(node).map(|(job, attempt)| assignment(throttle, job, attempt)).collect()
}

fn assignment(throttle: &StartThrottle, job: &Job, attempt: &Attempt) -> Assignment {
    let grant = attempt.original_grant();
    let spec = &job.accepted.spec;
    let shares_a_gpu = grant.gpu_memory.0 > 0 && grant.gpu_share < Gpus::whole(1);
    Assignment {
        id: attempt.id,
        gpus: grant.gpus.clone(),
        gpu_share: grant.gpu_share,
        gpu_memory_limit: shares_a_gpu.then_some(grant.gpu_memory),
        has_predicted_memory: spec
            .roles
            .get(grant.role)
            .is_some_and(|role| role.auto_memory && role.memory.is_some()),
        is_colocated: job.colocated_with(attempt).is_some(),
        user: Some(job.accepted.user.name.clone()),
        may_start: throttle.may_start(&grant.node, attempt.id),
        follows: grant.follows,
        // An attempt that a backup has as starting may have run since, and must not run again.
        started: attempt.started_at.is_some() || job.may_have_run(),
        warn: attempt.is_warned,
        stop: attempt.stop.as_ref().map(|stop| stop_order(job, stop)),
        grace: spec.grace,
        incarnation: 0,
    }
}

fn stop_order(job: &Job, stop: &Stop) -> StopOrder {
    let signal = job.accepted.spec.signal;
    match stop {
        _ if job.is_killed => StopOrder::KILL,
        Stop::Superseded => StopOrder::KILL,
        Stop::Preempt(_) => StopOrder { signal, cause: StopCause::Preempted },
        Stop::End(Ending::Idle { .. }) => StopOrder { signal, cause: StopCause::Stopped },
        Stop::End(Ending::TimeLimit { .. } | Ending::BookingEnded { .. }) => {
            StopOrder { signal, cause: StopCause::TimeLimit }
        }
        _ => StopOrder::PLAIN,
    }
}
