//! Slurm's ways of writing a moment, as for `sbatch --begin` and `sacct --starttime`.

use jiff::{
    ZonedDateTime,
    civil::{Date, Time},
};
use remuda_common::base::{
    error::{UserError, quoted},
    time::{TimeZone, Timestamp},
    units::Seconds,
};

/// Which way a time with no date, or a date with no year, is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Past,
    Future,
}

const UNITS: [(&str, u64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
const NAMED_HOURS: [(&str, i8); 5] =
    [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

/// Reads what follows `now`: nothing, or `{+|-}COUNT[UNIT]`.
fn relative_to(now: Timestamp, text: &str) -> Option<Timestamp> {
    let Some((sign, rest)) = text.split_at_checked(1) else {
        return text.is_empty().then_some(now);
    };
    let (count, unit) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    let (_, size) = UNITS.iter().find(|(name, _)| name.starts_with(unit))?;
    let offset = Seconds(u64::from(count.parse::<u32>().ok()?) * size);
    match sign {
        "+" => Some(now + offset),
        "-" => Some(now - offset),
        _ => None,
    }
}

fn numbers(text: &str, separators: &[char]) -> Option<Vec<i16>> {
    text.split(separators).map(|number| number.parse().ok()).collect()
}

/// Reads `HH:MM[:SS][am|pm]`, or the name of an hour.
fn time_of_day(text: &str) -> Option<Time> {
    if let Some((_, hour)) = NAMED_HOURS.iter().find(|(name, _)| *name == text) {
        return Time::new(*hour, 0, 0, 0).ok();
    }
    let clock = text.trim_end_matches(['a', 'p', 'm']);
    let (hour, minute, second) = match numbers(clock, &[':'])?[..] {
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = match &text[clock.len()..] {
        "" => hour,
        "am" if hour <= 12 => hour % 12,
        "pm" if hour <= 12 => hour % 12 + 12,
        _ => return None,
    };
    Time::new(hour.try_into().ok()?, minute.try_into().ok()?, second.try_into().ok()?, 0).ok()
}

/// Reads `YYYY-MM-DD`, `MM/DD[/YY]`, `MM.DD[.YY]`, `MMDD[YY]`, `today` or `tomorrow`.
fn date(text: &str, today: Date, direction: Direction) -> Option<Date> {
    let parts = match text {
        "today" => return Some(today),
        "tomorrow" => return today.tomorrow().ok(),
        _ if text.contains(['-', '/', '.']) => numbers(text, &['-', '/', '.'])?,
        _ if [4, 6].contains(&text.len()) => {
            let pair = |start| text.get(start..start + 2)?.parse().ok();
            (0..text.len()).step_by(2).map(pair).collect::<Option<_>>()?
        }
        _ => return None,
    };
    let on = |year, month: i16, day: i16| {
        Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
    };
    match parts[..] {
        [year, month, day] if year >= 1000 => on(year, month, day),
        _ if text.contains('-') => None,
        [month, day, year @ 0..100] => on(2000 + year, month, day),
        [month, day] => match (on(today.year(), month, day)?, direction) {
            (date, Direction::Future) if date < today => on(today.year() + 1, month, day),
            (date, Direction::Past) if date > today => on(today.year() - 1, month, day),
            (date, _) => Some(date),
        },
        _ => None,
    }
}

fn absolute(text: &str, now: &ZonedDateTime, direction: Direction) -> Option<ZonedDateTime> {
    let today = now.date();
    let moment = if let Some(time) = time_of_day(text) {
        let is_over = direction == Direction::Future && time < now.time();
        if is_over { today.tomorrow().ok()? } else { today }.to_datetime(time)
    } else if let Some(day) = date(text, today, direction) {
        day.to_datetime(Time::midnight())
    } else {
        let (day, time) = text.split_once(' ').or(text.split_once('t')).or(text.rsplit_once('-'))?;
        date(day, today, direction)?.to_datetime(time_of_day(time)?)
    };
    moment.to_zoned_datetime(now.time_zone().clone()).ok()
}

/// Reads a moment. A date and a time of day are in `zone`.
pub fn moment(
    text: &str,
    now: Timestamp,
    zone: &TimeZone,
    direction: Direction,
) -> Result<Timestamp, UserError> {
    let plain = text.trim().to_lowercase().replace(" am", "am").replace(" pm", "pm");
    let read = || match plain.strip_prefix("now") {
        Some(offset) => relative_to(now, offset),
        None => {
            let now = jiff::Timestamp::from_millisecond(now.millis())
                .ok()?
                .to_zoned_datetime(zone.clone());
            Some(Timestamp::from_millis(
                absolute(&plain, &now, direction)?.timestamp().as_millisecond(),
            ))
        }
    };
    read().ok_or_else(|| {
        UserError::new(format!("{} is not one of Slurm's dates or times", quoted(text)))
            .hint("write `YYYY-MM-DD[THH:MM[:SS]]`, `HH:MM`, or `now+2hours`")
    })
}

#[cfg(test)]
mod tests {
    use super::{Direction::*, *};

    #[test]
    fn each_form_of_a_moment_has_its_meaning_in_slurm() {
        let now = "2027-03-10T14:00:00Z".parse().unwrap();
        let read = |text, direction| moment(text, now, &TimeZone::UTC, direction);
        for (text, direction, expected) in [
            ("now", Past, "2027-03-10T14:00:00Z"),
            ("now+90", Future, "2027-03-10T14:01:30Z"),
            ("NOW-2hour", Past, "2027-03-10T12:00:00Z"),
            ("9:30", Future, "2027-03-11T09:30:00Z"),
            ("9:30", Past, "2027-03-10T09:30:00Z"),
            ("4:05:06 PM", Future, "2027-03-10T16:05:06Z"),
            ("teatime", Future, "2027-03-10T16:00:00Z"),
            ("tomorrow", Future, "2027-03-11T00:00:00Z"),
            ("1970-01-01-00:00:01", Past, "1970-01-01T00:00:01Z"),
            ("2027-05-01T08:00", Future, "2027-05-01T08:00:00Z"),
            ("0201", Future, "2028-02-01T00:00:00Z"),
            ("12/24", Past, "2026-12-24T00:00:00Z"),
            ("02/01/27-10:00", Past, "2027-02-01T10:00:00Z"),
        ] {
            assert_eq!(format!("{:#}", read(text, direction).unwrap()), expected, "{text}");
        }
        for text in ["", "soon", "now+", "now+1year", "25:00", "2027-02-30", "13:00pm", "é2é"] {
            assert!(read(text, Future).is_err(), "{text}");
        }
    }
}
