//! The reasons for a job to wait that do not depend on any node.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{BookingId, ClassName, JobId, UserName},
        text::counted,
        time::Timestamp,
        units::Seconds,
    },
    job::dependencies::Dependency,
    node::resources::{Resource, Resources},
};

/// How many unmet dependencies a message names.
const MAX_LISTED_DEPENDENCIES: usize = 5;

/// A limit on how much a set of jobs may hold together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Quota {
    /// The quota of a class.
    Class { class: ClassName },
    /// A user's allotment, which limits their work that is never preempted.
    Allotment {
        user: UserName,
        /// The class that the allotment applies to. Null if it applies across classes.
        class: Option<ClassName>,
    },
    /// The limit on all other classes together that keeps room for `class`, as its `keep_percent`
    /// asks.
    Beside { class: ClassName },
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Class { class } => write!(f, "the quota of class {class}"),
            Self::Allotment { user, class: None } => write!(f, "the allotment of {user}"),
            Self::Allotment { user, class: Some(class) } => {
                write!(f, "the allotment of {user} in class {class}")
            }
            Self::Beside { class } => write!(f, "the quota that keeps room for class {class}"),
        }
    }
}

/// A reason for a job to wait that does not depend on any node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum PolicyReason {
    /// The scheduler is paused.
    Paused,
    /// The job is on hold until it is released.
    Held { by: UserName },
    /// A restore or a repair has held the job, which may have run or been cancelled in the lost time.
    MayHaveRun,
    /// The job has run on in the time that a restore or a repair has lost, and its result is not known.
    /// Only an operator can release it.
    MayHaveFinished,
    /// Nothing starts until an admin has reviewed a restore or a repair.
    AwaitingReview,
    /// The job is on hold because its user may no longer run jobs. It continues if they may again.
    NoAccess { user: UserName },
    /// The job is waiting for other jobs that it depends on.
    After {
        /// The dependencies that are not met yet.
        jobs: Vec<Dependency>,
        /// True if meeting any one of the dependencies is enough.
        any_one: bool,
    },
    /// The job has failed, and will try again at `until`.
    BackOff { until: Timestamp },
    /// The job's user has asked that it start no sooner than `at`.
    NotBefore { at: Timestamp },
    /// Starting the job would exceed a quota.
    OverQuota {
        quota: Quota,
        /// The resource that would go over the limit.
        resource: Resource,
        limit: Resources,
        /// What is already held against the quota.
        held: Resources,
        /// What the job would add.
        wanted: Resources,
    },
    /// The rest of a quota is reserved for another job, which has waited for it.
    QuotaHeldFor { quota: Quota, job: JobId },
    /// Room is held for the job, and `jobs` are being stopped to free that room.
    Preempting { jobs: Vec<JobId> },
    /// The job's booking has not started yet.
    BeforeBooking { booking: BookingId, start: Timestamp },
    /// Backfill is off, so the job cannot pass `job`, which is blocked ahead of it.
    Behind { job: JobId },
    /// The array already runs as many tasks at once as its submitter allowed.
    ArrayLimit { tasks: u32 },
    /// Only `tasks` tasks may run until one proves that it works. It does so by exiting with 0, by
    /// using its GPU, or by running for `prove_after_s` seconds.
    InitialCap { tasks: u32, prove_after_s: Seconds },
    /// The job grows by doubling, and stays at `tasks` tasks until one of the newest proves that it
    /// works.
    Doubling { tasks: u32 },
    /// The job stays at `tasks` tasks, because its remaining work should end in `remaining_s`
    /// seconds, before a new task would be useful.
    WorkEndsFirst { tasks: u32, remaining_s: Seconds },
    /// `failed` tasks of the array have failed at once, and none has proved that it works. No new
    /// task starts unless one of the running tasks does.
    NoTaskWorks { failed: u32 },
}

impl fmt::Display for PolicyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held { by } => write!(f, "held by {by}, until `remuda release`"),
            Self::MayHaveRun => f.write_str(
                "held since a restore, as it may have run after the backup; `remuda release` runs it",
            ),
            Self::MayHaveFinished => f.write_str(
                "held since a restore, as it ran on after the backup and may have finished; an operator's `remuda release` runs it again",
            ),
            Self::AwaitingReview => {
                f.write_str("nothing starts until an admin has confirmed `remuda review`")
            }
            Self::NoAccess { user } => write!(f, "held, since its user {user} has lost access"),
            Self::After { jobs, any_one } => {
                let listed: Vec<_> =
                    jobs.iter().take(MAX_LISTED_DEPENDENCIES).map(ToString::to_string).collect();
                let separator = if *any_one { ", or " } else { ", and " };
                write!(f, "waiting for {}", listed.join(separator))?;
                match jobs.len() - listed.len() {
                    0 => Ok(()),
                    more => write!(f, ", among {more} others"),
                }
            }
            Self::BackOff { until } => write!(f, "it tries again at {until:#}"),
            Self::NotBefore { at } => write!(f, "it begins at {at:#}, as asked"),
            Self::Paused => f.write_str("the scheduler is paused"),
            Self::OverQuota { quota, resource, limit, held, wanted } => {
                let limit = limit.describe(*resource);
                let held = held.describe(*resource);
                let wanted = wanted.describe(*resource);
                write!(f, "over {quota}, which is {limit}: it wants {wanted}, beside {held} held")
            }
            Self::QuotaHeldFor { quota, job } => {
                write!(f, "the rest of {quota} is held for job {job}")
            }
            Self::Preempting { jobs } if jobs.is_empty() => f.write_str("its room is held for it"),
            Self::Preempting { jobs } => {
                let jobs: Vec<String> = jobs.iter().map(ToString::to_string).collect();
                let noun = if jobs.len() == 1 { "job" } else { "jobs" };
                write!(f, "waiting for {noun} {} to stop", jobs.join(", "))
            }
            Self::BeforeBooking { booking, start } => {
                write!(f, "booking {booking} starts at {start:#}")
            }
            Self::Behind { job } => write!(f, "job {job} goes first, and backfill is off"),
            Self::ArrayLimit { tasks } => {
                write!(f, "it runs at most {} at once, as asked", counted(tasks, "task"))
            }
            Self::InitialCap { tasks, prove_after_s } => write!(
                f,
                "its initialisation cap is {}, until one exits with 0, uses its GPU or stays up for {prove_after_s}",
                counted(tasks, "task")
            ),
            Self::NoTaskWorks { failed } => write!(
                f,
                "{failed} of its tasks have failed at once, so no new one starts until one works"
            ),
            Self::Doubling { tasks } => write!(
                f,
                "it grows by doubling: {} until one of the newest has proved itself",
                counted(tasks, "task")
            ),
            Self::WorkEndsFirst { tasks, remaining_s } => write!(
                f,
                "it stays at {}, since its remaining work should end in {remaining_s}",
                counted(tasks, "task")
            ),
        }
    }
}
