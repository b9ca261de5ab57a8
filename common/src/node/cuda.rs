//! Versions of CUDA.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::base::error::{UserError, quoted};

/// A release of CUDA, such as 12.8.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CudaVersion {
    pub major: u16,
    pub minor: u16,
}

stored_as_text!(CudaVersion);

impl CudaVersion {
    /// Reads the number that the driver gives: 12080 is 12.8.
    pub fn from_driver(number: i32) -> Option<Self> {
        let major = u16::try_from(number / 1000).ok().filter(|major| *major > 0)?;
        let minor = u16::try_from(number % 1000 / 10).ok()?;
        Some(Self { major, minor })
    }
}

impl FromStr for CudaVersion {
    type Err = UserError;

    /// A patch level, as in `12.8.1`, is dropped, because it needs no newer driver.
    fn from_str(text: &str) -> Result<Self, UserError> {
        let numbers: Result<Vec<u16>, _> = text.trim().split('.').map(str::parse).collect();
        let version = match numbers.as_deref() {
            Ok(&[major]) => Some(Self { major, minor: 0 }),
            Ok(&[major, minor] | &[major, minor, _]) => Some(Self { major, minor }),
            _ => None,
        };
        version.filter(|version| (1..100).contains(&version.major)).ok_or_else(|| {
            UserError::new(format!("{} is not a version of CUDA", quoted(text)))
                .hint("write it as `12.8`")
        })
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_people_and_drivers_write_them() {
        let read = |text: &str| text.parse::<CudaVersion>().map(|version| version.to_string());
        for (text, version) in [("13", "13.0"), (" 12.8 ", "12.8"), ("12.10.1", "12.10")] {
            assert_eq!(read(text).unwrap(), version);
        }
        for text in ["", "cu128", "128", "12.", "-1", "12.8.1.1"] {
            assert!(read(text).is_err(), "{text}");
        }
        assert_eq!(CudaVersion::from_driver(12080), Some(CudaVersion { major: 12, minor: 8 }));
        assert_eq!(CudaVersion::from_driver(0), None);
    }
}
