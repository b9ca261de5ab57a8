//! Moments in time. Nothing here reads a clock.

use std::{
    fmt,
    ops::{Add, Sub},
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use jiff::civil::DateTime;
pub use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    error::{UserError, quoted},
    units::Seconds,
};

/// A moment, to the millisecond. RFC 3339 in JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String", into = "String")]
#[schema(value_type = String, format = DateTime)]
pub struct Timestamp(i64);

impl Timestamp {
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    /// Reads a moment as people type it: a duration from `now`, or a date and time. A date is in `zone`
    /// unless it has an offset.
    pub fn typed(text: &str, now: Self, zone: &TimeZone) -> Result<Self, UserError> {
        Self::typed_with(text, zone, "from now", |seconds| now + seconds)
    }

    /// Like [`Self::typed`], but a duration counts back from `now`.
    pub fn typed_past(text: &str, now: Self, zone: &TimeZone) -> Result<Self, UserError> {
        Self::typed_with(text, zone, "ago", |seconds| now - seconds)
    }

    fn typed_with(
        text: &str,
        zone: &TimeZone,
        direction: &str,
        from_now: impl Fn(Seconds) -> Self,
    ) -> Result<Self, UserError> {
        let text = text.trim();
        let local = || zone.to_timestamp(text.replace('/', "-").parse::<DateTime>()?);
        if let Ok(moment) = text.parse().or_else(|_| local().map(|at| Self(at.as_millisecond()))) {
            return Ok(moment);
        }
        let seconds = if text.eq_ignore_ascii_case("now") {
            Ok(Seconds(0))
        } else {
            text.trim_start_matches('+').parse()
        };
        seconds.map(from_now).map_err(|_| {
            UserError::new(format!("{} is neither a time nor a duration", quoted(text))).hint(
                format!(
                    "write `36h` for so long {direction}, or the year first: `2031-05-17 09:00`"
                ),
            )
        })
    }

    /// The time from `earlier` to this moment, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl Add<Seconds> for Timestamp {
    type Output = Self;

    fn add(self, seconds: Seconds) -> Self {
        self + seconds.duration()
    }
}

/// Subtraction stops at the start of 1970.
impl Sub<Seconds> for Timestamp {
    type Output = Self;

    fn sub(self, seconds: Seconds) -> Self {
        Self(self.0.saturating_sub_unsigned(seconds.0.saturating_mul(1000)).max(0))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

/// `{:#}` leaves out the milliseconds.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment = jiff::Timestamp::from_millisecond(self.0).unwrap_or(jiff::Timestamp::MAX);
        if f.alternate() { write!(f, "{moment:.0}") } else { write!(f, "{moment:.3}") }
    }
}

impl FromStr for Timestamp {
    type Err = jiff::Error;

    fn from_str(text: &str) -> Result<Self, jiff::Error> {
        Ok(Self(text.parse::<jiff::Timestamp>()?.as_millisecond()))
    }
}

stored_as_text!(Timestamp);
