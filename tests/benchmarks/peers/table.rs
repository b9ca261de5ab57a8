//! Prints the results as the rows of a Markdown table.

use std::fmt;

/// A value with its unit, rounded to about three digits.
struct Figure<'a> {
    value: f64,
    unit: &'a str,
}

impl fmt::Display for Figure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { value, unit } = *self;
        let decimals = if value >= 100.0 || value.fract() == 0.0 {
            0
        } else if value >= 10.0 {
            1
        } else {
            2
        };
        write!(f, "{value:.decimals$}{unit}")
    }
}

pub fn header() {
    println!("| Measure | remuda | Compared with | Ratio |\n|---|---|---|---|");
}

/// Prints remuda's figure beside the same measure of `other`, which is `None` if that program is
/// not installed.
pub fn compared(measure: &str, unit: &str, ours: f64, other: &str, theirs: Option<f64>) {
    let figure = |value| Figure { value, unit };
    match theirs {
        Some(theirs) => {
            let ratio = Figure { value: ours / theirs, unit: "" };
            println!("| {measure} | {} | {other}: {} | {ratio} |", figure(ours), figure(theirs));
        }
        None => println!("| {measure} | {} | {other}: not installed | |", figure(ours)),
    }
}

/// Prints a figure that has nothing to be compared with.
pub fn alone(measure: &str, unit: &str, value: f64) {
    println!("| {measure} | {} | | |", Figure { value, unit });
}
