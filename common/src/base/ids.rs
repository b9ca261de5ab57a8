//! Identifiers. Names are checked when made, so any of them is safe in a subject, label or path.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::error::{UserError, quoted};

/// Defines a name of ASCII letters, digits and the given punctuation, up to a maximum length.
macro_rules! checked_name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $max_length:literal, $punctuation:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
        #[serde(try_from = "String")]
        #[schema(value_type = String)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = UserError;

            fn try_from(text: String) -> Result<Self, UserError> {
                check_name(&text, $what, $max_length, $punctuation)?;
                Ok(Self(text.into()))
            }
        }

        impl FromStr for $name {
            type Err = UserError;

            fn from_str(text: &str) -> Result<Self, UserError> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

fn check_name(
    text: &str,
    what: &str,
    max_length: usize,
    punctuation: &str,
) -> Result<(), UserError> {
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if starts_well && text.len() <= max_length && text.chars().all(allowed) {
        return Ok(());
    }
    Err(UserError::new(format!("{} is not a valid {what}", quoted(text))).hint(format!(
        "use up to {max_length} letters, digits and any of `{punctuation}`, starting with a letter or digit"
    )))
}

checked_name!(NodeName, "node name", 63, "-_");
checked_name!(UserName, "user name", 64, "-_.@");
checked_name!(GroupName, "group name", 128, "-_.@\\");
checked_name!(RoleName, "role name", 32, "-_");
checked_name!(ClassName, "class name", 64, "-_");
checked_name!(PoolName, "pool name", 64, "-_");
checked_name!(SecretName, "name for a secret", 128, "_-.:");
checked_name!(GpuUuid, "GPU UUID", 128, "-_");
checked_name!(
    /// Identifies a cluster, and tells its containers from another's. It is made when the journal begins.
    ClusterId, "cluster id", 32, "-"
);
checked_name!(
    /// A key that a client chooses, so that repeating a submission makes only one job.
    IdempotencyKey, "idempotency key", 128, "-_.:"
);

const DEFAULT: &str = "default";

/// The one class of a cluster with no policy.
impl Default for ClassName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

/// The pool of the nodes that no other pool takes.
impl Default for PoolName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

impl UserName {
    /// The name that is recorded for what the scheduler does by itself.
    pub fn scheduler() -> Self {
        Self("remuda".into())
    }

    pub fn root() -> Self {
        Self("root".into())
    }
}

impl RoleName {
    /// The role of a job that names none.
    pub fn main() -> Self {
        Self("main".into())
    }
}

/// A job's number. Numbers rise in the order of submission.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct JobId(pub u64);

impl JobId {
    /// An id that no job has, since ids count from 1.
    pub const NONE: Self = Self(0);
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for JobId {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        text.parse().map(Self).map_err(|_| {
            UserError::new(format!("{} is not a job id", quoted(text)))
                .hint("`remuda jobs --finished` lists your jobs with their ids")
        })
    }
}

/// A booking's number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct BookingId(pub u64);

impl fmt::Display for BookingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for BookingId {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        text.parse().map(Self).map_err(|_| {
            UserError::new(format!("{} is not a booking's id", quoted(text)))
                .hint("`remuda reserve list` has them")
        })
    }
}

/// One try at one task, and so one container. Written `JOB-TASK-NUMBER`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AttemptId {
    pub job: JobId,
    /// The task's position among all that the job may have, or its index in an array.
    pub task: u32,
    /// Which try at the task this is, counting from 1.
    pub number: u32,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.job, self.task, self.number)
    }
}

impl FromStr for AttemptId {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let parse = || {
            let (job, rest) = text.split_once('-')?;
            let (task, number) = rest.split_once('-')?;
            let job = job.parse().ok()?;
            Some(Self { job, task: task.parse().ok()?, number: number.parse().ok()? })
        };
        parse().ok_or_else(|| UserError::new(format!("{} is not an attempt id", quoted(text))))
    }
}

stored_as_text!(AttemptId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_name_cannot_change_a_subject() {
        for name in ["a b", "a.b", "*", ">", "", "-a", "a\r\nPUB x", "../a", &"a".repeat(64)] {
            assert!(name.parse::<NodeName>().is_err(), "{name:?}");
            assert!(serde_json::from_value::<NodeName>(name.into()).is_err(), "{name:?}");
        }
        assert_eq!("gpu-07_a".parse::<NodeName>().unwrap().as_str(), "gpu-07_a");
    }

    #[test]
    fn an_attempt_id_reads_back() {
        let id = AttemptId { job: JobId(41), task: 2, number: 3 };
        assert_eq!("41-2-3".parse(), Ok(id));
        assert_eq!(id.to_string(), "41-2-3");
        assert!("41-2".parse::<AttemptId>().is_err());
    }
}
