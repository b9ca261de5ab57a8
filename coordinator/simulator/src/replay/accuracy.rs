//! How far predicted run times were off, beside the mean of the user's last two jobs.

use std::collections::BTreeMap;

use remuda_common::base::{
    ids::{JobId, UserName},
    units::Seconds,
};
use serde::Serialize;

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize)]
pub struct PredictionErrors {
    pub mean_absolute_s: f64,
    /// The geometric mean of the factor by which a guess was too long or too short.
    pub typical_factor: f64,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize)]
pub struct Accuracy {
    /// Those whose user had a finished job when they were submitted.
    pub jobs: u64,
    pub predicted: PredictionErrors,
    pub mean_of_last_two: PredictionErrors,
}

#[derive(Default)]
pub(crate) struct Tally {
    /// Each user's latest run times, in seconds.
    latest: BTreeMap<UserName, [f64; 2]>,
    /// Both guesses for each job that has yet to end.
    guesses: BTreeMap<JobId, [f64; 2]>,
    jobs: u64,
    /// For each guess, the sums of absolute errors and of those of logarithms.
    sums: [[f64; 2]; 2],
}

impl Tally {
    pub fn submitted(
        &mut self,
        job: JobId,
        user: &UserName,
        predicted: Seconds,
        limit: Option<Seconds>,
    ) {
        if let Some([last, before]) = self.latest.get(user) {
            // The baseline may know the limit too.
            let mean = last.midpoint(*before).min(limit.map_or(f64::MAX, |limit| limit.0 as f64));
            self.guesses.insert(job, [predicted.0 as f64, mean]);
        }
    }

    pub fn ended(&mut self, job: JobId, user: &UserName, ran_s: f64) {
        let latest = self.latest.entry(user.clone()).or_insert([ran_s; 2]);
        *latest = [ran_s, latest[0]];
        let Some(guesses) = self.guesses.remove(&job) else { return };
        self.jobs += 1;
        for ([absolute, of_logs], guess) in self.sums.iter_mut().zip(guesses) {
            *absolute += (guess - ran_s).abs();
            *of_logs += (guess.max(1.0) / ran_s.max(1.0)).ln().abs();
        }
    }

    /// Each scheduler has its own job ids, and learns only from its own jobs.
    pub fn begin_pool(&mut self) {
        self.latest.clear();
        self.guesses.clear();
    }

    pub fn accuracy(&self) -> Option<Accuracy> {
        let count = self.jobs as f64;
        let [predicted, mean_of_last_two] = self.sums.map(|[absolute, of_logs]| PredictionErrors {
            mean_absolute_s: absolute / count,
            typical_factor: (of_logs / count).exp(),
        });
        (self.jobs > 0).then_some(Accuracy { jobs: self.jobs, predicted, mean_of_last_two })
    }
}
