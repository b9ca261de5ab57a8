//! Sizes, CPU amounts and durations: integers inside, and read as people type them.

use std::{
    fmt,
    ops::{Add, AddAssign, Sub, SubAssign},
    str::FromStr,
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

use crate::base::error::{UserError, quoted};

/// Defines an unsigned amount whose arithmetic saturates.
macro_rules! amount {
    ($(#[$extra:meta])* $name:ident) => {
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
        $(#[$extra])*
        pub struct $name(pub u64);

        impl $name {
            /// `part / whole` of this amount, rounded down.
            #[must_use]
            pub fn share(self, part: u64, whole: u64) -> Self {
                let exact = u128::from(self.0) * u128::from(part) / u128::from(whole.max(1));
                Self(exact.try_into().unwrap_or(u64::MAX))
            }
        }

        impl std::iter::Sum for $name {
            fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
                Self(amounts.fold(0, |sum, amount| sum.saturating_add(amount.0)))
            }
        }

        impl Add for $name {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        /// Subtraction stops at zero, because a node may shrink below what it has already granted.
        impl Sub for $name {
            type Output = Self;

            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl SubAssign for $name {
            fn sub_assign(&mut self, other: Self) {
                *self = *self - other;
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                self.0 = self.0.saturating_add(other.0);
            }
        }
    };
}

amount!(
    /// A number of bytes.
    #[derive(Serialize, Deserialize)]
    Bytes
);
amount!(
    /// A number of seconds.
    #[derive(Serialize, Deserialize)]
    Seconds
);

/// An amount that is counted in thousandths, and is a plain number in JSON and on screen.
macro_rules! thousandths {
    ($(#[$doc:meta])* $name:ident) => {
        amount!($(#[$doc])* #[schema(value_type = f64)] $name);

        impl $name {
            pub const fn whole(count: u64) -> Self {
                Self(count.saturating_mul(1000))
            }

            pub fn from_count(count: f64) -> Self {
                Self((count * 1000.0).round() as u64)
            }

            pub fn count(self) -> f64 {
                self.0 as f64 / 1000.0
            }

            pub fn is_whole(self) -> bool {
                self.0.is_multiple_of(1000)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.count().fmt(f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if self.is_whole() {
                    serializer.serialize_u64(self.0 / 1000)
                } else {
                    serializer.serialize_f64(self.count())
                }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match f64::deserialize(deserializer)? {
                    count if count == 0.0 || count >= 0.0005 => Ok(Self::from_count(count)),
                    _ => Err(de::Error::custom("expected 0, or at least 0.001")),
                }
            }
        }
    };
}

thousandths!(
    /// A number of CPUs, to a thousandth.
    Cpus
);
thousandths!(
    /// A number of GPUs, to a thousandth.
    Gpus
);

impl Gpus {
    /// The amount for a task that asks for `count` GPUs. A fraction is rounded down, so that six
    /// tasks of 0.1667 share one GPU.
    pub fn of_request(count: f64) -> Self {
        Self((count * 1000.0 + 1e-6) as u64)
    }
}

/// Splits `1.5 GiB` into the number and the rest.
fn leading_number(text: &str) -> Result<(f64, &str), UserError> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (digits, rest) = text.split_at(end);
    if text.starts_with(['-', '−']) {
        return Err(UserError::new(format!("{} is negative", quoted(text)))
            .hint("give an amount above zero"));
    }
    if rest.starts_with(',') && rest[1..].starts_with(|c: char| c.is_ascii_digit()) {
        return Err(UserError::new(format!("the comma in {} is ambiguous", quoted(text)))
            .hint("write decimals with a point, and thousands with no separator"));
    }
    match digits.parse() {
        Ok(number) => Ok((number, rest.trim_start())),
        Err(_) => Err(UserError::new(format!("{} does not start with a number", quoted(text)))),
    }
}

/// Reads a number that has no unit, such as `2` or `2.0`.
pub fn plain_number(text: &str) -> Result<f64, UserError> {
    match leading_number(text.trim())? {
        (number, "") => Ok(number),
        _ => Err(UserError::new(format!("{} is not a number", quoted(text)))),
    }
}

/// Reads any usual spelling of true or false.
pub fn yes_or_no(text: &str) -> Result<bool, UserError> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(UserError::new(format!("{} is neither true nor false", quoted(text)))),
    }
}

/// Adds a hint, unless the error has a more particular one.
fn or_hint(error: UserError, hint: &str) -> UserError {
    if error.hint.is_some() { error } else { error.hint(hint) }
}

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

impl Bytes {
    pub const fn is_zero(&self) -> bool {
        self.0 == 0
    }

    pub const fn kib(count: u64) -> Self {
        Self(count << 10)
    }

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    /// The size of this many bytes in memory.
    pub const fn of(length: usize) -> Self {
        Self(length as u64)
    }

    /// The size as a length in memory.
    pub fn length(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }

    /// Writes the size in the largest unit that needs no rounding.
    pub fn exactly(self) -> String {
        let power = (self.0.trailing_zeros() as usize / 10).min(SIZE_UNITS.len() - 1);
        format!("{}{}", self.0 >> (10 * power), SIZE_UNITS[power])
    }
}

impl FromStr for Bytes {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        const HINT: &str = "write a size such as `512M` or `16G`";
        let text = text.trim();
        let (number, unit) = leading_number(text).map_err(|error| or_hint(error, HINT))?;
        let unit = unit.to_ascii_lowercase();
        let power = match unit.as_str() {
            "" => {
                let likely = if number < 1024.0 { 'G' } else { 'M' };
                return Err(UserError::new(format!("the size {} has no unit", quoted(text)))
                    .hint(format!("add one, as in `{number}{likely}`")));
            }
            "b" | "byte" | "bytes" => Some(0),
            _ => ["k", "m", "g", "t", "p"].iter().zip(1..).find_map(|(prefix, power)| {
                matches!(unit.strip_prefix(prefix), Some("" | "b" | "i" | "ib")).then_some(power)
            }),
        };
        let power = power
            .ok_or_else(|| UserError::new(format!("{} is not a size", quoted(text))).hint(HINT))?;
        Ok(Self((number * 1024f64.powi(power)).round() as u64))
    }
}

/// The size is rounded down, so that a size shown as available can be asked for as shown.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(SIZE_UNITS.len() - 1);
        let tenths = self.share(10, 1 << (10 * power)).0;
        write!(f, "{} {}", tenths as f64 / 10.0, SIZE_UNITS[power])
    }
}

impl FromStr for Cpus {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let count = match text.trim().strip_suffix('m') {
            Some(millis) => plain_number(millis).map(|millis| millis / 1000.0),
            None => plain_number(text),
        };
        count
            .map(Self::from_count)
            .map_err(|error| or_hint(error, "write a number such as `4` or `0.5`"))
    }
}

impl Seconds {
    pub const fn minutes(count: u64) -> Self {
        Self(count * 60)
    }

    pub const fn days(count: u64) -> Self {
        Self(count * 86_400)
    }

    pub const fn duration(self) -> Duration {
        Duration::from_secs(self.0)
    }
}

impl From<Duration> for Seconds {
    fn from(duration: Duration) -> Self {
        Self(duration.as_secs())
    }
}

fn seconds_in(unit: &str) -> Option<f64> {
    Some(match unit.to_ascii_lowercase().as_str() {
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        "w" | "week" | "weeks" => 604_800.0,
        _ => return None,
    })
}

/// Clock notation is refused, because `4:00` is minutes to Slurm and hours to most people.
fn clock_notation_error(text: &str) -> UserError {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields: Option<Vec<u32>> =
        [days].into_iter().chain(clock.split(':')).map(|field| field.parse().ok()).collect();
    let span = |fields: &[u32], sizes: &[u64]| {
        Seconds(fields.iter().zip(sizes).map(|(&count, size)| u64::from(count) * size).sum())
    };
    let hint = match fields.as_deref() {
        Some(fields @ [0, _, _]) => {
            format!("write `{}` or `{}`", span(fields, &[0, 3600, 60]), span(fields, &[0, 60, 1]))
        }
        Some(fields) => format!("write `{}`", span(fields, &[86_400, 3600, 60, 1])),
        None => "write a duration such as `90m` or `2d12h`".to_owned(),
    };
    UserError::new(format!("the duration {} has no unit", quoted(text))).hint(hint)
}

impl FromStr for Seconds {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        const HINT: &str = "write a duration such as `45s`, `90m`, `12h` or `2d12h`";
        let text = text.trim();
        let mut rest = text;
        let mut seconds = 0.0;
        loop {
            let (number, after) = leading_number(rest).map_err(|error| or_hint(error, HINT))?;
            if after.starts_with([':', '-']) {
                return Err(clock_notation_error(text));
            }
            if after.is_empty() {
                return Err(UserError::new(format!("the duration {} has no unit", quoted(text)))
                    .hint(format!("add one, as in `{number}s`, `{number}m` or `{number}h`")));
            }
            let end = after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len());
            let size = seconds_in(&after[..end]).ok_or_else(|| {
                UserError::new(format!("{} is not a duration", quoted(text))).hint(HINT)
            })?;
            seconds += number * size;
            rest = after[end..].trim_start_matches([' ', ',']);
            if rest.is_empty() {
                return Ok(Self(seconds.round() as u64));
            }
        }
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut left = self.0;
        for (size, unit) in [(86_400, 'd'), (3600, 'h'), (60, 'm')] {
            if left >= size {
                write!(f, "{}{unit}", left / size)?;
                left %= size;
            }
        }
        if left > 0 || self.0 == 0 { write!(f, "{left}s") } else { Ok(()) }
    }
}

