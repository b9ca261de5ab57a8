//! Scores the scheduler's predictions of run time against a baseline, which is the mean of the
//! user's last two jobs.

use std::collections::BTreeMap;

use remuda_common::base::{
    ids::{JobId, UserName},
    units::Seconds,
};
use serde::Serialize;

/// The errors of one way to predict run times.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize)]
pub struct PredictionErrors {
    pub mean_absolute_s: f64,
    /// The geometric mean of the factor by which a prediction was too long or too short.
    pub typical_factor: f64,
}

/// The errors of the scheduler's predictions and of the baseline, on the same jobs.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize)]
pub struct Accuracy {
    /// The number of jobs scored. A job counts if its user had a finished job at its submission.
    pub jobs: u64,
    pub predicted: PredictionErrors,
    pub mean_of_last_two: PredictionErrors,
}

#[derive(Default)]
struct ErrorSums {
    absolute_s: f64,
    log_factor: f64,
}

impl ErrorSums {
    fn add(&mut self, predicted_s: f64, actual_s: f64) {
        self.absolute_s += (predicted_s - actual_s).abs();
        self.log_factor += (predicted_s.max(1.0) / actual_s.max(1.0)).ln().abs();
    }

    fn means(&self, count: u64) -> PredictionErrors {
        PredictionErrors {
            mean_absolute_s: self.absolute_s / count as f64,
            typical_factor: (self.log_factor / count as f64).exp(),
        }
    }
}

struct Predictions {
    scheduler_s: f64,
    baseline_s: f64,
}

/// Collects predictions at submission, and scores them when their jobs end.
#[derive(Default)]
pub(crate) struct AccuracyTracker {
    /// Each user's last two run times in seconds, the latest first.
    last_two: BTreeMap<UserName, [f64; 2]>,
    unfinished: BTreeMap<JobId, Predictions>,
    scored: u64,
    scheduler: ErrorSums,
    baseline: ErrorSums,
}

impl AccuracyTracker {
    pub fn on_submitted(
        &mut self,
        job: JobId,
        user: &UserName,
        predicted: Seconds,
        time_limit: Option<Seconds>,
    ) {
        let Some(&[last, previous]) = self.last_two.get(user) else { return };
        // The scheduler caps its prediction at the time limit, so the baseline does too.
        let limit_s = time_limit.map_or(f64::MAX, |limit| limit.0 as f64);
        let baseline_s = last.midpoint(previous).min(limit_s);
        self.unfinished.insert(job, Predictions { scheduler_s: predicted.0 as f64, baseline_s });
    }

    pub fn on_ended(&mut self, job: JobId, user: &UserName, run_s: f64) {
        let last_two = self.last_two.entry(user.clone()).or_insert([run_s; 2]);
        *last_two = [run_s, last_two[0]];
        if let Some(predictions) = self.unfinished.remove(&job) {
            self.scored += 1;
            self.scheduler.add(predictions.scheduler_s, run_s);
            self.baseline.add(predictions.baseline_s, run_s);
        }
    }

    /// Forgets all jobs but keeps the scores. The scheduler of each virtual cluster has its own
    /// job ids, and learns only from its own jobs.
    pub fn on_new_scheduler(&mut self) {
        self.last_two.clear();
        self.unfinished.clear();
    }

    pub fn accuracy(&self) -> Option<Accuracy> {
        if self.scored == 0 {
            return None;
        }
        Some(Accuracy {
            jobs: self.scored,
            predicted: self.scheduler.means(self.scored),
            mean_of_last_two: self.baseline.means(self.scored),
        })
    }
}
