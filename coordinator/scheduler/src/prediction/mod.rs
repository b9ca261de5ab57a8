//! Predicts what jobs use and how long they run, from jobs that have finished.
//!
//! A predicted run time orders the queue and feeds forecasts. It never stops a job, and never
//! decides whether a job may backfill.

mod estimate;
mod features;

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    api::prediction::{Estimate, Prediction, PredictionBasis, RolePrediction},
    base::{limits, units::Seconds},
    job::{
        resource_usage::ResourceUsage,
        spec::{Accepted, RoleSpec},
    },
};
use serde::{Deserialize, Serialize};

use crate::prediction::features::{Features, hash};

use self::estimate::estimate;

/// The predictor keeps two generations of this many series, and so forgets series that go unused.
const GENERATION: usize = 2_000;

const RUNS_PER_SERIES: usize = 24;

/// The typical run time is the mean of about this many.
const TYPICAL_WINDOW: u64 = 256;

const DEFAULT_RUN_TIME: Seconds = Seconds::minutes(60);

/// What one role used, in the order of the fields of a [`RolePrediction`]. CPUs are in thousandths.
type Measures = [Option<u64>; 7];

/// The quantile that gives the high end of a predicted range.
const USUAL_TOP: f64 = 0.9;

/// The positions of memory and GPU memory in [`Measures`]. Their ranges cover every run, since too
/// little memory ends a job.
const MEMORY_MEASURES: [usize; 2] = [1, 3];

/// One finished run of a job or of an array task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    #[serde(rename = "traits")]
    features: Features,
    /// The run time. `None` if the job was preempted or retried.
    total: Option<Seconds>,
    /// What each role used, by the hash of the role's name.
    roles: Vec<(u64, Measures)>,
}

/// Runs, latest first. They are shared, since a forecast copies the whole state.
type Series = Vec<Arc<Run>>;

/// The history of runs. It is part of the stored state.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Predictor {
    newer: BTreeMap<u64, Series>,
    older: BTreeMap<u64, Series>,
    finished: u64,
    typical_ms: u64,
}

/// The keys of a job's two series: one for its user and name, and one for its user.
fn keys(Accepted { user, spec, .. }: &Accepted) -> [u64; 2] {
    [hash([user.name.as_str(), &spec.name]), hash([user.name.as_str()])]
}

fn measures(used: &ResourceUsage) -> Measures {
    // A neighbour changes how busy a task keeps its GPU, and when.
    let alone = Some(used).filter(|used| !used.had_company);
    [
        used.peak_cpus.map(|cpus| cpus.0),
        used.peak_memory_bytes.map(|bytes| bytes.0),
        alone.and_then(|used| used.mean_gpu_percent).map(u64::from),
        used.peak_gpu_memory_bytes.map(|bytes| bytes.0).filter(|bytes| *bytes > 0),
        used.mean_received_bytes_per_s.map(|bytes| bytes.0),
        alone.and_then(|used| used.before_busy_s).map(|span| span.0),
        alone.and_then(|used| used.after_busy_s).map(|span| span.0),
    ]
}

impl Predictor {
    fn series(&self, key: u64) -> &[Arc<Run>] {
        self.newer.get(&key).or_else(|| self.older.get(&key)).map_or(&[], Vec::as_slice)
    }

    /// Records a run. `usages` has what each task used, with the position of the task's role.
    pub fn learn(
        &mut self,
        job: &Accepted,
        total: Option<Seconds>,
        usages: &[(usize, ResourceUsage)],
    ) {
        let mut peaks: BTreeMap<u64, Measures> = BTreeMap::new();
        for (role, used) in usages {
            let key = hash([job.spec.roles[*role].name.as_str()]);
            for (peak, measure) in peaks.entry(key).or_default().iter_mut().zip(measures(used)) {
                *peak = measure.max(*peak);
            }
        }
        let roles = peaks.into_iter().collect();

        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        let run = Arc::new(Run { features: Features::of(&job.spec), total, roles });
        if total.is_none() && run.roles.is_empty() {
            return;
        }
        for key in keys(job) {
            let series = self
                .newer
                .entry(key)
                .or_insert_with(|| self.older.remove(&key).unwrap_or_default());
            series.truncate(RUNS_PER_SERIES - 1);
            series.insert(0, run.clone());
        }
        if let Some(total) = total {
            self.finished += 1;
            let weight = self.finished.min(TYPICAL_WINDOW);
            self.typical_ms = (self.typical_ms * (weight - 1) + total.0 * 1000) / weight;
        }
    }

