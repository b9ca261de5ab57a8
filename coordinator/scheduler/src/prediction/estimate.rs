//! Estimates one figure from earlier runs: the weighted median of what they would have used with
//! this job's flags. Unlike a mean, a median is not moved by one run that hung for a day.

use remuda_common::api::prediction::Estimate;

use crate::prediction::features::Features;

/// A run's weight is multiplied by this for each later run.
const WEIGHT_DECAY: f64 = 0.85;

const MAX_FLAGS_FOLLOWED: usize = 2;

/// Runs that differ by less than this, as a mean of logarithms, need no explaining.
const NOISE: f64 = 0.1;

/// A flag is followed if it leaves at most this part of the error on runs that were kept back.
const MAX_UNEXPLAINED: f64 = 0.7;

/// No run is scaled by more than this, either way.
const MAX_SCALE: f64 = 64.0;

/// The shape of the relation between a flag's value and a measured figure.
#[derive(Clone, Copy)]
enum Curve {
    /// Linear, as memory grows with the batch size.
    Line,
    /// A power law, as run time falls with the batch size.
    Power,
}

type Point = (f64, f64);

type Scale = fn(f64) -> f64;

impl Curve {
    /// Fits the curve by least squares. The fitted function has no value where it is not above
    /// zero.
    fn fit(self, points: impl Iterator<Item = Point> + Clone) -> impl Fn(f64) -> Option<f64> {
        let (transform, inverse): (Scale, Scale) = match self {
            Self::Line => (|value| value, |value| value),
            Self::Power => (f64::ln, f64::exp),
        };
        let points = points.map(move |(x, y)| (transform(x), transform(y)));
        let count = points.clone().count() as f64;
        let (mean_x, mean_y) =
            points.clone().fold((0.0, 0.0), |all, (x, y)| (all.0 + x / count, all.1 + y / count));
        let (xx, xy) = points.fold((0.0, 0.0), |all, (x, y)| {
            (all.0 + (x - mean_x).powi(2), all.1 + (x - mean_x) * (y - mean_y))
        });
        let slope = if xx > mean_x.powi(2) * 1e-18 { xy / xx } else { 0.0 };
        move |x| {
            Some(inverse(mean_y + slope * (transform(x) - mean_x)))
                .filter(|y| y.is_finite() && *y > 0.0)
        }
    }

    /// The mean error of predicting each point from the others.
    fn error(self, points: &[Point]) -> Option<f64> {
        let errors = points.iter().enumerate().map(|(left_out, (x, y))| {
            let others = points
                .iter()
                .enumerate()
                .filter(|(at, _)| *at != left_out)
                .map(|(_, point)| *point);
            Some((self.fit(others)(*x)? / y).ln().abs() / points.len() as f64)
        });
        errors.sum()
    }
}

fn points_of(runs: &[(&Features, f64)], flag: &str) -> Vec<Point> {
    let positive = runs.iter().filter(|(_, value)| *value > 0.0);
    positive.filter_map(|(features, value)| Some((features.flag(flag)?, *value))).collect()
}

/// Scales each run to this job's value of the flag that explains them best, and names that flag.
fn scale_by_best_flag(
    job: &Features,
    runs: &mut [(&Features, f64)],
    followed: &[String],
) -> Option<String> {
    let mut best: Option<(f64, &str, f64, Curve)> = None;
    for (flag, wanted) in job.flags().filter(|(flag, _)| followed.iter().all(|known| known != flag))
    {
        let points = points_of(runs, flag);
        if points.len() < 3 || points.iter().all(|(x, _)| *x == points[0].0) {
            continue;
        }
        let flat: Vec<_> = points.iter().map(|(_, y)| (1.0, *y)).collect();
        let Some(unexplained) = Curve::Power.error(&flat).filter(|error| *error > NOISE) else {
            continue;
        };
        for shape in [Curve::Line, Curve::Power] {
            let left = shape.error(&points).map_or(f64::MAX, |error| error / unexplained);
            if left < best.map_or(MAX_UNEXPLAINED, |(known, ..)| known)
                && shape.fit(points.iter().copied())(wanted).is_some()
            {
                best = Some((left, flag, wanted, shape));
            }
        }
    }
    let (_, flag, wanted, shape) = best?;
    let curve = shape.fit(points_of(runs, flag).into_iter());
    for (features, value) in runs {
        let factor =
            features.flag(flag).and_then(|run_value| Some(curve(wanted)? / curve(run_value)?));
        *value *= factor.unwrap_or(1.0).clamp(1.0 / MAX_SCALE, MAX_SCALE);
    }
    Some(flag.to_owned())
}

/// Estimates a figure for `job` from `runs`, which come latest first. `top` is the quantile that
/// gives the high end of the range.
pub(super) fn estimate<'a>(
    job: &Features,
    runs: impl Iterator<Item = (&'a Features, f64)>,
    top: f64,
) -> Option<Estimate> {
    let mut runs: Vec<_> = runs.collect();
    let mut follows = Vec::new();
    while follows.len() < MAX_FLAGS_FOLLOWED
        && let Some(flag) = scale_by_best_flag(job, &mut runs, &follows)
    {
        follows.push(flag);
    }
    let fading = std::iter::successors(Some(1.0), |weight| Some(weight * WEIGHT_DECAY));
    let weigh = |((features, value), left): (&(&Features, f64), f64)| {
        (*value, left * job.similarity(features))
    };
    let mut weighted: Vec<_> = runs.iter().zip(fading).map(weigh).collect();
    weighted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let total: f64 = weighted.iter().map(|(_, weight)| weight).sum();
    let quantile = |part: f64| {
        let mut below = 0.0;
        weighted.iter().find_map(|(value, weight)| {
            below += weight;
            (below >= part * total).then_some(*value)
        })
    };
    // Between two runs of like weight, a plain median would jump from one to the other.
    Some(Estimate {
        likely: (quantile(0.4)?.max(1.0) * quantile(0.6)?.max(1.0)).sqrt().min(quantile(0.6)?),
        low: quantile(0.1)?,
        high: quantile(top)?,
        runs: runs.len() as u32,
        follows,
    })
}
