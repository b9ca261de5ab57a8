//! One figure from earlier runs: the weighted median of what they would have used with this job's
//! flags. A median is not dragged off by the one run that hung for a day.

use remuda_common::api::prediction::Estimate;

use super::traits::Traits;

/// What is left of a run's weight with each run that has come after it.
const FADE: f64 = 0.85;
const MAX_FLAGS_FOLLOWED: usize = 2;
/// Runs that differ by less than this, as a mean of logarithms, need no explaining.
const NOISE: f64 = 0.1;
/// A flag is followed if it leaves at most this part of the error on runs that were kept back.
const EXPLAINS: f64 = 0.7;
/// No run is scaled by more than this, either way.
const FURTHEST: f64 = 64.0;

#[derive(Clone, Copy)]
enum Form {
    /// As memory goes with a batch size.
    Line,
    /// As time goes with the inverse of one.
    Power,
}

type Point = (f64, f64);
type Scale = fn(f64) -> f64;

impl Form {
    /// By least squares. The curve has no value where it is not above zero.
    fn fit(self, points: impl Iterator<Item = Point> + Clone) -> impl Fn(f64) -> Option<f64> {
        let (there, back): (Scale, Scale) = match self {
            Self::Line => (|value| value, |value| value),
            Self::Power => (f64::ln, f64::exp),
        };
        let points = points.map(move |(x, y)| (there(x), there(y)));
        let count = points.clone().count() as f64;
        let (mean_x, mean_y) =
            points.clone().fold((0.0, 0.0), |all, (x, y)| (all.0 + x / count, all.1 + y / count));
        let (xx, xy) = points.fold((0.0, 0.0), |all, (x, y)| {
            (all.0 + (x - mean_x).powi(2), all.1 + (x - mean_x) * (y - mean_y))
        });
        let slope = if xx > mean_x.powi(2) * 1e-18 { xy / xx } else { 0.0 };
        move |x| {
            Some(back(mean_y + slope * (there(x) - mean_x))).filter(|y| y.is_finite() && *y > 0.0)
        }
    }

    /// Of predicting each point from the others.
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

fn points_of(runs: &[(&Traits, f64)], flag: &str) -> Vec<Point> {
    runs.iter()
        .filter_map(|(traits, value)| Some((traits.flag(flag)?, *value)).filter(|_| *value > 0.0))
        .collect()
}

/// Scales each run to this job's value of the flag that explains them best, and names that flag.
fn follow_a_flag(job: &Traits, runs: &mut [(&Traits, f64)], followed: &[String]) -> Option<String> {
    let mut best: Option<(f64, &str, f64, Form)> = None;
    for (flag, wanted) in job.flags().filter(|(flag, _)| followed.iter().all(|known| known != flag))
    {
        let points = points_of(runs, flag);
        if points.len() < 3 || points.iter().all(|(x, _)| *x == points[0].0) {
            continue;
        }
        let flat: Vec<_> = points.iter().map(|(_, y)| (1.0, *y)).collect();
        let Some(unexplained) = Form::Power.error(&flat).filter(|error| *error > NOISE) else {
            continue;
        };
        for form in [Form::Line, Form::Power] {
            let left = form.error(&points).map_or(f64::MAX, |error| error / unexplained);
            if left < best.map_or(EXPLAINS, |(known, ..)| known)
                && form.fit(points.iter().copied())(wanted).is_some()
            {
                best = Some((left, flag, wanted, form));
            }
        }
    }
    let (_, flag, wanted, form) = best?;
    let curve = form.fit(points_of(runs, flag).into_iter());
    for (traits, value) in runs {
        let factor = traits.flag(flag).and_then(|own| Some(curve(wanted)? / curve(own)?));
        *value *= factor.unwrap_or(1.0).clamp(1.0 / FURTHEST, FURTHEST);
    }
    Some(flag.to_owned())
}

/// The runs come with the latest first.
pub(super) fn estimate<'a>(
    job: &Traits,
    runs: impl Iterator<Item = (&'a Traits, f64)>,
    top: f64,
) -> Option<Estimate> {
    let mut runs = Vec::from_iter(runs);
    let mut follows = Vec::new();
    while follows.len() < MAX_FLAGS_FOLLOWED
        && let Some(flag) = follow_a_flag(job, &mut runs, &follows)
    {
        follows.push(flag);
    }
    let fading = std::iter::successors(Some(1.0), |weight| Some(weight * FADE));
    let weigh =
        |((traits, value), left): (&(&Traits, f64), f64)| (*value, left * job.likeness(traits));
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
