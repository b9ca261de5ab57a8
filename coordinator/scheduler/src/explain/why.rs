//! Puts together the reasons for one job's wait.

use std::collections::BTreeSet;

use remuda_common::{
    api::{
        explanation::{Explanation, Reason, ReservationView},
        jobs::JobSummary,
        pending_reason::PendingReason,
        policy_reason::PolicyReason,
    },
    base::{ids::JobId, text::counted, time::Timestamp, units::Seconds},
    job::state::JobState,
    node::resources::Resources,
};

use crate::{
    allocation::{Candidate, PassView},
    backfill::reserve::reservation_due_at,
    explain::{
        StatusView,
        blockers::{Occupant, holder, unsuitable_nodes},
        forecast::Forecast,
        node_fit::{NodeFit, RefusalGroup, RoleFit, role_fit},
        policy_reasons::{booking_reasons, priority_reasons, share_reason, sum_shares},
    },
    fair_share::accounting::ChargeSource,
    fair_share::order::jobs_ahead,
    invariant::{Checked, InvariantError},
    placement::gang::Gang,
    policy::compiled::WorkKind,
    preemption::CLAIM_MARGIN,
    state::job::Job,
};

/// The one main reason for a wait: how the job fits on the nodes, and any rule that holds it back.
/// `charge` gives what the job would be charged, and is called only if a quota applies.
pub(crate) fn pending_reason(
    view: &StatusView<'_>,
    candidate: &Candidate<'_>,
    fit: NodeFit,
    charge: impl FnOnce() -> Resources,
) -> PendingReason {
    let has_room = fit.reason.room_for >= fit.reason.tasks;
    PendingReason {
        role: candidate.job.accepted.spec.roles[fit.role].name.clone(),
        restraint: policy_reason(view, candidate, has_room, charge),
        ..fit.reason
    }
}

fn policy_reason(
    view: &StatusView<'_>,
    candidate: &Candidate<'_>,
    has_room: bool,
    charge: impl FnOnce() -> Resources,
) -> Option<PolicyReason> {
    let PassView { now, cluster, backfill, .. } = view.pass;
    let Candidate { job, entry, bypass, .. } = candidate;
    if cluster.rules.policy.paused {
        return Some(PolicyReason::Paused);
    }
    if cluster.state.records().awaits_review {
        return Some(PolicyReason::AwaitingReview);
    }
    if !job.claims.is_empty() {
        let victims = job.claims.iter().flat_map(|claim| claim.victims.iter().copied());
        let is_leaving =
            |id: &JobId| cluster.state.job(*id).is_some_and(|victim| victim.live.leaving > 0);
        let leaving: BTreeSet<JobId> = victims.filter(is_leaving).collect();
        return Some(PolicyReason::Preempting { jobs: leaving.into_iter().collect() });
    }
    if !entry.is_listed
        && let Some(reason) = view.scaler.allowance(now, cluster, job).reason
    {
        return Some(reason);
    }
    let headroom = view.pass.headroom(entry, *bypass);
    if !headroom.is_unlimited()
        && let Some(reason) = headroom.refusal(cluster.rules, &job.accepted.user.name, charge())
        && (has_room || matches!(reason, PolicyReason::OverQuota { .. }))
    {
        return Some(reason);
    }
    let blocker = backfill.blocker_in(cluster.rules.root_pool_of(entry.queue.group))?;
    (has_room && blocker != job.id).then_some(PolicyReason::Behind { job: blocker })
}

/// The nodes that are reserved for a job, and when the job will have them.
pub(crate) fn reservation_view(view: &PassView<'_>, job: JobId) -> Option<ReservationView> {
    let plan = &view.backfill.public_reservation_of(job)?.plan;
    let nodes = plan.spare.keys().map(|&node| view.cluster.index.nodes[node].name.clone());
    Some(ReservationView { nodes: nodes.collect(), latest_start: plan.at })
}

/// An explanation that lacks only the job's expected start.
pub(crate) struct DraftExplanation {
    explanation: Explanation,
    /// Set if the job has not started, and so has a start to expect.
    pending_job: Option<Job>,
}

