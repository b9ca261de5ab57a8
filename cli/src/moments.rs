//! Times that are given as flags, in this machine's zone.

use std::time::SystemTime;

use remuda_common::{
    mistake::Mistake,
    time::{TimeZone, Timestamp},
};

type Reader = fn(&str, Timestamp, &TimeZone) -> Result<Timestamp, Mistake>;

fn read(flag: &str, text: Option<&str>, reader: Reader) -> Result<Option<Timestamp>, Mistake> {
    let moment = text.map(|text| reader(text, SystemTime::now().into(), &TimeZone::system()));
    moment.transpose().map_err(|mistake| mistake.at(flag))
}

/// `2h` is two hours ago.
pub fn past(flag: &str, text: Option<&str>) -> Result<Option<Timestamp>, Mistake> {
    read(flag, text, Timestamp::typed_past)
}

/// `2h` is two hours from now.
pub fn future(flag: &str, text: Option<&str>) -> Result<Option<Timestamp>, Mistake> {
    read(flag, text, Timestamp::typed)
}
