//! The values of a SYNTH file: plain ones, and samples to draw from.

use std::{cell::RefCell, collections::BTreeSet};

use rand::{
    RngExt,
    distr::{Distribution, weighted::WeightedIndex},
};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;
use remuda_common::base::error::{UserError, quoted};
use serde_json::{Map, Value};

/// A JSON object, with where it is in the file. Keys that nobody asks for are reported.
pub(crate) struct Object<'a> {
    path: String,
    fields: &'a Map<String, Value>,
    unread: &'a RefCell<BTreeSet<String>>,
}

fn as_number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|number: &f64| number.abs() < 1e15)
}

impl<'a> Object<'a> {
    pub fn new(
        path: String,
        value: &'a Value,
        unread: &'a RefCell<BTreeSet<String>>,
    ) -> Result<Self, UserError> {
        let fields = value
            .as_object()
            .ok_or_else(|| UserError::new("expected an object").at(path.trim_end_matches('.')))?;
        unread.borrow_mut().extend(
            fields.keys().filter(|key| *key != "description").map(|key| format!("{path}{key}")),
        );
        Ok(Self { path, fields, unread })
    }

    pub fn fault(&self, key: &str, what: &str) -> UserError {
        UserError::new(what).at(format!("{}{key}", self.path).trim_end_matches('.'))
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        let (own, value) = self.fields.iter().find(|(own, _)| own.eq_ignore_ascii_case(key))?;
        self.unread.borrow_mut().remove(&format!("{}{own}", self.path));
        Some(value).filter(|value| !value.is_null())
    }

    /// A missing one is 0, as in Hadoop.
    pub fn number(&self, key: &str) -> Result<f64, UserError> {
        let number = self.get(key).map_or(Some(0.0), as_number).filter(|number| *number >= 0.0);
        number.ok_or_else(|| self.fault(key, "expected a number, zero or more"))
    }

    pub fn text(&self, key: &str, default: &str) -> String {
        self.get(key).map_or(default.to_owned(), |value| {
            value.as_str().map_or_else(|| value.to_string(), str::to_owned)
        })
    }

    fn list(&self, key: &str) -> Result<&'a [Value], UserError> {
        let list = self.get(key).and_then(Value::as_array).filter(|list| !list.is_empty());
        list.map(Vec::as_slice)
            .ok_or_else(|| self.fault(key, "expected a list with something in it"))
    }

    pub fn objects(&self, key: &str) -> Result<Vec<Self>, UserError> {
        let items = self.list(key)?.iter().enumerate();
        items
            .map(|(at, item)| Self::new(format!("{}{key}[{at}].", self.path), item, self.unread))
            .collect()
    }

    fn numbers(&self, key: &str) -> Result<Vec<f64>, UserError> {
        let numbers: Option<Vec<f64>> = self.list(key)?.iter().map(as_number).collect();
        numbers.ok_or_else(|| self.fault(key, "expected a list of numbers"))
    }

    pub fn sample(&self, key: &str) -> Result<Sample, UserError> {
        let value = self
            .get(key)
            .ok_or_else(|| self.fault(key, "is missing").hint(r#"write `{"val": 1}`"#))?;
        match as_number(value) {
            Some(constant) => Ok(Sample::Constant(constant)),
            None => Self::new(format!("{}{key}.", self.path), value, self.unread)?.as_sample(),
        }
    }

    /// From the older form's `NAME_avg` and `NAME_stddev`.
    pub fn pair(&self, name: &str) -> Result<Sample, UserError> {
        Ok(Sample::log_normal(
            self.number(&format!("{name}_avg"))?,
            self.number(&format!("{name}_stddev"))?,
        ))
    }

    fn as_sample(&self) -> Result<Sample, UserError> {
        let [val, std, dist, discrete, weights] =
            ["val", "std", "dist", "discrete", "weights"].map(|key| self.get(key).is_some());
        match (val, std, dist, discrete, weights) {
            (true, false, false, false, false) => Ok(Sample::Constant(self.number("val")?)),
            (true, true, _, false, false) => {
                let mean = self.number("val")?;
                let deviation = self.number("std")?;
                match self.text("dist", "LOGNORM").to_uppercase().as_str() {
                    "LOGNORM" => Ok(Sample::log_normal(mean, deviation)),
                    "NORM" => Ok(Sample::Normal { mean, deviation: or_a_sixth(deviation, mean) }),
                    other => Err(self
                        .fault("dist", &format!("{} is neither LOGNORM nor NORM", quoted(other)))),
                }
            }
            (false, false, false, true, _) => {
                let values = self.numbers("discrete")?;
                let weights =
                    if weights { self.numbers("weights")? } else { vec![1.0; values.len()] };
                if weights.len() != values.len() {
                    return Err(self.fault("weights", "must be as many as `discrete`"));
                }
                Weighted::new(self, "weights", values.into_iter().zip(weights).collect())
                    .map(Sample::Discrete)
            }
            _ => Err(self
                .fault("", "is not a sample")
                .hint("write {val}, {val, std, dist} or {discrete, weights}")),
        }
    }
}

/// Hadoop reads a deviation of 0 so.
fn or_a_sixth(deviation: f64, mean: f64) -> f64 {
    if deviation == 0.0 { mean / 6.0 } else { deviation }
}

pub(crate) struct Weighted<T> {
    items: Vec<T>,
    index: WeightedIndex<f64>,
}

impl<T> Weighted<T> {
    pub fn new(parent: &Object<'_>, key: &str, pairs: Vec<(T, f64)>) -> Result<Self, UserError> {
        let (items, weights): (Vec<T>, Vec<f64>) = pairs.into_iter().unzip();
        let index = WeightedIndex::new(weights)
            .map_err(|_| parent.fault(key, "needs a weight above zero, and none below"))?;
        Ok(Self { items, index })
    }

    pub fn draw(&self, random: &mut Pcg64) -> &T {
        &self.items[self.index.sample(random)]
    }
}

pub(crate) enum Sample {
    Constant(f64),
    Normal { mean: f64, deviation: f64 },
    LogNormal { mu: f64, sigma: f64 },
    Discrete(Weighted<f64>),
}

impl Sample {
    /// The mean and deviation are those of the result. One whose mean is 0 can only be 0.
    pub fn log_normal(mean: f64, deviation: f64) -> Self {
        if mean == 0.0 {
            return Self::Constant(0.0);
        }
        let variance = (or_a_sixth(deviation, mean) / mean).powi(2).ln_1p();
        Self::LogNormal { mu: mean.ln() - variance / 2.0, sigma: variance.sqrt() }
    }

    /// Never below zero.
    pub fn draw(&self, random: &mut Pcg64) -> f64 {
        match self {
            Self::Constant(value) => *value,
            Self::Normal { mean, deviation } => {
                mean + deviation * random.sample::<f64, _>(StandardNormal)
            }
            Self::LogNormal { mu, sigma } => {
                (mu + sigma * random.sample::<f64, _>(StandardNormal)).exp()
            }
            Self::Discrete(values) => *values.draw(random),
        }
        .clamp(0.0, 1e12)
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
