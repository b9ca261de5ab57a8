//! Usage as rows of text, for a screen or a spreadsheet.

use std::io;

use crate::api::shares::{Usage, UsageBy, UsageOwner};

const HOUR_COLUMNS: [&str; 5] =
    ["gpu_hours", "measured_gpu_hours", "used_gpu_hours", "preempted_gpu_hours", "cpu_hours"];
const CSV_DECIMALS: usize = 4;

/// The columns that say what a row belongs to.
fn key_columns(by: UsageBy) -> &'static [&'static str] {
    match by {
        UsageBy::Job => &["job", "booking", "name", "user", "class"],
        UsageBy::User => &["user"],
        UsageBy::Class => &["class"],
    }
}

/// The names of the columns.
pub fn header(by: UsageBy) -> impl Iterator<Item = &'static str> {
    key_columns(by).iter().copied().chain(HOUR_COLUMNS)
}

/// The cells of one row. `escape` is applied to the names of the job, the user and the class, and
/// the hours are rounded to `decimals` places. `unknown` stands for hours that were not measured.
pub fn cells(
    by: UsageBy,
    usage: &Usage,
    escape: fn(String) -> String,
    decimals: usize,
    unknown: &str,
) -> Vec<String> {
    let UsageOwner { job, booking, name, user, class } = &usage.consumer;
    let job = job.map(|id| id.to_string()).unwrap_or_default();
    let booking = booking.map(|id| id.to_string()).unwrap_or_default();
    let name = name.clone().map(escape).unwrap_or_default();
    let user = user.as_ref().map(|user| escape(user.to_string())).unwrap_or_default();
    let class = class.as_ref().map(|class| escape(class.to_string())).unwrap_or_default();
    let mut cells = match by {
        UsageBy::Job => vec![job, booking, name, user, class],
        UsageBy::User => vec![user],
        UsageBy::Class => vec![class],
    };

    let hours = |hours: f64| format!("{hours:.decimals$}");
    // GPUs that were never measured get no number, because 0 would say that they were idle.
    let used_gpu_hours = if usage.measured_gpu_hours == 0.0 {
        unknown.to_owned()
    } else {
        hours(usage.used_gpu_hours)
    };
    cells.extend([
        hours(usage.gpu_hours),
        hours(usage.measured_gpu_hours),
        used_gpu_hours,
        hours(usage.preempted_gpu_hours),
        hours(usage.cpu_hours),
    ]);
    cells
}

/// The whole table as CSV, safe to open in a spreadsheet.
pub fn csv(by: UsageBy, rows: &[Usage]) -> io::Result<Vec<u8>> {
    // Text is always quoted. Otherwise a spreadsheet that splits at semicolons would start a new
    // cell inside a name.
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    writer.write_record(header(by))?;
    for usage in rows {
        writer.write_record(cells(by, usage, escape_for_spreadsheet, CSV_DECIMALS, ""))?;
    }
    writer.into_inner().map_err(csv::IntoInnerError::into_error)
}

/// Puts an apostrophe before a name that a spreadsheet would not treat as text. A spreadsheet would
/// run a name that starts like a formula, and would turn `007` or `mar-1` into a number or a date.
fn escape_for_spreadsheet(name: String) -> String {
    let leading_letters =
        name.chars().take_while(|c| c.is_alphabetic()).collect::<String>().to_lowercase();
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
    let is_date = leading_letters.len() >= 3
        && name.contains(char::is_numeric)
        && months.iter().any(|month| month.starts_with(&leading_letters));
    let is_boolean = ["true", "false"].contains(&name.to_lowercase().as_str());
    let starts_with_non_letter = leading_letters.is_empty() && !name.is_empty();
    if starts_with_non_letter || is_date || is_boolean { format!("'{name}") } else { name }
}
