//! Node scores. Each result is applied to its node as soon as it is known, so results that arrive
//! together are neither lost nor counted twice.

use std::time::Duration;

use remuda_common::{
    base::{ids::NodeName, time::Timestamp, units::Seconds},
    job::ending::StartFailureKind,
    node::score::{Points, ScoreParts},
    policy::Scores,
};

use crate::{
    nodes::{ClusterView, index::IndexedNode, snapshot::NodeSnapshot},
    state::{
        State,
        event::Event,
        reputation::{Reputation, Score},
    },
};

/// Load from outside remuda counts in steps of this many percent, so that noise does not undo
/// packing.
pub(crate) const LOAD_STEP: u8 = 25;
/// A long backoff pays only if other nodes take the work. Once more than one node in this many
/// would be backing off, the cause is more likely a job or a registry, and the backoff stays short.
const FEW_BACKING_OFF_IN: usize = 4;
const SHORT_BACKOFF: Seconds = Seconds(15);

/// The starts, image pulls and file transfers that a node is busy with.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct InFlight {
    pub starts: u32,
    pub pulls: u32,
    pub transfers: u32,
}

/// The node's score, split by cause.
pub(crate) fn score_parts(
    now: Timestamp,
    policy: &Scores,
    node: NodeSnapshot<'_>,
    in_flight: InFlight,
) -> ScoreParts {
    let penalty = |count: u32| policy.in_flight.times(count.into());
    ScoreParts {
        learnt: node.record.reputation.score.at(now, policy),
        starts: penalty(in_flight.starts),
        pulls: penalty(in_flight.pulls),
        transfers: penalty(in_flight.transfers),
        load: Points::from(-f64::from(node.outside_load()) / f64::from(LOAD_STEP)),
        cached: Points(0),
    }
}

/// How many starts the node may have in flight at once.
pub(crate) fn starts_allowed(now: Timestamp, policy: &Scores, node: NodeSnapshot<'_>) -> u32 {
    let throttle = node.inventory().scoring.throttle.unwrap_or(policy.throttle);
    node.record.reputation.starts_allowed(now, policy, throttle)
}

/// The node's reputation, unless the policy has turned learning off.
fn learnt_reputation<'a>(state: &'a State, node: &NodeName) -> Option<&'a Reputation> {
    if !state.policy().scores.learn {
        return None;
    }
    state.records().nodes.get(node).map(|record| &record.reputation)
}

/// The node's score after a successful start. `took` is the time to create the container, if known.
pub(crate) fn after_start(
    now: Timestamp,
    state: &State,
    node: &NodeName,
    took: Option<Duration>,
) -> Option<Score> {
    let policy = &state.policy().scores;
    let is_slow = took.is_some_and(|took| took > policy.slow_after.duration());
    let change = if is_slow { policy.slow_start } else { policy.success };
    Some(learnt_reputation(state, node)?.score.moved(change, now, policy))
}

/// The node's reputation after a failure. If there is a `detail`, the node also backs off.
pub(crate) fn after_failure(
    now: Timestamp,
    cluster: ClusterView<'_>,
    node: &NodeName,
    kind: StartFailureKind,
    detail: Option<&str>,
) -> Option<Reputation> {
    let policy = &cluster.rules.policy.scores;
    let mut reputation = learnt_reputation(cluster.state, node)?.clone();
    reputation.score = reputation.score.moved(policy.for_start_failure(kind), now, policy);
    // Starts that fail together cause one backoff.
    if let Some(detail) = detail
        && reputation.backoff.is_none()
    {
        let mut length = reputation.backoff_length(now, policy);
        if are_many_backing_off(cluster, node) {
            length = length.min(SHORT_BACKOFF.duration());
        }
        if !length.is_zero() {
            reputation.back_off(now, length, detail);
        }
    }
    Some(reputation)
}

/// Counts the nodes that have this node's pool and kind of GPU, as if this node backed off too.
fn are_many_backing_off(cluster: ClusterView<'_>, name: &NodeName) -> bool {
    let index = cluster.index;
    let family = |node: &IndexedNode| (node.pool, node.idle.gpus.first().map(|gpu| gpu.kind));
    let family_of = |name| index.position(name).map(|position| family(&index.nodes[position]));
    let wanted = family_of(name);
    let alike = index.nodes.iter().filter(|node| Some(family(node)) == wanted);
    let backing_off =
        cluster.state.index().backoffs.iter().filter(|(_, other)| family_of(other) == wanted);
    (backing_off.count() + 1) * FEW_BACKING_OFF_IN > alike.count()
}

/// Gives the node its configured initial score and no backoff, unless it has those already.
pub(crate) fn reset(now: Timestamp, state: &State, node: &NodeName) -> Option<Event> {
    let record = state.records().nodes.get(node)?;
    let initial = record.inventory.scoring.initial;
    let mut reputation = Reputation::default();
    if initial.0 != 0 {
        reputation.score = reputation.score.moved(initial, now, &state.policy().scores);
    }
    (reputation != record.reputation).then(|| Event::NodeScored { node: node.clone(), reputation })
}

/// Ends the node's backoff, if it has one.
pub(crate) fn end_backoff(state: &State, node: &NodeName) -> Option<Event> {
    let mut reputation = state.records().nodes.get(node)?.reputation.clone();
    reputation.backoff.take()?;
    Some(Event::NodeScored { node: node.clone(), reputation })
}

/// Ends the earliest backoff, if its time is up.
pub(crate) fn end_due_backoff(now: Timestamp, state: &State) -> Option<Event> {
    let (_, node) = state.index().backoffs.first().filter(|(at, _)| *at <= now)?;
    end_backoff(state, node)
}
