//! Parses the times that flags take, in this machine's time zone.

use std::time::SystemTime;

use remuda_common::base::{
    error::UserError,
    time::{TimeZone, Timestamp},
};

type Parser = fn(&str, Timestamp, &TimeZone) -> Result<Timestamp, UserError>;

fn parse(flag: &str, text: Option<&str>, parser: Parser) -> Result<Option<Timestamp>, UserError> {
    let Some(text) = text else { return Ok(None) };
    let time = parser(text, SystemTime::now().into(), &TimeZone::system());
    time.map(Some).map_err(|error| error.at(flag))
}

/// Parses a flag's value, if it has one. `2h` means two hours ago.
pub fn past(flag: &str, text: Option<&str>) -> Result<Option<Timestamp>, UserError> {
    parse(flag, text, Timestamp::typed_past)
}

/// Parses a flag's value, if it has one. `2h` means two hours from now.
pub fn future(flag: &str, text: Option<&str>) -> Result<Option<Timestamp>, UserError> {
    parse(flag, text, Timestamp::typed)
}
