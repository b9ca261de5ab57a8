//! Wording that several parts of the scheduler share.

use std::fmt::Display;

const MAX_LISTED: usize = 20;

/// Joins items with commas for a message. A long list is cut short.
pub(crate) fn listed(items: Vec<impl Display>) -> String {
    let shown: Vec<String> = items.iter().take(MAX_LISTED).map(ToString::to_string).collect();
    let first = shown.join(", ");
    match items.len().saturating_sub(MAX_LISTED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
