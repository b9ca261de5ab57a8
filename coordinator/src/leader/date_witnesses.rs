//! Weighs what the nodes and the head say of the date, and decides when the cluster's time must
//! step. No I/O.
//!
//! There are two kinds of step. After an outage of unknown length, the clock is held back, and
//! catches up with the time that has passed. At any other moment the monotonic clock has shown that
//! no time is missing, so a step corrects a time that was wrong, and the records move with it.

use std::collections::BTreeMap;

use remuda_common::{
    base::{ids::NodeName, time::Timestamp},
    protocol::{enrollment::MAX_SKEW, telemetry::Heartbeat},
};
use remuda_scheduler::ClockStep;

use crate::util::clock::{ClockHistory, MAX_DRIFT, distance};

const EVERY_TIME: Timestamp = Timestamp::from_millis(0);

/// What one node has said of the time.
#[derive(Clone, Copy)]
struct Witness {
    heard_at: Timestamp,
    date: Timestamp,
    /// An earlier leader's time, advanced by the node's uptime.
    cluster_time: Option<Timestamp>,
}

impl Witness {
    fn date_at(self, now: Timestamp) -> Timestamp {
        self.date + now.since(self.heard_at)
    }

    /// The uptime is the better evidence, because a whole site's dates can be wrong together.
    fn best_time_at(self, now: Timestamp) -> Timestamp {
        self.cluster_time.unwrap_or(self.date) + now.since(self.heard_at)
    }
}

/// The question that is put to the witnesses.
pub(super) struct Review<'a> {
    pub now: Timestamp,
    pub own_date: Timestamp,
    pub history: ClockHistory,
    /// The nodes that have a vote. One that has not been heard yet counts against any step.
    pub voters: Vec<&'a NodeName>,
    /// Whether the cluster has any node, with a vote or without. If so, the head alone decides nothing.
    pub has_nodes: bool,
}

/// The latest word of each node since the clock's last step.
#[derive(Default)]
pub(super) struct DateWitnesses(BTreeMap<NodeName, Witness>);

impl DateWitnesses {
    pub fn on_heartbeat(&mut self, now: Timestamp, node: &NodeName, heartbeat: &Heartbeat) {
        let witness =
            Witness { heard_at: now, date: heartbeat.time, cluster_time: heartbeat.cluster_time };
        self.0.insert(node.clone(), witness);
    }

    pub fn step(&self, review: &Review<'_>) -> Option<ClockStep> {
        self.catch_up(review).or_else(|| self.correction(review))
    }

    /// Goes to the lower median of the votes, so that at least half of the machines say that this
    /// much time has passed. Of two machines that disagree, the earlier wins, since that ends less.
    fn catch_up(&self, review: &Review<'_>) -> Option<ClockStep> {
        let Review { now, own_date, .. } = *review;
        let held_since = review.history.held_since?;
        // The journal contradicts a time before the one at which the cluster stopped.
        let is_possible = |time: Timestamp| time + MAX_SKEW >= now;
        let mut votes = Vec::new();
        for node in &review.voters {
            let vote = self.0.get(*node).map(|witness| witness.best_time_at(now));
            if vote.is_none_or(is_possible) {
                votes.push(vote);
            }
        }
        if review.has_nodes && votes.iter().all(Option::is_none) {
            return None;
        }
        if is_possible(own_date) {
            votes.push(Some(own_date));
        }
        votes.sort_unstable();
        let median = votes[votes.len().checked_sub(1)? / 2]?;
        let to = if distance(median, own_date) <= MAX_SKEW.duration() { own_date } else { median };
        Some(ClockStep { from: now, to, moves_after: held_since, moves_plans: false })
    }

