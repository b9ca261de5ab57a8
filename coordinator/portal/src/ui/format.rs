//! Formats numbers, times, messages and URLs for a page.

use std::fmt::Display;

use maud::{Markup, html};
use remuda_common::base::{error::UserError, time::Timestamp, units::Seconds};

/// The ordinary words that remuda's messages start with. Any other first word may be a name, such
/// as a node's, and must keep its case.
const CAPITALISED_WORDS: &str = "a add an ask cannot check choose close did give it its job leave \
    line no nothing only paste put remove run set that the there this too try use wait write you your";

/// A URL with this path and query.
pub fn url(path: &str, query: &[(&str, &str)]) -> String {
    // Pairs of strings always encode.
    let query = serde_urlencoded::to_string(query).unwrap_or_default();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

/// Gives one of remuda's messages a capital letter and a full stop.
pub fn sentence(message: &str) -> String {
    let first_word = message.split(' ').next().unwrap_or_default();
    let mut text = message.trim_end_matches('.').to_owned() + ".";
    if CAPITALISED_WORDS.split(' ').any(|word| word == first_word) {
        text[..1].make_ascii_uppercase();
    }
    text
}

/// Renders text, with whatever is between backticks as code.
pub fn prose(text: &str) -> Markup {
    let backticks_are_paired = text.matches('`').count().is_multiple_of(2);
    if !backticks_are_paired {
        return html! { (text) };
    }
    html! {
        @for (position, part) in text.split('`').enumerate() {
            @if position % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// Renders an error's message and its hint as sentences.
pub fn error(error: &UserError) -> Markup {
    html! {
        (prose(&sentence(&error.message)))
        @if let Some(hint) = &error.hint { " " (prose(&sentence(hint))) }
    }
}

/// A whole number with commas, such as `12,345`.
pub fn count(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// A number with two decimals below 1, one decimal below 100, and none from there on.
pub fn amount(number: f64) -> String {
    if number < 100.0 {
        let scale = if number < 1.0 { 100.0 } else { 10.0 };
        let rounded = (number * scale).round() / scale;
        // Adding zero turns -0 into 0.
        (rounded + 0.0).to_string()
    } else {
        count(number.round() as u64)
    }
}

/// A duration in at most two units, such as `1h2m`.
pub fn roughly(Seconds(seconds): Seconds) -> String {
    let unit = match seconds {
        0..60 => 1,
        60..86_400 => 60,
        _ => 3600,
    };
    Seconds(seconds / unit * unit).to_string()
}

/// A time as `5m ago` or `in 2h10m`.
pub fn relative(at: Timestamp, now: Timestamp) -> Markup {
    let past = Seconds::from(now.since(at));
    let ahead = Seconds::from(at.since(now));
    html! {
        time datetime=(at) title=(format_args!("{at:#}")) {
            @if ahead.0 > 0 { "in " (roughly(ahead)) }
            @else if past.0 < 60 { "just now" }
            @else { (roughly(past)) " ago" }
        }
    }
}

/// A date and time, which `portal.js` rewrites in the browser's time zone.
pub fn clock(at: Timestamp) -> Markup {
    html! { time.clock datetime=(at) { (format_args!("{at:#}")) } }
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "–".to_owned(), |value| value.to_string())
}

#[test]
fn numbers_and_messages_are_formatted_for_reading() {
    assert_eq!([0, 999, 1000, 1_020_003].map(count), ["0", "999", "1,000", "1,020,003"]);
    assert_eq!([-0.0, 0.26, 99.94, 1234.5].map(amount), ["0", "0.26", "99.9", "1,235"]);
    assert_eq!([59, 3725, 90_061].map(Seconds).map(roughly), ["59s", "1h2m", "1d1h"]);
    assert_eq!(["the end", "gpu1 is lost", ""].map(sentence), ["The end.", "gpu1 is lost.", "."]);
    assert_eq!(prose("`<b>` <i>").0, "<code>&lt;b&gt;</code> &lt;i&gt;");
}
