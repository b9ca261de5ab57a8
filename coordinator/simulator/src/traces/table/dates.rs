//! Dates as logs and spreadsheets write them. This file lists the formats, and `jiff` parses them.

use jiff::{
    Timestamp,
    civil::{Date, Time},
    fmt::strtime::BrokenDownTime,
    tz::Offset,
};

/// Formats in which the day cannot be mistaken for the month. `%bt` matches `Sept`.
const CLEAR_FORMATS: [&str; 18] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d %b %Y",
    "%d %bt %Y",
    "%d. %B %Y",
    "%d. %b %Y",
    "%d-%B-%Y",
    "%d-%b-%Y",
    "%d-%bt-%Y",
    "%d/%b/%Y",
    "%Y-%b-%d",
    "%B %d, %Y",
    "%b %d, %Y",
    "%B %d %Y",
    "%b %d %Y",
];
const WEEKDAY_FORMATS: [&str; 2] = ["%A", "%a"];
/// Longer formats come first, because the first one that matches the start of the text is taken.
const TIME_FORMATS: [&str; 5] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", "%H.%M.%S"];
const OFFSET_FORMATS: [&str; 3] = ["%:z", "%z", "%:::z"];
/// A smaller year has been written with two digits, and could be the day instead.
const MIN_YEAR: i16 = 1000;

/// How to read a date like `01/02/2020`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum DateOrder {
    DayFirst,
    MonthFirst,
}

impl DateOrder {
    fn formats(self) -> [&'static str; 2] {
        match self {
            Self::DayFirst => ["%d/%m/%Y", "%d-%m-%Y"],
            Self::MonthFirst => ["%m/%d/%Y", "%m-%d-%Y"],
        }
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum DateError {
    /// The text is something else, such as a number of seconds.
    NotWrittenAsDate,
    /// The text is written as a date, but there is no such day or time.
    Invalid,
    UnclearOrder,
}

/// Reads a date with an optional time, which is in UTC unless it has an offset.
/// `order` is called only for a date like `01/02/2020`.
pub(super) fn parse(
    text: &str,
    order: impl FnOnce() -> Option<DateOrder>,
) -> Result<Timestamp, DateError> {
    if text.parse::<f64>().is_ok() {
        return Err(DateError::NotWrittenAsDate);
    }
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(time);
    }
    // Spreadsheets put a narrow no-break space before AM and PM.
    let text = text.replace(char::is_whitespace, " ");
    let text = match parse_start(&WEEKDAY_FORMATS, &text) {
        Some((_, rest)) => rest.trim_start_matches([',', ' ']),
        None => &text,
    };
    let (date, rest) = if let Some(found) = parse_date(&CLEAR_FORMATS, text) {
        found
    } else if possible_orders(text).next().is_some() {
        let order = order().ok_or(DateError::UnclearOrder)?;
        parse_date(&order.formats(), text).ok_or(DateError::Invalid)?
    } else if has_short_year(text) {
        return Err(DateError::UnclearOrder);
    } else if starts_like_a_date(text) {
        return Err(DateError::Invalid);
    } else {
        return Err(DateError::NotWrittenAsDate);
    };
    add_time(date, rest).ok_or(DateError::Invalid)
}

pub(super) fn is_date(text: &str) -> bool {
    parse(text, || None) != Err(DateError::NotWrittenAsDate)
}

/// The order of a date like `13/02/2020`, which can be read only one way.
pub(super) fn only_possible_order(text: &str) -> Option<DateOrder> {
    let mut orders = possible_orders(text);
    match (orders.next(), orders.next()) {
        (Some(order), None) => Some(order),
        _ => None,
    }
}

fn possible_orders(text: &str) -> impl Iterator<Item = DateOrder> {
    [DateOrder::DayFirst, DateOrder::MonthFirst]
        .into_iter()
        .filter(|order| parse_date(&order.formats(), text).is_some())
}

/// Whether the text would be a date if its year had four digits.
fn has_short_year(text: &str) -> bool {
    let with_order = [DateOrder::DayFirst.formats(), DateOrder::MonthFirst.formats()].concat();
    CLEAR_FORMATS.iter().chain(&with_order).any(|format| {
        parse_start(&[format], text).is_some_and(|(fields, rest)| {
            fields.year() < Some(MIN_YEAR) && !rest.starts_with(|c: char| c.is_ascii_digit())
        })
    })
}

/// Tells an impossible date like `31.02.2020` from a number like `31.002.020`.
fn starts_like_a_date(text: &str) -> bool {
    let fields: Vec<&str> = text.splitn(3, ['-', '/', '.']).collect();
    let is_number = |field: &str| field.parse::<u16>().is_ok();
    matches!(fields[..], [first, middle, _] if is_number(first) && is_number(middle) && middle.len() <= 2)
}

/// Parses the start of the text in the first format that fits, and returns the rest of the text.
fn parse_start<'t>(formats: &[&str], text: &'t str) -> Option<(BrokenDownTime, &'t str)> {
    formats.iter().find_map(|format| {
        let (fields, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
        Some((fields, text.get(length..)?))
    })
}

fn parse_date<'t>(formats: &[&str], text: &'t str) -> Option<(Date, &'t str)> {
    formats.iter().find_map(|format| {
        let (fields, rest) = parse_start(&[format], text)?;
        let date = fields.to_date().ok()?;
        (date.year() >= MIN_YEAR).then_some((date, rest))
    })
}

