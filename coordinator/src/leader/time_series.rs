//! A bounded history of what pools and tasks have used. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::{Bound, RangeInclusive},
    time::Duration,
};

use remuda_common::{
    api::monitoring::{PoolFigures, PoolHistory, PoolPoint, TaskHistory, TaskPoint},
    base::{
        ids::{AttemptId, JobId, PoolName},
        time::Timestamp,
    },
};
use serde::{Deserialize, Serialize};

/// One day of points, at one every 15 seconds.
const POINTS_PER_POOL: usize = 5760;
const POINTS_PER_ATTEMPT: usize = 120;
const ATTEMPTS_KEPT: usize = 10_000;

/// Points that cover a whole attempt. They grow further apart as the attempt goes on, but the last
/// point is always the latest sample.
#[derive(Default)]
struct Series {
    points: Vec<TaskPoint>,
    spacing: Duration,
}

impl Series {
    fn add(&mut self, point: TaskPoint) {
        if let [.., before, latest] = self.points[..]
            && latest.time.since(before.time) < self.spacing
        {
            self.points.pop();
        }
        if self.points.len() == POINTS_PER_ATTEMPT {
            self.points = self.points.iter().step_by(2).copied().collect();
            self.spacing = point.time.since(self.points[0].time) / self.points.len() as u32;
        }
        self.points.push(point);
    }
}

/// Some of one attempt's points, as they are stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct AttemptPoints {
    pub id: AttemptId,
    spacing: Duration,
    points: Vec<TaskPoint>,
}

/// The recent usage of pools and attempts.
#[derive(Default)]
pub(crate) struct UsageHistory {
    pools: BTreeMap<PoolName, VecDeque<PoolPoint>>,
    attempts: BTreeMap<AttemptId, Series>,
    /// Finds the attempt to drop when there are too many.
    by_latest_point: BTreeSet<(Timestamp, AttemptId)>,
}

impl UsageHistory {
    pub fn add_pool_points(&mut self, time: Timestamp, pools: BTreeMap<PoolName, PoolFigures>) {
        self.pools.retain(|name, _| pools.contains_key(name));
        for (name, figures) in pools {
            let points = self.pools.entry(name).or_default();
            if points.len() == POINTS_PER_POOL {
                points.pop_front();
            }
            points.push_back(PoolPoint { time, figures });
        }
    }

    pub fn add_attempt_point(&mut self, id: AttemptId, point: TaskPoint) {
        let series = self.attempts.entry(id).or_default();
        if let Some(latest) = series.points.last() {
            self.by_latest_point.remove(&(latest.time, id));
        }
        series.add(point);
        self.by_latest_point.insert((point.time, id));
        if self.attempts.len() > ATTEMPTS_KEPT
            && let Some((_, stalest)) = self.by_latest_point.pop_first()
        {
            self.attempts.remove(&stalest);
        }
    }

    /// The points from `since` on, of the attempts that come after `after`. It stops at the attempt
    /// that brings the number of points to `enough`.
    pub fn of_attempts(
        &self,
        after: Option<AttemptId>,
        since: Timestamp,
        enough: usize,
    ) -> Vec<AttemptPoints> {
        let mut found = Vec::new();
        let mut count = 0;
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        for (id, series) in self.attempts.range((from, Bound::Unbounded)) {
            let points =
                &series.points[series.points.partition_point(|point| point.time < since)..];
            if !points.is_empty() {
                found.push(AttemptPoints {
                    id: *id,
                    spacing: series.spacing,
                    points: points.to_vec(),
                });
                count += points.len();
            }
            if count >= enough {
                break;
            }
        }
        found
    }