/// Explains a job. `occupants` are the running jobs, as [`occupants`] lists them.
pub(crate) fn explain(
    view: &PassView<'_>,
    job: &Job,
    summary: JobSummary,
    occupants: &[Occupant],
) -> Checked<DraftExplanation> {
    let mut why = job.why_not_waiting(summary.reason);
    let Some(entry) = view.queue.entry(job.id) else {
        return Ok(DraftExplanation { explanation: why, pending_job: None });
    };
    let candidate = view.candidate(&entry)?;
    let rule = summary.waiting.and_then(|reason| reason.restraint);
    // Otherwise the job waits for a person, a time or another job, and its size makes no
    // difference.
    let size_matters = matches!(
        rule,
        None | Some(PolicyReason::OverQuota { .. } | PolicyReason::QuotaHeldFor { .. })
    );
    let over_quota_by = match rule {
        Some(PolicyReason::OverQuota { wanted, .. }) => Some(wanted),
        _ => None,
    };
    let headroom = view.shares.headroom(entry.charge_key);
    let fills_quota = |source| match (over_quota_by, view.shares.accounting.charge_of(source)) {
        (Some(wanted), Some(charge)) => {
            headroom.is_filled_by(charge.key, charge.usage.charged, wanted)
        }
        _ => false,
    };

    why.reasons = rule.map(Reason::from).into_iter().collect();
    why.reasons.extend(job.fault_hold_reason().map(Reason::plain));
    why.reasons.extend(booking_reasons(view, fills_quota));
    if entry.is_listed {
        add_node_reasons(view, &candidate, &mut why.reasons);
    }
    if entry.queue.group.kind == WorkKind::Regular {
        let account = entry.account();
        let of_class = || {
            view.shares
                .accounting
                .accounts()
                .iter()
                .filter(|(other, _)| other.group.class == account.group.class)
        };
        let user_share = sum_shares(
            of_class().filter(|(other, _)| other.user == account.user),
            view.shares.entitlements,
        );
        if size_matters {
            why.reasons.extend(priority_reasons(view, &entry));
            why.reasons.extend(share_reason(view, &entry, user_share));
        }
        why.class_share = Some(sum_shares(of_class(), view.shares.entitlements));
        why.user_share = Some(user_share);
    }
    why.jobs_ahead = jobs_ahead(view.now, view.shares, view.queue, &entry);

    let unsuitable = unsuitable_nodes(view, &candidate.class.shape);
    let is_in_the_way = |occupant: &&Occupant| match over_quota_by {
        Some(_) => fills_quota(ChargeSource::Job(occupant.job)),
        None => occupant.nodes.iter().any(|node| !unsuitable.contains(node)),
    };
    let others = occupants.iter().filter(|occupant| occupant.job != job.id);
    let in_the_way: Vec<&Occupant> = others.filter(is_in_the_way).collect();
    why.holder_count = in_the_way.len();
    why.is_guess = in_the_way.iter().any(|occupant| !occupant.has_time_limit);
    why.holders = in_the_way
        .iter()
        .filter_map(|occupant| holder(view, occupant))
        .take(super::MAX_HOLDERS_SHOWN)
        .collect();
    why.reservation = reservation_view(view, job.id);
    if job.state() != JobState::Pending {
        return Ok(DraftExplanation { explanation: why, pending_job: None });
    }
    if size_matters {
        why.would_start_with = super::suggestions::changes_that_start(view, &candidate);
    }
    why.expected_run = view.cluster.state.predictor().predict(&job.accepted);
    Ok(DraftExplanation { explanation: why, pending_job: Some(job.clone()) })
}

impl DraftExplanation {
    /// Says that the job cannot be explained, because the scheduler's records of it disagree.
    pub fn of_bug(job: &Job, error: &InvariantError) -> Self {
        let reason = format!("the scheduler has a bug: {error}");
        Self { explanation: job.why_not_waiting(Some(reason)), pending_job: None }
    }