    /// Goes to the head's date, if most machines agree with that date.
    fn correction(&self, review: &Review<'_>) -> Option<ClockStep> {
        let Review { now, own_date, .. } = *review;
        if distance(now, own_date) <= MAX_DRIFT {
            return None;
        }
        let agrees = |witness: &&Witness| {
            let date = witness.date_at(now);
            distance(date, own_date) < distance(date, now).min(MAX_SKEW.duration())
        };
        let witnesses = review.voters.iter().filter_map(|node| self.0.get(*node));
        let agreeing = witnesses.filter(agrees).count();
        let is_majority = 2 * (agreeing + 1) > review.voters.len() + 1;
        if !is_majority || (review.has_nodes && agreeing == 0) {
            return None;
        }

        let mut step =
            ClockStep { from: now, to: own_date, moves_after: EVERY_TIME, moves_plans: true };
        let undone = review.history.last_step.filter(|last| undoes(step, *last));
        if own_date > now {
            step.moves_plans = undone.is_none_or(|last| last.moves_plans);
        } else if !undone.is_some_and(|last| last.moves_plans) {
            // A time that is not in the future may have been recorded before the clock went wrong.
            step.moves_after = own_date + MAX_SKEW;
            step.moves_plans = false;
        }
        Some(step)
    }
}

fn undoes(step: ClockStep, last: ClockStep) -> bool {
    let remainder = step.millis().saturating_add(last.millis()).unsigned_abs();
    step.millis().signum() != last.millis().signum()
        && u128::from(remainder) <= MAX_SKEW.duration().as_millis()
}

#[cfg(test)]
mod tests {
    use remuda_common::base::units::Seconds;

    use super::*;

    const NOW: u64 = 100;

    fn day(number: u64) -> Timestamp {
        Timestamp::from_millis(0) + Seconds::days(number)
    }

    fn held_back() -> ClockHistory {
        let mut history = ClockHistory::default();
        history.held_since = Some(day(NOW));
        history
    }

    fn says(date: u64) -> Option<Witness> {
        Some(Witness { heard_at: day(NOW), date: day(date), cluster_time: None })
    }

    fn step(history: ClockHistory, own: u64, nodes: &[Option<Witness>]) -> Option<ClockStep> {
        let names: Vec<NodeName> =
            (0..nodes.len()).map(|number| format!("n{number}").parse().unwrap()).collect();
        let heard =
            names.iter().zip(nodes).filter_map(|(name, said)| Some((name.clone(), (*said)?)));
        DateWitnesses(heard.collect()).step(&Review {
            now: day(NOW),
            own_date: day(own),
            history,
            voters: names.iter().collect(),
            has_nodes: !nodes.is_empty(),
        })
    }

    #[test]
    fn a_clock_that_is_held_back_catches_up_only_with_what_half_of_the_machines_say() {
        let by_uptime = says(140).map(|node| Witness { cluster_time: Some(day(101)), ..node });
        for (own, nodes, expected) in [
            (140, &[says(101)][..], Some(101)),
            (60, &[says(101)], Some(101)),
            (140, &[says(140), says(140)], Some(140)),
            (101, &[says(140), says(101), says(60)], Some(101)),
            (140, &[says(140), None, None], None),
            (140, &[None], None),
            (140, &[says(60)], None),
            (140, &[by_uptime], Some(101)),
            (140, &[], Some(140)),
            (60, &[says(60)], Some(60)),
        ] {
            let to = step(held_back(), own, nodes).map(|step| step.to);
            assert_eq!(to, expected.map(day), "{own}, with {} nodes", nodes.len());
        }
    }

    #[test]
    fn a_running_clock_is_corrected_only_by_the_head_and_a_majority_together() {
        for (own, nodes, expected) in [
            (140, &[says(100)][..], None),
            (100, &[says(140), says(140)], None),
            (140, &[says(140), says(100), says(100)], None),
            (140, &[says(140), says(100)], Some(140)),
            (60, &[says(60)], Some(60)),
        ] {
            let to = step(ClockHistory::default(), own, nodes).map(|step| step.to);
            assert_eq!(to, expected.map(day), "{own}, with {} nodes", nodes.len());
        }
    }

    #[test]
    fn a_step_back_moves_old_times_only_if_it_undoes_a_step_that_has_moved_them() {
        let mut history = ClockHistory::default();
        let first = step(history, 60, &[says(60)]).unwrap();
        assert!(!first.moves(day(59)) && first.moves(day(99)) && !first.moves_plans);

        let moves_all =
            ClockStep { from: day(59), to: day(99), moves_after: EVERY_TIME, moves_plans: true };
        history.on_step(moves_all);
        let undo = step(history, 60, &[says(60)]).unwrap();
        assert!(undo.moves(day(59)) && undo.moves_plans);
    }
}