    /// Adds points that were stored. Those that are no later than their series' last are repeats.
    pub fn replay(&mut self, pools: Vec<PoolHistory>, attempts: Vec<AttemptPoints>) {
        for PoolHistory { pool, points } in pools {
            let known = self.pools.entry(pool).or_default();
            let latest = known.back().map(|point| point.time);
            known.extend(points.into_iter().filter(|point| Some(point.time) > latest));
            known.drain(..known.len().saturating_sub(POINTS_PER_POOL));
        }
        for AttemptPoints { id, spacing, points } in attempts {
            let latest = self.attempts.get(&id).and_then(|series| Some(series.points.last()?.time));
            for point in points.into_iter().filter(|point| Some(point.time) > latest) {
                self.add_attempt_point(id, point);
            }
            if let Some(series) = self.attempts.get_mut(&id) {
                series.spacing = series.spacing.max(spacing);
            }
        }
    }

    /// Puts the history of earlier leaders in front of this one.
    pub fn put_before(&mut self, earlier: Self) {
        let later = std::mem::replace(self, earlier);
        let ever = Timestamp::from_millis(0);
        self.replay(later.of_pools(None, ever), later.of_attempts(None, ever, usize::MAX));
    }

    pub fn of_pools(&self, only: Option<&PoolName>, since: Timestamp) -> Vec<PoolHistory> {
        let pools = self.pools.iter().filter(|(name, _)| only.is_none_or(|only| only == *name));
        let histories = pools.map(|(name, points)| PoolHistory {
            pool: name.clone(),
            points: points.iter().filter(|point| point.time >= since).copied().collect(),
        });
        histories.collect()
    }

    pub fn of_job(&self, job: JobId, tasks: RangeInclusive<u32>, limit: usize) -> Vec<TaskHistory> {
        let attempts = self.attempts.range(AttemptId { job, task: *tasks.start(), number: 0 }..);
        let of_job =
            attempts.take_while(|(id, _)| id.job == job && tasks.contains(&id.task)).take(limit);
        of_job
            .map(|(id, series)| TaskHistory {
                task: id.task,
                attempt: id.number,
                points: series.points.clone(),
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> TaskPoint {
        TaskPoint { time: Timestamp::from_millis(seconds * 1000), figures: Default::default() }
    }

    #[test]
    fn a_run_of_weeks_is_covered_evenly_by_few_points() {
        let mut series = Series::default();
        let end = 21 * 86_400;
        for seconds in (0..=end).step_by(15) {
            series.add(at(seconds));
        }
        let points = &series.points;
        assert!((POINTS_PER_ATTEMPT / 2..=POINTS_PER_ATTEMPT).contains(&points.len()));
        assert_eq!((points[0].time, points[points.len() - 1].time), (at(0).time, at(end).time));
        let widest = points.windows(2).map(|pair| pair[1].time.since(pair[0].time)).max().unwrap();
        assert!(widest.as_secs() < end as u64 / 50, "{widest:?}");
    }

    #[test]
    fn stored_points_come_back_once_and_before_the_new_ones() {
        let id = AttemptId { job: JobId(1), task: 0, number: 1 };
        let mut first_term = UsageHistory::default();
        for seconds in [10, 20, 30] {
            first_term.add_attempt_point(id, at(seconds));
        }
        let mut stored = UsageHistory::default();
        for since in [0, 20] {
            stored.replay(Vec::new(), first_term.of_attempts(None, at(since).time, 100));
        }
        let mut second_term = UsageHistory::default();
        second_term.add_attempt_point(id, at(50));
        second_term.put_before(stored);
        let points = &second_term.of_job(id.job, 0..=0, 9)[0].points;
        assert!(points.iter().map(|point| point.time.millis() / 1000).eq([10, 20, 30, 50]));
    }

    #[test]
    fn the_attempt_with_the_oldest_sample_is_dropped() {
        let mut recent = UsageHistory::default();
        let id = |job| AttemptId { job: JobId(job), task: 0, number: 1 };
        for job in 2..=ATTEMPTS_KEPT as u64 + 1 {
            recent.add_attempt_point(id(1), at(job as i64));
            recent.add_attempt_point(id(job), at(job as i64));
        }
        assert_eq!([1, 2, 3].map(|job| recent.of_job(JobId(job), 0..=0, 9).len()), [1, 0, 1]);
    }
}
