//! What jobs use and how long they run, learnt from those that have finished. A predicted time
//! orders the queue and feeds forecasts. It never stops a job, nor decides whether one may backfill.

mod estimate;
mod traits;

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    api::prediction::{Basis, Estimate, Prediction, RolePrediction},
    base::{limits, time::Timestamp, units::Seconds},
    job::{
        ending::Ending,
        resource_usage::ResourceUsage,
        spec::{Accepted, RoleSpec},
    },
};
use serde::{Deserialize, Serialize};

use self::{
    estimate::estimate,
    traits::{Traits, hash},
};
use crate::{
    event::NextAction,
    job::{Attempt, Job, Stop},
    sizing::without_headroom,
};

/// Memory is two generations of this many series, so what goes unused is forgotten.
const GENERATION: usize = 2_000;
const RUNS_PER_SERIES: usize = 24;
/// The typical run time is the mean of about this many.
const TYPICAL_OF: u64 = 256;
const WITH_NOTHING_TO_GO_BY: Seconds = Seconds::minutes(60);

/// In the order of the fields of a [`RolePrediction`]. CPUs are in thousandths.
type Measures = [Option<u64>; 7];
/// The part of the runs that a range's top is above. For the two memories it is all of them, since
/// too little ends a job.
const USUAL_TOP: f64 = 0.9;
const SIZES: [usize; 2] = [1, 3];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    traits: Traits,
    /// None if it was run in several pieces.
    total: Option<Seconds>,
    /// By the hash of the role's name.
    roles: Vec<(u64, Measures)>,
}

/// The latest first. They are shared, since a forecast copies the whole state.
type Series = Vec<Arc<Run>>;

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Predictor {
    newer: BTreeMap<u64, Series>,
    older: BTreeMap<u64, Series>,
    finished: u64,
    typical_ms: u64,
}

/// By user and name, and by user.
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

    /// Takes in an attempt's end. A run that was cut short says nothing of what the job needs.
    pub fn learn_from(&mut self, job: &Job, last: &Attempt, then: &NextAction, at: Timestamp) {
        let (ending, started_at, attempts) = match then {
            NextAction::Finish(ending) => {
                let started_at = job.started_at.filter(|_| job.preemptions + job.retries == 0);
                (ending, started_at, job.attempts.values().map(Box::as_ref).collect::<Vec<_>>())
            }
            NextAction::OfTask(Stop::End(ending)) => {
                (ending, last.started_at.filter(|_| last.id.number == 1), vec![last])
            }
            _ => return,
        };
        if !matches!(*ending, Ending::SUCCESS | Ending::TimeLimit { .. }) {
            return;
        }
        let mut roles: BTreeMap<u64, Measures> = BTreeMap::new();
        for (attempt, used) in attempts.iter().filter_map(|own| Some((own, own.used.as_deref()?))) {
            let role = roles
                .entry(hash([job.accepted.spec.roles[attempt.grant.role].name.as_str()]))
                .or_default();
            // Samples can miss the spike for which a size had to grow, so the size that did is kept.
            let has_grown = job.accepted.spec.roles[attempt.grant.role].auto_memory
                && job.retries > job.failures
                && attempt.id.number > 1;
            let enough = has_grown.then(|| without_headroom(attempt.grant.memory));
            let used = ResourceUsage {
                peak_memory_bytes: used.peak_memory_bytes.max(enough),
                ..used.clone()
            };
            for (most, own) in role.iter_mut().zip(measures(&used)) {
                *most = own.max(*most);
            }
        }
        let total = started_at.map(|start| at.since(start).into());
        self.learn(&job.accepted, total, Vec::from_iter(roles));
    }

    fn learn(&mut self, job: &Accepted, total: Option<Seconds>, roles: Vec<(u64, Measures)>) {
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        let run = Arc::new(Run { traits: Traits::of(&job.spec), total, roles });
        for key in keys(job).into_iter().filter(|_| total.is_some() || !run.roles.is_empty()) {
            let series = self
                .newer
                .entry(key)
                .or_insert_with(|| self.older.remove(&key).unwrap_or_default());
            series.truncate(RUNS_PER_SERIES - 1);
            series.insert(0, run.clone());
        }
        if let Some(total) = total {
            self.finished += 1;
            let weight = self.finished.min(TYPICAL_OF);
            self.typical_ms = (self.typical_ms * (weight - 1) + total.0 * 1000) / weight;
        }
    }

    fn total(&self, job: &Accepted, traits: &Traits) -> Option<(Basis, Estimate)> {
        let [by_name, by_user] = keys(job);
        let limit = job.spec.time_limit;
        let times = |key| {
            self.series(key).iter().filter_map(|run| Some((&run.traits, run.total?.0 as f64)))
        };
        // A limit says more about a job with a new name than runs under another limit do.
        let others = || times(by_user).filter(|(other, _)| limit.is_none() || other.limit == limit);
        let (basis, mut total) = estimate(traits, times(by_name), USUAL_TOP)
            .map(|total| (Basis::SameName, total))
            .or_else(|| Some((Basis::OtherJobs, estimate(traits, others(), USUAL_TOP)?)))?;
        for seconds in [&mut total.likely, &mut total.low, &mut total.high] {
            *seconds = seconds.round().min(limit.map_or(f64::MAX, |limit| limit.0 as f64));
        }
        Some((basis, total))
    }

    pub fn predict(&self, job: &Accepted) -> Seconds {
        let learnt =
            self.total(job, &Traits::of(&job.spec)).map(|(_, total)| Seconds(total.likely as u64));
        let of_anyone = if self.finished > 0 { self.typical() } else { WITH_NOTHING_TO_GO_BY };
        learnt.or(job.spec.time_limit).unwrap_or(of_anyone).clamp(Seconds(1), limits::TIME)
    }

    pub fn prediction(&self, job: &Accepted) -> Prediction {
        let traits = Traits::of(&job.spec);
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
                    let (_, measures) = run.roles.iter().find(|(own, _)| *own == key)?;
                    Some((&run.traits, measures[measure]? as f64))
                });
                estimate(&traits, values, if SIZES.contains(&measure) { 1.0 } else { USUAL_TOP })
                    .map(|estimate| each(estimate, f64::round))
            });
            RolePrediction {
                role: role.name.clone(),
                cpus: cpus.map(|it| each(it, |thousandths| thousandths / 1000.0)),
                gpu_percent: gpu_percent.map(|it| each(it, |percent| percent.min(100.0))),
                memory_bytes,
                gpu_memory_bytes,
                received_bytes_per_s,
                before_busy_s,
                after_busy_s,
            }
        };
        let (basis, total_s) = self.total(job, &traits).unzip();
        let basis = if runs.is_empty() { basis.unwrap_or(Basis::Nothing) } else { Basis::SameName };
        Prediction { basis, total_s, roles: job.spec.roles.iter().map(of_role).collect() }
    }

    /// Of everyone's recent jobs. Zero until one has finished.
    pub fn typical(&self) -> Seconds {
        Seconds(self.typical_ms / 1000)
    }
}

fn each(estimate: Estimate, change: impl Fn(f64) -> f64) -> Estimate {
    let [likely, low, high] = [estimate.likely, estimate.low, estimate.high].map(change);
    Estimate { likely, low, high, ..estimate }
}
