//! Usage as rows of text, for a screen or a spreadsheet.

use std::{io, ops::Range};

use crate::api::shares::{Consumer, Usage, UsageBy};

const NAMES: [&str; 5] = ["job", "booking", "name", "user", "class"];
const HOURS: [&str; 5] =
    ["gpu_hours", "measured_gpu_hours", "used_gpu_hours", "preempted_gpu_hours", "cpu_hours"];

fn names_of(by: UsageBy) -> Range<usize> {
    match by {
        UsageBy::Job => 0..5,
        UsageBy::User => 3..4,
        UsageBy::Class => 4..5,
    }
}

pub fn header(by: UsageBy) -> impl Iterator<Item = &'static str> {
    NAMES[names_of(by)].iter().copied().chain(HOURS)
}

pub fn cells(
    by: UsageBy,
    usage: &Usage,
    guard: fn(String) -> String,
    decimals: usize,
) -> Vec<String> {
    let Consumer { job, booking, name, user, class } = usage.consumer.clone();
    let texts = [name, user.map(|user| user.to_string()), class.map(|class| class.to_string())]
        .map(|text| text.map(guard));
    let all: Vec<_> = [job.map(|id| id.to_string()), booking.map(|id| id.to_string())]
        .into_iter()
        .chain(texts)
        .collect();
    let mut hours = [
        usage.gpu_hours,
        usage.measured_gpu_hours,
        usage.used_gpu_hours,
        usage.preempted_gpu_hours,
        usage.cpu_hours,
    ]
    .map(|hours| format!("{hours:.decimals$}"));
    // What was never measured must not read as idle.
    if usage.measured_gpu_hours == 0.0 {
        hours[2].clear();
    }
    all[names_of(by)].iter().cloned().map(Option::unwrap_or_default).chain(hours).collect()
}

pub fn csv(by: UsageBy, rows: &[Usage]) -> io::Result<Vec<u8>> {
    // With no quotes, a spreadsheet that splits at semicolons would find a new cell inside a name.
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    writer.write_record(header(by))?;
    rows.iter().try_for_each(|usage| writer.write_record(cells(by, usage, as_text, 4)))?;
    writer.into_inner().map_err(csv::IntoInnerError::into_error)
}

/// A spreadsheet would run what starts like a formula, and turn `007` or `mar-1` into a number or a date.
fn as_text(name: String) -> String {
    let letters = name.chars().take_while(|c| c.is_alphabetic()).collect::<String>().to_lowercase();
    let months = [
        "january",
        "february",
        "march",
        "april",
        "may",
        "june",
        "july",
        "august",
        "september",
        "october",
        "november",
        "december",
    ];
    let is_date = letters.len() >= 3
        && name.contains(char::is_numeric)
        && months.iter().any(|month| month.starts_with(&letters));
    let is_truth = ["true", "false"].contains(&name.to_lowercase().as_str());
    if (letters.is_empty() && !name.is_empty()) || is_date || is_truth {
        format!("'{name}")
    } else {
        name
    }
}
