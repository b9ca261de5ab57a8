//! Notes on an admitted job: what its submitter may not expect.

use remuda_common::{base::time::Timestamp, job::spec::Accepted, policy::Order};

use crate::{
    admission::plan::AdmittedJob,
    fair_share::ShareView,
    nodes::ClusterView,
    placement::{gang::Gang, shape::Shape},
    state::State,
};

pub(crate) fn submission_notes(
    now: Timestamp,
    cluster: ClusterView<'_>,
    shares: ShareView<'_>,
    job: &AdmittedJob,
) -> Vec<String> {
    let accepted = job.accepted();
    let spec = &accepted.spec;
    let policy = &cluster.rules.policy;
    let mut notes = job.sizing_notes().to_vec();
    notes.extend(deadline_note(now, cluster.state, accepted));
    let has_urgency = spec.priority != 0 || spec.deadline.is_some();
    if has_urgency && matches!(policy.order, Order::FirstCome | Order::Shortest) {
        notes.push(format!(
            "the queue's order is {}, so a priority or deadline does not move it",
            policy.order
        ));
    }
    notes.extend(quota_note(cluster, shares, accepted));
    notes.extend(super::slurm_mapping::unmapped_names(policy, spec));
    if spec.time_limit.is_none() && spec.slurm.as_ref().is_some_and(|batch| batch.warning.is_some())
    {
        notes.push("it has no time limit, so --signal changes nothing".to_owned());
    }
    if spec.keep_going && spec.array.is_none() {
        notes.push("it is no array, so --keep-going changes nothing".to_owned());
    }
    if policy.paused {
        notes.push("the scheduler is paused, so it waits".to_owned());
    }
    notes
}

fn deadline_note(now: Timestamp, state: &State, job: &Accepted) -> Option<String> {
    let deadline = job.spec.deadline?;
    let run = state.predictor().predict(job);
    if now + run > deadline {
        return Some(format!(
            "it cannot make its deadline of {deadline:#} if it runs for {run}, as expected"
        ));
    }
    let limit = job.spec.time_limit.filter(|limit| now + *limit > deadline)?;
    Some(format!("it will miss its deadline of {deadline:#} if it needs all of its {limit}"))
}

/// Says so if the job is over a quota all by itself.
fn quota_note(cluster: ClusterView<'_>, shares: ShareView<'_>, job: &Accepted) -> Option<String> {
    let headroom = shares.headroom_of_new_job(job);
    if headroom.is_unlimited() {
        return None;
    }
    let gang = Gang::new(&Shape::of_stage(&job.spec, 0, cluster.rules), &cluster.index.kinds);
    let reason = headroom.emptied().refusal(
        cluster.rules,
        &job.user.name,
        gang.min_charge(cluster.index),
    )?;
    Some(format!("it waits until the policy changes, since by itself it is {reason}"))
}