/// Reads an amount in a configuration file, where it is text with its unit. Use it as
/// `deserialize_with = "typed"`.
pub fn typed<'de, D, T, Field>(deserializer: D) -> Result<Field, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = UserError> + Into<Field>,
{
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse::<T>().map(Into::into).map_err(de::Error::custom)
}

/// Reads a number that has no unit and no fraction.
pub fn whole_number(text: &str) -> Result<i64, UserError> {
    match plain_number(text)? {
        number if number.fract() == 0.0 => Ok(number as i64),
        _ => Err(UserError::new(format!("{} is not a whole number", quoted(text)))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in ["16G", "16g", "16GB", "16gb", "16Gi", "16 GiB", " 16\u{a0}GiB ", "16384M"] {
            assert_eq!(text.parse(), Ok(Bytes(17_179_869_184)), "{text}");
        }
        assert_eq!("1.5k".parse(), Ok(Bytes(1536)));
    }

    #[test]
    fn a_bad_size_says_what_is_wrong() {
        for (text, fault) in [
            ("16", "no unit"),
            ("-1G", "negative"),
            ("1,5G", "ambiguous"),
            ("16 gigs", "not a size"),
            ("G", "number"),
            ("1e9", "not a size"),
        ] {
            let error = text.parse::<Bytes>().unwrap_err();
            assert!(error.message.contains(fault), "{text}: {error}");
            assert!(error.hint.is_some(), "{text}");
        }
    }

    #[test]
    fn durations_add_up() {
        for (text, seconds) in [
            ("45s", 45),
            ("90 min", 5400),
            ("1.1h", 3960),
            ("1h30m", 5400),
            ("2 Days, 12 hours", 216_000),
            ("1w", 604_800),
        ] {
            assert_eq!(text.parse(), Ok(Seconds(seconds)), "{text}");
        }
    }

    #[test]
    fn a_duration_needs_a_unit() {
        for (text, hint) in [
            ("24:00:00", "write `1d`"),
            ("4:00", "write `4h` or `4m`"),
            ("2-12", "write `2d12h`"),
            ("86400", "add one, as in `86400s`, `86400m` or `86400h`"),
            ("1h30", "add one, as in `30s`, `30m` or `30h`"),
        ] {
            assert_eq!(text.parse::<Seconds>().unwrap_err().hint.unwrap(), hint);
        }
    }

    #[test]
    fn cpus_are_read_to_a_thousandth() {
        for (text, millis) in [("4", 4000), ("4.0", 4000), ("0.25", 250), ("500m", 500)] {
            assert_eq!(text.parse(), Ok(Cpus(millis)), "{text}");
        }
        assert_eq!(serde_json::to_string(&[Cpus(4000), Cpus(250)]).unwrap(), "[4,0.25]");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_shown_can_be_typed_back(amount in 0..1u64 << 50) {
            prop_assert_eq!(Seconds(amount).to_string().parse(), Ok(Seconds(amount)));
            let shown: Bytes = Bytes(amount).to_string().parse().unwrap();
            prop_assert!(shown.0 <= amount && shown.0 >= amount / 10 * 9);
        }

        #[test]
        fn a_refusal_always_has_a_hint(text in "[-0-9.,: éa-zA-Z]{0,12}") {
            let results = [
                text.parse::<Bytes>().err(), text.parse::<Seconds>().err(), text.parse::<Cpus>().err(),
            ];
            prop_assert!(results.iter().flatten().all(|error| error.hint.is_some()));
        }
    }
}
