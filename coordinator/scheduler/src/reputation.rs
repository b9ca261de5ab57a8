//! Learnt host scores, after Karajan's. Each result is applied when it is known, to the node that it
//! is of, so results that come together are neither lost nor repeated.

use std::time::Duration;

use remuda_common::{
    base::{ids::NodeName, time::Timestamp, units::Seconds},
    job::ending::StartFailureKind,
    node::score::{Points, ScoreParts},
    policy::Scores,
};
use serde::{Deserialize, Serialize};

use crate::{Scheduler, event::Event, fleet::Machine, host::Host, scoring::LOAD_STEP};

const DRIFT_EVERY: Seconds = Seconds(10);
const BACKOFF_UNIT: Duration = Duration::from_millis(100);
/// A long back-off pays only if other nodes take the work. Once more than one node in so many
/// would be resting, the cause is more likely a job or a registry, and the back-off stays short.
const FEW_RESTING_IN: usize = 4;
const SHORT_BACKOFF: Seconds = Seconds(15);
/// A node that fails half its starts has one chance in 256 of so many in a row.
const GOOD_STARTS_TO_PROVE: u32 = 8;

/// A score as it stood at one time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Score {
    points: Points,
    at: Timestamp,
}

impl Default for Score {
    fn default() -> Self {
        Self { points: Points(0), at: Timestamp::from_millis(0) }
    }
}

impl Score {
    pub(crate) fn at(self, now: Timestamp, policy: &Scores) -> Points {
        if !policy.learn || self.points.0 == 0 {
            return Points(0);
        }
        self.points
            .times((-now.since(self.at).div_duration_f64(policy.half_life.duration())).exp2())
    }

    #[must_use]
    pub(crate) fn moved(self, by: Points, now: Timestamp, policy: &Scores) -> Self {
        Self { points: (self.at(now, policy) + by).clamp(Points::LEAST, Points::MOST), at: now }
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reputation {
    pub score: Score,
    pub rest: Option<Rest>,
    probation: Option<Probation>,
}

/// From a back-off until the node has proved itself. A score drifts up during a long rest, so by that
/// alone a node that is still faulty would work its way down afresh, at its jobs' expense.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Probation {
    rested: Duration,
    good_starts: u32,
}

/// A pause in new work, so that a node that fails its starts cannot swallow the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rest {
    pub until: Timestamp,
    pub detail: String,
}

impl Reputation {
    pub(crate) fn starts_allowed(&self, now: Timestamp, policy: &Scores, throttle: Points) -> u32 {
        let by_score = (f64::from(throttle) * self.score.at(now, policy).weight()) as u32 + 1;
        match self.probation.filter(|_| policy.learn) {
            _ if self.rest.is_some() => 0,
            Some(probation) => by_score.min(probation.good_starts / 2 + 1),
            None => by_score,
        }
    }

    pub(crate) fn note_start(&mut self, score: Score) {
        self.score = score;
        self.probation.take_if(|probation| {
            probation.good_starts += 1;
            probation.good_starts >= GOOD_STARTS_TO_PROVE
        });
    }

    fn back_off(&self, now: Timestamp, policy: &Scores) -> Duration {
        let deficit = -f64::from(self.score.at(now, policy));
        let by_score = if deficit > 0.0 {
            BACKOFF_UNIT.mul_f64(f64::from(policy.back_off_base).powf(deficit))
        } else {
            Duration::ZERO
        };
        let before = self
            .probation
            .map_or(Duration::ZERO, |it| it.rested.mul_f64(policy.back_off_base.into()));
        by_score.max(before).min(policy.longest_back_off.duration())
    }
}

impl Scheduler {
    pub(crate) fn score_parts(&self, host: Host<'_>) -> ScoreParts {
        let policy = &self.rules.policy.scores;
        let count = self.flights.count(host.name);
        let [starts, pulls, transfers] = [count.starts, count.pulls, count.transfers]
            .map(|count| policy.in_flight.times(count.into()));
        let outside = host.outside_load();
        ScoreParts {
            learnt: host.node.reputation.score.at(self.clock, policy),
            starts,
            pulls,
            transfers,
            load: Points::from(-f64::from(outside) / f64::from(LOAD_STEP)),
            cached: Points(0),
        }
    }

    pub(crate) fn starts_allowed(&self, host: Host<'_>) -> u32 {
        let policy = &self.rules.policy.scores;
        let reputation = &host.node.reputation;
        let throttle = host.inventory().scoring.throttle.unwrap_or(policy.throttle);
        reputation.starts_allowed(self.clock, policy, throttle)
    }