    /// Adds the expected start. `forecast` is called only if nothing simpler says when that is.
    pub fn finish(self, now: Timestamp, forecast: impl FnOnce() -> Forecast) -> Explanation {
        let mut why = self.explanation;
        let Some(job) = self.pending_job else { return why };
        let forecast = match job.claims.first() {
            // Victims may use all of their grace period, however soon they were expected to end.
            Some(claim) => {
                Forecast { start: Some(now.max(claim.until - CLAIM_MARGIN)), is_guess: false }
            }
            None if job.holder().is_some() => Forecast::default(),
            None => forecast(),
        };
        let is_promised = !job.claims.is_empty()
            || why
                .reservation
                .as_ref()
                .is_some_and(|reservation| reservation.latest_start.is_some());
        why.expected_start = forecast.start;
        why.is_guess = !is_promised && (why.is_guess || forecast.is_guess);
        if let Some(deadline) = job.accepted.spec.deadline {
            let end = forecast.start.unwrap_or(now) + why.expected_run;
            why.meets_deadline =
                (end > deadline || forecast.start.is_some()).then_some(end <= deadline);
            if end > deadline {
                let late_by = Seconds::from(end.since(deadline));
                why.reasons.push(Reason::plain(format!(
                    "it will miss its deadline of {deadline:#} by {late_by}"
                )));
            }
        }
        why
    }
}

/// Adds what the nodes have against each role that lacks room, and when the job earns a
/// reservation.
pub(super) fn add_node_reasons(
    view: &PassView<'_>,
    candidate: &Candidate<'_>,
    reasons: &mut Vec<Reason>,
) {
    let index = view.cluster.index;
    let shape = &candidate.class.shape;
    let gang = Gang::new(shape, &index.kinds);
    for (role, request) in shape.pick(&candidate.job.accepted.spec.roles).zip(&gang.requests) {
        let replicas = request.demand.replicas;
        let RoleFit { room_for, refusals } =
            role_fit(view.cluster, request, index.positions(), candidate.eligibility);
        if room_for >= replicas {
            continue;
        }
        let of_role = |message| Reason { role: Some(role.name.clone()), ..Reason::plain(message) };
        if shape.roles.len() > 1 || replicas > 1 {
            let tasks = counted(replicas, &format!("{} task", role.name));
            reasons.push(of_role(format!("there is room for {room_for} of its {tasks}")));
        }
        for RefusalGroup { node, refusal, node_count, .. } in refusals {
            let mut message = format!("{} {refusal}", index.nodes[node].name);
            if node_count > 1 {
                message += &format!(" (and {} likewise)", counted(node_count - 1, "other node"));
            }
            reasons.push(Reason { nodes: node_count, refusal: Some(refusal), ..of_role(message) });
        }
    }
    if reasons.is_empty() {
        let cause = if index.nodes.is_empty() {
            "no node has joined"
        } else {
            "its roles do not all fit at once"
        };
        reasons.push(Reason::plain(cause.to_owned()));
    }
    if let Some(at) = reservation_due_at(&view.shares, view.queue, &candidate.entry)
        && at > view.now
    {
        let wait = Seconds::from(at.since(view.now));
        reasons.push(Reason::plain(format!(
            "later jobs may pass it until it earns a reservation, in {wait}"
        )));
    }
    if candidate.entry.queue.group.kind == WorkKind::Opportunistic {
        reasons.push(Reason::plain(
            "it is opportunistic, so it goes last and uses only what is idle".to_owned(),
        ));
    }
}

impl Job {
    /// The whole explanation of a job that is not in the queue.
    pub fn why_not_waiting(&self, reason: Option<String>) -> Explanation {
        let end = self
            .finish
            .as_ref()
            .map(|finish| finish.at)
            .or(self.started_at.map(|at| at + self.predicted));
        Explanation {
            job: self.id,
            state: self.state(),
            reasons: reason.into_iter().map(Reason::plain).collect(),
            jobs_ahead: 0,
            class_share: None,
            user_share: None,
            holders: Vec::new(),
            holder_count: 0,
            would_start_with: Vec::new(),
            reservation: None,
            expected_start: None,
            is_guess: false,
            expected_run: self.predicted,
            meets_deadline: self
                .accepted
                .spec
                .deadline
                .zip(end)
                .map(|(deadline, end)| end <= deadline),
        }
    }
}
