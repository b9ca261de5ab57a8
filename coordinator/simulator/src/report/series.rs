//! The lines and axes of the report's three charts.

use std::ops::Range;

use remuda_common::base::units::Seconds;

use crate::{replay::record::Replay, report::metrics::to_seconds, traces::model::Trace};

/// The number of points in each line.
pub(super) const POINTS: usize = 215;
const MAX_TIME_TICKS: f64 = 12.0;
const TIME_TICK_STEPS_S: [u64; 10] =
    [1, 10, 60, 600, 3600, 21_600, 86_400, 432_000, 2_592_000, 31_536_000];
const WAIT_TICKS_S: [u64; 8] = [0, 10, 60, 600, 3600, 21_600, 86_400, 604_800];
const MIN_WAIT_AXIS_S: f64 = 60.0;
const MIN_QUEUE_AXIS: f64 = 5.0;

/// One chart, which has a line for each replay.
pub(super) struct Panel {
    pub title: &'static str,
    /// Each line has `POINTS` values, which are evenly spaced along the x axis.
    pub lines: Vec<Vec<f64>>,
    pub x_ticks: Vec<Tick>,
    pub y_max: f64,
    pub y_unit: &'static str,
}

pub(super) struct Tick {
    /// From 0 to 1 along the axis.
    pub position: f64,
    pub label: Seconds,
}

pub(super) fn panels(trace: &Trace, replays: &[&Replay]) -> [Panel; 3] {
    let start_ms = replays.iter().map(|replay| replay.period_ms(trace).start).min().unwrap_or(0);
    let end_ms = replays.iter().map(|replay| replay.period_ms(trace).end).max().unwrap_or(0);
    let period_ms = start_ms..end_ms;
    [
        utilisation(trace, replays, &period_ms),
        queue_length(trace, replays, &period_ms),
        wait_distribution(trace, replays),
    ]
}

fn utilisation(trace: &Trace, replays: &[&Replay], period_ms: &Range<i64>) -> Panel {
    let line = |replay: &&Replay| {
        let mut level = Level::new(period_ms);
        for (run, share) in replay.shares_of_cluster(trace) {
            level.add(run.from_ms..run.until_ms, share * 100.0);
        }
        level.means()
    };
    Panel {
        title: "Utilisation, by time since the first job",
        lines: replays.iter().map(line).collect(),
        x_ticks: time_ticks(period_ms),
        y_max: 100.0,
        y_unit: "%",
    }
}

fn queue_length(trace: &Trace, replays: &[&Replay], period_ms: &Range<i64>) -> Panel {
    let line = |replay: &&Replay| {
        let mut level = Level::new(period_ms);
        for (job, outcome) in replay.jobs_with_outcomes(trace) {
            level.add(job.submit_ms..outcome.start_ms, 1.0);
        }
        level.means()
    };
    let lines: Vec<Vec<f64>> = replays.iter().map(line).collect();
    let y_max = lines.iter().flatten().copied().fold(MIN_QUEUE_AXIS, f64::max);
    Panel { title: "Jobs waiting", lines, x_ticks: time_ticks(period_ms), y_max, y_unit: "" }
}

/// The cumulative distribution of waits. Its x axis is ln(1 + seconds), so that it includes 0.
fn wait_distribution(trace: &Trace, replays: &[&Replay]) -> Panel {
    let sorted_log_waits = |replay: &&Replay| {
        let mut waits: Vec<f64> = replay
            .jobs_with_outcomes(trace)
            .map(|(job, outcome)| to_seconds(outcome.start_ms - job.submit_ms).ln_1p())
            .collect();
        waits.sort_by(f64::total_cmp);
        waits
    };
    let waits_by_replay: Vec<Vec<f64>> = replays.iter().map(sorted_log_waits).collect();
    let x_max = waits_by_replay.iter().flatten().copied().fold(MIN_WAIT_AXIS_S.ln_1p(), f64::max);

    let line = |waits: &Vec<f64>| {
        let percent_started = |point: usize| {
            let x = x_max * (point as f64 / (POINTS - 1) as f64);
            let started = waits.partition_point(|wait| *wait <= x);
            started as f64 * 100.0 / waits.len().max(1) as f64
        };
        (0..POINTS).map(percent_started).collect()
    };
    let tick = |wait_s| Tick { position: (wait_s as f64).ln_1p() / x_max, label: Seconds(wait_s) };
    Panel {
        title: "Jobs that started within a given wait",
        lines: waits_by_replay.iter().map(line).collect(),
        x_ticks: WAIT_TICKS_S.into_iter().map(tick).filter(|tick| tick.position <= 1.0).collect(),
        y_max: 100.0,
        y_unit: "%",
    }
}

/// Ticks at round times, such as every 6 hours.
fn time_ticks(period_ms: &Range<i64>) -> Vec<Tick> {
    let length_s = to_seconds(period_ms.end - period_ms.start).max(1.0);
    let step_s = TIME_TICK_STEPS_S
        .into_iter()
        .find(|step_s| length_s / *step_s as f64 <= MAX_TIME_TICKS)
        .unwrap_or(length_s as u64 / 10);
    let times_s = (0..=length_s as u64 / step_s).map(|count| count * step_s);
    times_s
        .map(|time_s| Tick { position: time_s as f64 / length_s, label: Seconds(time_s) })
        .collect()
}

/// A quantity that rises and falls over a period, averaged over `POINTS` equal slices of it.
struct Level<'a> {
    period_ms: &'a Range<i64>,
    /// How much each slice's mean differs from the mean of the slice before it.
    differences: Vec<f64>,
}

impl<'a> Level<'a> {
    fn new(period_ms: &'a Range<i64>) -> Self {
        Self { period_ms, differences: vec![0.0; POINTS + 2] }
    }

    fn add(&mut self, during_ms: Range<i64>, amount: f64) {
        self.change_at(during_ms.start, amount);
        self.change_at(during_ms.end, -amount);
    }

    /// A change in the middle of a slice counts in part for that slice, and in full for the next.
    fn change_at(&mut self, time_ms: i64, amount: f64) {
        let length_ms = (self.period_ms.end - self.period_ms.start).max(1);
        let share = (time_ms - self.period_ms.start) as f64 / length_ms as f64;
        let slice = share.clamp(0.0, 1.0) * POINTS as f64;
        self.differences[slice as usize] += amount * (1.0 - slice.fract());
        self.differences[slice as usize + 1] += amount * slice.fract();
    }

    fn means(&self) -> Vec<f64> {
        let mut level = 0.0;
        let mut means = Vec::new();
        for difference in &self.differences[..POINTS] {
            level += difference;
            // Rounding can leave the sum a little below zero.
            means.push(f64::max(level, 0.0));
        }
        means
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_that_is_half_covered_has_half_the_amount() {
        let period_ms = 0..POINTS as i64 * 1024;
        let mut level = Level::new(&period_ms);
        level.add(512..2048, 8.0);
        let means: Vec<f64> = level.means().into_iter().map(f64::round).collect();
        assert_eq!(means[..4], [4.0, 8.0, 0.0, 0.0]);
    }
}