    /// A score changes which node is best, and never whether a job fits.
    pub(crate) fn rescore(&mut self, name: &NodeName) {
        if let Some((host, position)) = self.host(name).zip(self.fleet.position(name)) {
            let scores = (host.node.reputation.score, self.score_parts(host));
            let machine = &mut self.fleet.machines[position];
            (machine.learnt, machine.score) = scores;
        }
    }

    pub(crate) fn let_scores_drift(&mut self) {
        if self.drifted_at + DRIFT_EVERY <= self.clock {
            self.drifted_at = self.clock;
            for machine in
                self.fleet.machines.iter_mut().filter(|machine| machine.score.learnt.0 != 0)
            {
                machine.score.learnt = machine.learnt.at(self.clock, &self.rules.policy.scores);
            }
        }
    }

    fn reputation(&self, node: &NodeName) -> Option<&Reputation> {
        self.state
            .records()
            .nodes
            .get(node)
            .map(|node| &node.reputation)
            .filter(|_| self.rules.policy.scores.learn)
    }

    /// `took` is for making its container, if that is known.
    pub(crate) fn score_after_start(
        &self,
        now: Timestamp,
        node: &NodeName,
        took: Option<Duration>,
    ) -> Option<Score> {
        let policy = &self.rules.policy.scores;
        let is_slow = took.is_some_and(|took| took > policy.slow_after.duration());
        let by = if is_slow { policy.slow_start } else { policy.success };
        Some(self.reputation(node)?.score.moved(by, now, policy))
    }

    /// Of the nodes in its pool that have its kind of GPU, counting it.
    fn are_many_resting(&self, node: &NodeName) -> bool {
        let sort =
            |machine: &Machine| (machine.pool, machine.idle.gpus.first().map(|gpu| gpu.kind));
        let of =
            |name| self.fleet.position(name).map(|position| sort(&self.fleet.machines[position]));
        let own = of(node);
        let alike = self.fleet.machines.iter().filter(|machine| Some(sort(machine)) == own);
        let resting = self.state.index().rests.iter().filter(|(_, other)| of(other) == own);
        (resting.count() + 1) * FEW_RESTING_IN > alike.count()
    }

    /// With a `detail`, the node also backs off.
    pub(crate) fn blame(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        lapse: StartFailureKind,
        detail: Option<&str>,
    ) {
        let policy = &self.rules.policy.scores;
        let Some(mut reputation) = self.reputation(node).cloned() else { return };
        reputation.score = reputation.score.moved(policy.for_lapse(lapse), now, policy);
        // Starts that fail together cause one rest.
        if let Some(detail) = detail.filter(|_| reputation.rest.is_none()) {
            let length = if self.are_many_resting(node) {
                reputation.back_off(now, policy).min(SHORT_BACKOFF.duration())
            } else {
                reputation.back_off(now, policy)
            };
            if !length.is_zero() {
                reputation.rest = Some(Rest { until: now + length, detail: detail.to_owned() });
                reputation.probation = Some(Probation { rested: length, good_starts: 0 });
            }
        }
        let rests = reputation.rest.is_some();
        self.decide(now, Event::NodeScored { node: node.clone(), reputation });
        if rests {
            self.withdraw_waiting_starts(now, node);
        }
    }

    /// Its configured initial score, and no back-off.
    pub(crate) fn start_afresh(&mut self, now: Timestamp, node: &NodeName) {
        let Some(record) = self.state.records().nodes.get(node) else { return };
        let initial = record.inventory.scoring.initial;
        let mut reputation = Reputation::default();
        if initial.0 != 0 {
            reputation.score = reputation.score.moved(initial, now, &self.rules.policy.scores);
        }
        if reputation != record.reputation {
            self.decide(now, Event::NodeScored { node: node.clone(), reputation });
        }
    }

    pub(crate) fn end_rest(&mut self, now: Timestamp, node: &NodeName) {
        let Some(old) = self.state.records().nodes.get(node).map(|node| &node.reputation) else {
            return;
        };
        if old.rest.is_some() {
            let reputation = Reputation { rest: None, ..old.clone() };
            self.decide(now, Event::NodeScored { node: node.clone(), reputation });
        }
    }

    pub(crate) fn end_rests(&mut self, now: Timestamp) {
        while let Some((_, node)) =
            self.state.index().rests.first().filter(|(at, _)| *at <= now).cloned()
        {
            self.end_rest(now, &node);
        }
    }
}
