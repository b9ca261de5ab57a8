//! The rows that the benchmark prints.

use std::fmt;

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The row is there to be read beside another.
    None,
}

impl Target {
    fn judge(self, value: f64) -> String {
        let (words, bound, is_met) = match self {
            Self::AtMost(bound) => ("at most", bound, value <= bound),
            Self::AtLeast(bound) => ("at least", bound, value >= bound),
            Self::None => return String::new(),
        };
        format!("{words} {bound}: {}", if is_met { "met" } else { "**missed**" })
    }
}

struct Figure<'a>(f64, &'a str);

impl fmt::Display for Figure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(value, unit) = *self;
        let digits =
            if value >= 100.0 || value.fract() == 0.0 { 0 } else { 1 + usize::from(value < 10.0) };
        write!(f, "{value:.digits$}{unit}")
    }
}

pub fn header() {
    println!("| Measure | remuda | Beside | Ratio | Target |\n|---|---|---|---|---|");
}

/// The target is for the ratio. The other side has no figure where it is not installed.
pub fn ratio(
    measure: &str,
    unit: &str,
    ours: f64,
    (other, theirs): (&str, Option<f64>),
    target: Target,
) {
    let rest = match theirs {
        Some(theirs) => format!(
            "{other}: {} | {} | {}",
            Figure(theirs, unit),
            Figure(ours / theirs, ""),
            target.judge(ours / theirs)
        ),
        None => format!("{other}: skipped, as it is not installed | |"),
    };
    println!("| {measure} | {} | {rest} |", Figure(ours, unit));
}

pub fn alone(measure: &str, unit: &str, ours: f64, target: Target) {
    println!("| {measure} | {} | | | {} |", Figure(ours, unit), target.judge(ours));
}
