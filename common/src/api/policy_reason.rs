//! Why a job waits, where no node is the cause.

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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Quota {
    Class {
        class: ClassName,
    },
    /// Of work that is never preempted.
    Allotment {
        user: UserName,
        /// If it is counted for this class alone.
        class: Option<ClassName>,
    },
    /// What all other classes may hold together, so that this one finds room.
    Beside {
        class: ClassName,
    },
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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum PolicyReason {
    Paused,
    Held {
        by: UserName,
    },
    /// Those that are not met yet.
    After {
        jobs: Vec<Dependency>,
        any_one: bool,
    },
    /// It has failed, and tries again then.
    BackOff {
        until: Timestamp,
    },
    OverQuota {
        quota: Quota,
        resource: Resource,
        limit: Resources,
        held: Resources,
        wanted: Resources,
    },
    /// What is left of the quota is kept for a job that has waited for it.
    QuotaHeldFor {
        quota: Quota,
        job: JobId,
    },
    /// Its room is held for it, and these jobs are leaving that room.
    Preempting {
        jobs: Vec<JobId>,
    },
    BeforeBooking {
        booking: BookingId,
        start: Timestamp,
    },
    /// With no backfill, nothing passes a job that is blocked.
    Behind {
        job: JobId,
    },
    ArrayLimit {
        tasks: u32,
    },
    InitialCap {
        tasks: u32,
        prove_after_s: Seconds,
    },
    Doubling {
        tasks: u32,
    },
    WorkEndsFirst {
        tasks: u32,
        remaining_s: Seconds,
    },
}

impl fmt::Display for PolicyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held { by } => write!(f, "held by {by}, until `remuda release`"),
            Self::After { jobs, any_one } => {
                let first: Vec<_> = jobs.iter().take(5).map(ToString::to_string).collect();
                write!(f, "waiting for {}", first.join(if *any_one { ", or " } else { ", and " }))?;
                match jobs.len() - first.len() {
                    0 => Ok(()),
                    more => write!(f, ", among {more} others"),
                }
            }
            Self::BackOff { until } => write!(f, "it tries again at {until:#}"),
            Self::Paused => f.write_str("the scheduler is paused"),
            Self::OverQuota { quota, resource, limit, held, wanted } => {
                let [limit, held, wanted] = [limit, held, wanted].map(|of| of.describe(*resource));
                write!(f, "over {quota}, which is {limit}: it wants {wanted}, beside {held} held")
            }
            Self::QuotaHeldFor { quota, job } => {
                write!(f, "the rest of {quota} is held for job {job}")
            }
            Self::Preempting { jobs } => {
                let jobs: Vec<String> = jobs.iter().map(ToString::to_string).collect();
                let noun = if jobs.len() == 1 { "job" } else { "jobs" };
                if jobs.is_empty() {
                    f.write_str("its room is held for it")
                } else {
                    write!(f, "waiting for {noun} {} to stop", jobs.join(", "))
                }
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