/// `text` is what follows the date: optionally a time, an offset, and a zone's name.
/// The name is ignored, since abbreviations such as `IST` stand for several zones.
fn add_time(date: Date, text: &str) -> Option<Timestamp> {
    let text = text.trim_start_matches([' ', ',', ':', '_', 'T']).trim_start_matches("at ");
    let (time, text) = match parse_start(&TIME_FORMATS, text) {
        Some((fields, rest)) => (fields.to_time().ok()?, rest.trim_start()),
        None => (Time::midnight(), text),
    };
    let (offset, zone_name) = match parse_start(&OFFSET_FORMATS, text) {
        Some((fields, rest)) => (fields.offset()?, rest.trim_start()),
        None => (Offset::UTC, text),
    };
    if !zone_name.chars().all(char::is_alphabetic) {
        return None;
    }
    offset.to_timestamp(date.to_datetime(time)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_time() {
        let expected: Timestamp = "2020-09-03T13:05:00Z".parse().unwrap();
        for text in [
            "2020-09-03 13:05",
            "2020-09-03T13:05:00",
            "2020-09-03 13:05:00.000 UTC",
            "2020-09-03 15:05:00 +0200",
            "2020-09-03 08:05:00 -05:00",
            "2020-09-03 15:05:00 +02",
            "2020/9/3 13:05:00",
            "3.9.2020 13.05.00",
            "03/09/2020 13:05",
            "03-09-2020, 1:05:00 pm",
            "3 Sep 2020 13:05",
            "3 Sept 2020 13:05",
            "03-SEP-2020 1:05\u{202f}PM",
            "Thu, 03 Sep 2020 13:05:00 GMT",
            "Thursday, September 3, 2020 at 1:05 PM",
        ] {
            assert_eq!(parse(text, || Some(DateOrder::DayFirst)), Ok(expected), "{text}");
        }
        let midnight = parse("9/3/2020 12:00 AM", || Some(DateOrder::MonthFirst));
        assert_eq!(midnight, parse("2020-09-03", || None));
    }

    #[test]
    fn other_text_is_refused_with_its_cause() {
        for (text, error) in [
            ("13219049", DateError::NotWrittenAsDate),
            ("1.012.010", DateError::NotWrittenAsDate),
            ("n/a", DateError::NotWrittenAsDate),
            ("31.02.2020", DateError::Invalid),
            ("2020-09-03 25:00", DateError::Invalid),
            ("01/02/2020", DateError::UnclearOrder),
            ("13/09/20 13:00", DateError::UnclearOrder),
            ("13-Sep-20", DateError::UnclearOrder),
        ] {
            assert_eq!(parse(text, || None), Err(error), "{text}");
        }
    }

    #[test]
    fn only_a_day_above_twelve_shows_the_order() {
        assert_eq!(only_possible_order("13/09/2020 09:00"), Some(DateOrder::DayFirst));
        assert_eq!(only_possible_order("9/13/2020"), Some(DateOrder::MonthFirst));
        assert_eq!(only_possible_order("9/12/2020"), None);
    }
}
