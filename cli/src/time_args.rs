//! Times that are given as flags, in this machine's zone.

use std::time::SystemTime;

use remuda_common::base::{
    error::UserError,
    time::{TimeZone, Timestamp},
};

type Reader = fn(&str, Timestamp, &TimeZone) -> Result<Timestamp, UserError>;

fn read(flag: &str, text: Option<&str>, reader: Reader) -> Result<Option<Timestamp>, UserError> {
    let moment = text.map(|text| reader(text, SystemTime::now().into(), &TimeZone::system()));
    moment.transpose().map_err(|error| error.at(flag))
}

/// `2h` is two hours ago.
pub fn past(flag: &str, text: Option<&str>) -> Result<Option<Timestamp>, UserError> {
    read(flag, text, Timestamp::typed_past)
}

/// `2h` is two hours from now.
pub fn future(flag: &str, text: Option<&str>) -> Result<Option<Timestamp>, UserError> {
    read(flag, text, Timestamp::typed)
}
