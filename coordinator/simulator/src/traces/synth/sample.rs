//! The random distributions of a SYNTH file, which Hadoop calls samples.

use rand::{
    RngExt,
    distr::{Distribution, weighted::WeightedIndex},
};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;
use remuda_common::base::error::{UserError, quoted};

use super::json::{Object, as_number};

const MAX_DRAW: f64 = 1e12;

/// Items that are drawn in proportion to their weights.
pub(super) struct Weighted<T> {
    items: Vec<T>,
    index: WeightedIndex<f64>,
}

impl<T> Weighted<T> {
    /// `parent` and `key` say where the weights came from, for the error message.
    pub fn new(parent: &Object<'_>, key: &str, pairs: Vec<(T, f64)>) -> Result<Self, UserError> {
        let (items, weights): (Vec<T>, Vec<f64>) = pairs.into_iter().unzip();
        let index = WeightedIndex::new(weights)
            .map_err(|_| parent.error(key, "needs a weight above zero, and none below"))?;
        Ok(Self { items, index })
    }

    pub fn draw(&self, random: &mut Pcg64) -> &T {
        &self.items[self.index.sample(random)]
    }
}

pub(super) enum Sample {
    Constant(f64),
    Normal { mean: f64, deviation: f64 },
    LogNormal { mu: f64, sigma: f64 },
    Discrete(Weighted<f64>),
}

/// Hadoop reads a standard deviation of 0 as a sixth of the mean.
fn effective_deviation(mean: f64, deviation: f64) -> f64 {
    if deviation == 0.0 { mean / 6.0 } else { deviation }
}

impl Sample {
    /// Reads the sample under `key`, which is a plain number or an object.
    pub fn read(parent: &Object<'_>, key: &str) -> Result<Self, UserError> {
        let Some(value) = parent.get(key) else {
            return Err(parent.error(key, "is missing").hint(r#"write `{"val": 1}`"#));
        };
        match as_number(value) {
            Some(constant) => Ok(Self::Constant(constant)),
            None => Self::from_object(&parent.child(key, value)?),
        }
    }

    /// Reads the keys `NAME_avg` and `NAME_stddev` of Hadoop's older form of the file.
    pub fn read_legacy(parent: &Object<'_>, name: &str) -> Result<Self, UserError> {
        let mean = parent.number(&format!("{name}_avg"))?;
        let deviation = parent.number(&format!("{name}_stddev"))?;
        Ok(Self::log_normal(mean, deviation))
    }

    fn from_object(object: &Object<'_>) -> Result<Self, UserError> {
        let mut keys = vec!["val", "std", "dist", "discrete", "weights"];
        keys.retain(|key| object.has(key));
        match keys[..] {
            ["val"] => Ok(Self::Constant(object.number("val")?)),
            ["val", "std"] | ["val", "std", "dist"] => Self::continuous(object),
            ["discrete"] | ["discrete", "weights"] => Self::discrete(object),
            _ => Err(object
                .error("", "is not a sample")
                .hint("write {val}, {val, std, dist} or {discrete, weights}")),
        }
    }

    fn continuous(object: &Object<'_>) -> Result<Self, UserError> {
        let mean = object.number("val")?;
        let deviation = object.number("std")?;
        match object.text("dist", "LOGNORM").to_uppercase().as_str() {
            "LOGNORM" => Ok(Self::log_normal(mean, deviation)),
            "NORM" => Ok(Self::Normal { mean, deviation: effective_deviation(mean, deviation) }),
            other => {
                Err(object.error("dist", &format!("{} is neither LOGNORM nor NORM", quoted(other))))
            }
        }
    }

    fn discrete(object: &Object<'_>) -> Result<Self, UserError> {
        let values = object.numbers("discrete")?;
        let weights = if object.has("weights") {
            object.numbers("weights")?
        } else {
            vec![1.0; values.len()]
        };
        if weights.len() != values.len() {
            return Err(object.error("weights", "must be as many as `discrete`"));
        }
        let pairs = values.into_iter().zip(weights).collect();
        Ok(Self::Discrete(Weighted::new(object, "weights", pairs)?))
    }

    /// `mean` and `deviation` describe the drawn values, and not their logarithms.
    fn log_normal(mean: f64, deviation: f64) -> Self {
        if mean == 0.0 {
            // No value is negative, so all must be 0.
            return Self::Constant(0.0);
        }
        let variance = (effective_deviation(mean, deviation) / mean).powi(2).ln_1p();
        Self::LogNormal { mu: mean.ln() - variance / 2.0, sigma: variance.sqrt() }
    }

    /// Draws a value, which is never below zero.
    pub fn draw(&self, random: &mut Pcg64) -> f64 {
        let value = match self {
            Self::Constant(value) => *value,
            Self::Normal { mean, deviation } => {
                mean + deviation * random.sample::<f64, _>(StandardNormal)
            }
            Self::LogNormal { mu, sigma } => {
                (mu + sigma * random.sample::<f64, _>(StandardNormal)).exp()
            }
            Self::Discrete(values) => *values.draw(random),
        };
        value.clamp(0.0, MAX_DRAW)
    }

    pub fn draw_whole(&self, random: &mut Pcg64) -> u64 {
        self.draw(random).round() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_normal_is_described_by_its_result() {
        let Sample::LogNormal { mu, sigma } = Sample::log_normal(60.0, 5.0) else { panic!() };
        assert_eq!(format!("{mu:.6} {sigma:.6}"), "4.090884 0.083189");
        let Sample::LogNormal { sigma, .. } = Sample::log_normal(60.0, 0.0) else { panic!() };
        assert_eq!(format!("{sigma:.6}"), "0.165526", "a deviation of 0 means a sixth");
    }
}
