//! Counts and lists as people read them.

use std::fmt;

/// A count with its noun: `1 GPU`, `2 GPUs`.
pub fn counted(count: impl fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// The value, or a dash for a missing one.
pub fn or_dash(value: Option<impl fmt::Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn percent(value: Option<u32>) -> String {
    or_dash(value.map(|percent| format!("{percent}%")))
}

/// The values with `separator` between them, or a dash if there are none.
pub fn joined(values: impl IntoIterator<Item = impl fmt::Display>, separator: &str) -> String {
    let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    or_dash((!values.is_empty()).then(|| values.join(separator)))
}
