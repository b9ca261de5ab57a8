//! Stops running work so that a waiting job can start: by preemption, or by reclaiming idle GPUs.

pub(crate) mod idle_reclaim;
mod search;
mod victims;

use std::collections::BTreeSet;

use remuda_common::{
    base::{ids::JobId, time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Preempt,
};

use crate::{
    allocation::{Candidate, PassView},
    fair_share::ShareView,
    invariant::Checked,
    policy::compiled::WorkKind,
    queue::entry::QueueEntry,
    state::job::Claim,
};

use self::search::Search;

/// The time that victims get, beyond their grace period, to be killed and reported.
pub(crate) const CLAIM_MARGIN: Seconds = Seconds::minutes(2);
const MAX_CLAIMS_PER_JOB: usize = 256;
/// Once a pass's searches have examined this many attempts, searches pause.
const MAX_EXAMINED: usize = 50_000;
const SEARCH_PAUSE: Seconds = Seconds(1);

/// The units to stop, and the resources to hold for the job that takes their place.
pub(crate) struct Preemption {
    /// A gang comes before the tasks that go with it.
    pub units: BTreeSet<(JobId, Option<u32>)>,
    pub claim: Claim,
}

/// What a search for victims has found.
#[derive(Default)]
pub(crate) struct SearchResult {
    pub preemption: Option<Preemption>,
    /// If nothing was found: when a victim that has not had its minimum run may be taken.
    pub retry_at: Option<Timestamp>,
    examined: usize,
}

/// The part that limits how much time goes into searches for victims.
#[derive(Clone)]
pub(crate) struct Preemptor {
    examined_in_pass: usize,
    paused_until: Timestamp,
}

impl Preemptor {
    pub fn new(now: Timestamp) -> Self {
        Self { examined_in_pass: 0, paused_until: now }
    }

    pub fn begin_pass(&mut self) {
        self.examined_in_pass = 0;
    }

    /// Pauses searches if this pass has done too many. Returns the end of the pause, if there is
    /// one.
    pub fn pause_if_over_budget(&mut self, now: Timestamp) -> Option<Timestamp> {
        if self.examined_in_pass > MAX_EXAMINED {
            self.examined_in_pass = 0;
            self.paused_until = now + SEARCH_PAUSE;
        }
        (self.paused_until > now).then_some(self.paused_until)
    }

    pub fn on_searched(&mut self, result: &SearchResult) {
        self.examined_in_pass += result.examined;
    }
}

/// A cheap test that spares most jobs a search.
pub(crate) fn may_find_victims(shares: &ShareView<'_>, entry: &QueueEntry) -> bool {
    let account = entry.account();
    if account.group.kind != WorkKind::Regular {
        return false;
    }
    let preempt = shares.rules.policy.preempt;
    let mut later_tiers = shares
        .accounting
        .groups()
        .iter()
        .rev()
        .take_while(|(group, _)| group.tier() > entry.tier());
    if later_tiers.any(|(group, usage)| {
        usage.running_jobs > 0
            && (group.kind == WorkKind::Opportunistic || preempt >= Preempt::Priority)
    }) {
        return true;
    }
    if preempt != Preempt::Share {
        return false;
    }
    let usage = shares.accounting.accounts().get(&account).copied().unwrap_or_default();
    usage.elastic_jobs > 0 || !shares.entitlements.of(account).is_reached(usage.held, entry.ask)
}

/// Finds the least invested work whose removal would let the job start. Nothing is chosen unless
/// the job's whole unit could then start.
pub(crate) fn find_victims(
    view: &PassView<'_>,
    candidate: &Candidate<'_>,
    min_charge: Resources,
) -> Checked<SearchResult> {
    let headroom = view.headroom(&candidate.entry, candidate.bypass);
    if candidate.job.claims.len() >= MAX_CLAIMS_PER_JOB || !headroom.could_allow(min_charge) {
        return Ok(SearchResult::default());
    }
    let mut search = Search::new(view, candidate);
    let slots = search.run(&headroom);
    search.check()?;
    let examined = search.examined();
    let Some(slots) = slots else {
        return Ok(SearchResult { preemption: None, retry_at: search.retry_at(), examined });
    };
    let grace = search.chosen().map(|victim| victim.job.grace()).max().unwrap_or_default();
    let units = search.chosen().map(|victim| (victim.job.id, victim.unit)).collect();
    let jobs: BTreeSet<JobId> = search.chosen().map(|victim| victim.job.id).collect();
    let claim = Claim {
        grants: candidate.grants(view.cluster.index, &slots),
        victims: jobs.into_iter().collect(),
        until: view.now + grace + CLAIM_MARGIN,
    };
    Ok(SearchResult { preemption: Some(Preemption { units, claim }), retry_at: None, examined })
}
