//! Changes that people make to an unfinished job. What the job's attempts hold never changes.

use std::sync::Arc;

use remuda_common::{
    api::job_updates::JobUpdate,
    base::{error::UserError, ids::JobId, time::Timestamp, units::Seconds},
    job::spec::{Accepted, JobSpec},
};

use crate::{
    admission::feasibility::check_fit,
    admission::{AdmissionView, Rejection, feasibility::is_admissible, plan::check_and_complete},
    allocation::PassView,
    fair_share::accounting::ChargeSource,
    nodes::ClusterView,
    placement::{gang::Gang, shape::Shape},
    state::{
        event::Event,
        job::{Attempt, Job},
    },
};

/// Admits a change of a job's priority, time limit or class, by the checks that a new job passes
/// and those that protect other jobs.
pub(crate) fn plan_update(
    admission: AdmissionView<'_>,
    view: &PassView<'_>,
    id: JobId,
    update: JobUpdate,
    is_operator: bool,
) -> Result<Event, Rejection> {
    let state = view.cluster.state;
    update.check().map_err(Rejection::Invalid)?;
    let job = state.find_active_job(id).map_err(Rejection::Conflict)?;
    let old = &job.accepted.spec;
    let mut new = Accepted::clone(&job.accepted);
    new.spec.priority = update.priority.unwrap_or(old.priority);
    new.spec.time_limit = update.time_limit.or(old.time_limit);
    new.spec.class = update.class.clone().or(new.spec.class);
    if update.time_limit.is_some() || update.class.is_some() {
        check_and_complete(admission, &mut new)?;
    }
    if new.spec.class != old.class {
        if is_admissible(admission, old) {
            // The hint is about flags that only a new job has.
            check_fit(admission, &new.spec)
                .map_err(|error| Rejection::NeverFits(UserError::new(error.message)))?;
        }
        check_new_class(view, job, &new).map_err(Rejection::Conflict)?;
    }
    for attempt in job.live_attempts().filter(|attempt| attempt.is_staying()) {
        check_new_limit(view, job, attempt, &new.spec, is_operator).map_err(Rejection::Conflict)?;
    }
    let predicted = if new.spec.time_limit == old.time_limit {
        job.predicted
    } else {
        state.predictor().predict(&new)
    };
    Ok(Event::JobAmended { job: id, accepted: Arc::new(new), predicted })
}

/// Checks that the new class could have given the job what it already holds.
fn check_new_class(view: &PassView<'_>, job: &Job, new: &Accepted) -> Result<(), UserError> {
    let ClusterView { rules, index, .. } = view.cluster;
    let shape = Shape::of_stage(&new.spec, job.stage, rules);
    let gang = Gang::new(&shape, &index.kinds);
    let shares_nodes_alike =
        shape.scope.whole_nodes == rules.scope_of(&job.accepted.spec).whole_nodes;
    for position in job.live_attempts().filter_map(|attempt| index.position(&attempt.grant.node)) {
        let node = &index.nodes[position];
        if !shares_nodes_alike || !gang.requests[0].is_in_scope(node) {
            return Err(UserError::new(format!(
                "it runs on {}, where that class would not have put it",
                node.name
            )));
        }
    }
    let mut headroom = view.shares.headroom_of_new_job(new);
    if let Some(old) = view.shares.accounting.charge_of(ChargeSource::Job(job.id)) {
        headroom.release(old.key, old.usage.charged);
    }
    match headroom.refusal(rules, &new.user.name, job.live.granted) {
        Some(reason) => Err(UserError::new(format!("in that class it would be {reason}"))),
        None => Ok(()),
    }
}

/// Checks that the attempt's new end breaks no promise that was made on the strength of its old
/// one.
fn check_new_limit(
    view: &PassView<'_>,
    job: &Job,
    attempt: &Attempt,
    new: &JobSpec,
    is_operator: bool,
) -> Result<(), UserError> {
    let ClusterView { rules, index, .. } = view.cluster;
    if let Some(limit) = new.time_limit
        && let Some(at) = job.limit_of(attempt, Some(limit))
        && at <= view.now
    {
        let run = Seconds::from(view.now.since(at - limit));
        return Err(UserError::new(format!("it has already run for {run}"))
            .hint("the limit counts from its start; `remuda cancel` stops it now"));
    }
    let name = &attempt.grant.node;
    let Some(position) = index.position(name) else { return Ok(()) };
    let node = &index.nodes[position];
    let new_end = new.time_limit.map(|limit| {
        job.limit_of(attempt, Some(limit)).unwrap_or(attempt.placed_at + limit) + new.grace
    });
    let runs_past = |at: Timestamp| new_end.is_none_or(|end| end > at);
    let was_gone_by = |at: Timestamp| job.latest_end(attempt).is_some_and(|end| end <= at);

    let of_its_gpus = node
        .gpu_drains
        .iter()
        .filter(|pending| attempt.grant.gpus.contains(&node.inventory.gpus[pending.gpu].uuid));
    for drain in node.drain.iter().chain(of_its_gpus.map(|pending| &pending.drain)) {
        if !is_operator && was_gone_by(drain.at) && runs_past(drain.at) {
            return Err(UserError::new(format!("it would still run when {name} is {drain}"))
                .hint("an operator may still extend it"));
        }
    }
    for window in &node.windows {
        let is_evicted = |spec: &JobSpec| {
            rules.yields_above(spec).is_some_and(|priority| priority < window.priority)
        };
        let was_clear = was_gone_by(window.start) || is_evicted(&job.accepted.spec);
        if new.booking.is_none() && was_clear && runs_past(window.start) && !is_evicted(new) {
            return Err(UserError::new(format!(
                "it would run into booking {}, which has {name} from {:#}",
                window.booking, window.start
            )));
        }
    }
    for reservation in view.backfill.reservations() {
        let other = reservation.job();
        if !is_operator
            && other != job.id
            && reservation.has_node(position)
            && let Some(at) = reservation.plan.at
            && was_gone_by(at)
            && runs_past(at)
        {
            return Err(UserError::new(format!(
                "that would delay job {other}, which has been promised {name} by {at:#}"
            ))
            .hint("an operator may still extend it"));
        }
    }
    Ok(())
}