    /// Estimates the job's run time, and says which runs the estimate rests on.
    fn total(&self, job: &Accepted, features: &Features) -> Option<(PredictionBasis, Estimate)> {
        let [by_name, by_user] = keys(job);
        let limit = job.spec.time_limit;
        let times = |key| {
            self.series(key).iter().filter_map(|run| Some((&run.features, run.total?.0 as f64)))
        };
        // A limit says more about a job with a new name than runs under another limit do.
        let others = || times(by_user).filter(|(other, _)| limit.is_none() || other.limit == limit);
        let (basis, mut total) = estimate(features, times(by_name), USUAL_TOP)
            .map(|total| (PredictionBasis::SameName, total))
            .or_else(|| {
                Some((PredictionBasis::OtherJobs, estimate(features, others(), USUAL_TOP)?))
            })?;
        for seconds in [&mut total.likely, &mut total.low, &mut total.high] {
            *seconds = seconds.round().min(limit.map_or(f64::MAX, |limit| limit.0 as f64));
        }
        Some((basis, total))
    }

    /// The job's likely run time.
    pub fn predict(&self, job: &Accepted) -> Seconds {
        let learnt = self
            .total(job, &Features::of(&job.spec))
            .map(|(_, total)| Seconds(total.likely as u64));
        let of_anyone = if self.finished > 0 { self.typical() } else { DEFAULT_RUN_TIME };
        learnt.or(job.spec.time_limit).unwrap_or(of_anyone).clamp(Seconds(1), limits::TIME)
    }

    /// The job's likely run time and use of resources, with ranges.
    pub fn prediction(&self, job: &Accepted) -> Prediction {
        let features = Features::of(&job.spec);
        let runs = self.series(keys(job)[0]);
        let of_role = |role: &RoleSpec| {
            let key = hash([role.name.as_str()]);
            let [
                cpus,
                memory_bytes,
                gpu_percent,
                gpu_memory_bytes,
                received_bytes_per_s,
                before_busy_s,
                after_busy_s,
            ] = std::array::from_fn(|measure| {
                let values = runs.iter().filter_map(|run| {
                    let (_, measures) = run.roles.iter().find(|(role_key, _)| *role_key == key)?;
                    Some((&run.features, measures[measure]? as f64))
                });
                estimate(
                    &features,
                    values,
                    if MEMORY_MEASURES.contains(&measure) { 1.0 } else { USUAL_TOP },
                )
                .map(|estimate| map_estimate(estimate, f64::round))
            });
            RolePrediction {
                role: role.name.clone(),
                cpus: cpus
                    .map(|estimate| map_estimate(estimate, |thousandths| thousandths / 1000.0)),
                gpu_percent: gpu_percent
                    .map(|estimate| map_estimate(estimate, |percent| percent.min(100.0))),
                memory_bytes,
                gpu_memory_bytes,
                received_bytes_per_s,
                before_busy_s,
                after_busy_s,
            }
        };
        let (basis, total_s) = self.total(job, &features).unzip();
        let basis = if runs.is_empty() {
            basis.unwrap_or(PredictionBasis::Nothing)
        } else {
            PredictionBasis::SameName
        };
        Prediction { basis, total_s, roles: job.spec.roles.iter().map(of_role).collect() }
    }

    /// The mean run time of all users' recent jobs. Zero until a job has finished.
    pub fn typical(&self) -> Seconds {
        Seconds(self.typical_ms / 1000)
    }
}

fn map_estimate(estimate: Estimate, change: impl Fn(f64) -> f64) -> Estimate {
    let [likely, low, high] = [estimate.likely, estimate.low, estimate.high].map(change);
    Estimate { likely, low, high, ..estimate }
}
