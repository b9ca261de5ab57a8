//! Slurm's ways of writing times, sizes and lists.

use std::{env, fmt::Display, sync::LazyLock};

use jiff::{ZonedDateTime, fmt::strtime};
use remuda_common::{
    api::slurm::Size,
    base::{
        text::joined,
        time::{TimeZone, Timestamp},
        units::{Bytes, Cpus, Seconds},
    },
    job::array::Array,
};
use remuda_wire::hostlist;

const STANDARD_TIME: &str = "%Y-%m-%dT%H:%M:%S";
pub const UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];
/// Slurm writes indexes with a step only if there are more than this many, all at that step.
const MAX_LISTED_STEPS: u32 = 10;

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
static TIME_FORMAT: LazyLock<String> =
    LazyLock::new(|| env::var("SLURM_TIME_FORMAT").unwrap_or_default());

pub fn local(time: Timestamp) -> ZonedDateTime {
    let time = jiff::Timestamp::from_millisecond(time.millis()).unwrap_or(jiff::Timestamp::MAX);
    time.to_zoned_datetime(ZONE.clone())
}

/// The format that `SLURM_TIME_FORMAT=relative` gives a moment.
fn relative_format(time: &ZonedDateTime) -> &'static str {
    match (time.date() - ZonedDateTime::now().date()).get_days() {
        -1 => "Ystday %H:%M",
        0 => "%H:%M:%S",
        1 => "Tomorr %H:%M",
        2..=6 => "%a %H:%M",
        -365..=365 => "%-d %b %H:%M",
        _ => "%-d %b %Y",
    }
}

/// A moment in the local zone, as `SLURM_TIME_FORMAT` asks.
pub fn moment(time: Timestamp) -> String {
    let time = local(time);
    let format = match TIME_FORMAT.as_str() {
        "relative" => relative_format(&time),
        format if format.contains('%') => format,
        _ => STANDARD_TIME,
    };
    strtime::format(format, &time).unwrap_or_else(|_| time.strftime(STANDARD_TIME).to_string())
}

/// The line that `--long` prints above its table.
pub fn date_line(time: Timestamp) -> String {
    local(time).strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// `[D-]HH:MM:SS`.
pub fn duration(Seconds(total): Seconds) -> String {
    let clock = format!("{:02}:{:02}:{:02}", total / 3600 % 24, total / 60 % 60, total % 60);
    match total / 86_400 {
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}

/// `[[D-]H:]M:SS`, as `squeue` and `sinfo` write it.
pub fn short_duration(Seconds(total): Seconds) -> String {
    match total {
        0..3600 => format!("{}:{:02}", total / 60, total % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", total / 3600, total / 60 % 60, total % 60),
        _ => duration(Seconds(total)),
    }
}

/// The unit in which sizes are written.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// The largest in which the size is a whole number, or a half.
    #[default]
    Fitting,
    /// A position in [`UNITS`].
    Fixed(usize),
}

impl Unit {
    pub const MEBIBYTES: Self = Self::Fixed(1);
}

pub fn mebibytes(size: Bytes) -> u64 {
    size.0 >> 20
}

pub fn size(size: Bytes, unit: Unit) -> String {
    let kibibytes = size.0 >> 10;
    let size_of = |position: usize| 1u64 << (10 * position);
    let position = match unit {
        _ if kibibytes == 0 => return "0".to_owned(),
        Unit::Fixed(position) => position,
        Unit::Fitting => {
            let fits = |position: &usize| {
                kibibytes >= size_of(*position) && kibibytes.is_multiple_of(size_of(*position) / 2)
            };
            (1..UNITS.len()).take_while(fits).last().unwrap_or(0)
        }
    };
    let letter = UNITS[position];
    if kibibytes.is_multiple_of(size_of(position)) {
        return format!("{}{letter}", kibibytes / size_of(position));
    }
    format!("{:.2}{letter}", kibibytes as f64 / size_of(position) as f64)
}

/// Slurm has only whole CPUs.
pub fn cpus(cpus: Cpus) -> u64 {
    cpus.0.div_ceil(1000)
}

/// The parts of a list of trackable resources, such as `cpu=2`, in the order of `squeue`.
pub fn resources(amounts: Size, unit: Unit) -> Vec<String> {
    let mut parts = vec![format!("cpu={}", cpus(amounts.cpus))];
    if !amounts.memory.is_zero() {
        parts.push(format!("mem={}", size(amounts.memory, unit)));
    }
    parts.push(format!("node={}", amounts.nodes));
    if amounts.gpus.0 > 0 {
        parts.push(format!("gres/gpu={}", amounts.gpus.0.div_ceil(1000)));
    }
    parts
}

/// Sorts names as Slurm does, with `gpu9` before `gpu10`.
pub fn sort_hosts(names: &mut [&str]) {
    names.sort_by_key(|name| {
        let (prefix, number) = hostlist::split_number(name);
        (prefix, number.len(), number)
    });
}

/// A sorted list of nodes, such as `gpu[1-3]`.
pub fn host_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    sort_hosts(&mut names);
    names.dedup();
    hostlist::compress(names)
}

/// An array's indexes. Clients read ranges and commas, but few read steps.
pub fn indexes(array: &Array) -> String {
    let written = array.to_string();
    if !written.contains(':') || (!written.contains(',') && array.count() > MAX_LISTED_STEPS) {
        return written;
    }
    let indexes: Vec<_> = array.indexes_from(0).collect();
    let ranges = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => joined(run, ""),
    });
    let limit = array.limit.map(|limit| format!("%{limit}")).unwrap_or_default();
    joined(ranges, ",") + &limit
}

/// A value, or Slurm's word for its absence.
pub fn or(value: Option<impl Display>, absent: &str) -> String {
    value.map_or_else(|| absent.to_owned(), |value| value.to_string())
}

/// A text, or `(null)` if that is empty.
pub fn or_null(text: String) -> String {
    if text.is_empty() { "(null)".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_the_largest_unit_that_keeps_it_exact() {
        let written =
            [2048, 2000, 1536, 500, 0].map(|count| size(Bytes::mib(count), Unit::Fitting));
        assert_eq!(written, ["2G", "2000M", "1.50G", "500M", "0"]);
        assert_eq!(size(Bytes::mib(500), Unit::Fixed(2)), "0.49G");
    }

    #[test]
    fn indexes_have_a_step_only_if_there_are_many() {
        let written = ["2-4:2,5%3", "0-100:2", "7"].map(|text| indexes(&text.parse().unwrap()));
        assert_eq!(written, ["2,4-5%3", "0-100:2", "7"]);
    }
}
