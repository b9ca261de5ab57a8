//! The policy: who may use which nodes, on what terms, and how the queue is served.
//! docs/reference/policy.md describes each key.
//!
//! - [`Policy`] is here. Its tables are in `access`, `allotment`, `class`, `health`, `pool` and
//!   `scores`.
//! - `keys` lists every key, and `field` parses and shows each type of value. Start at `keys` to
//!   add a key.
//! - `file` reads a policy file, `set` changes one key, `show` prints a policy, and `check`
//!   validates one.
//! - `selector` matches nodes to a pool.
//! - `requests` and `share` hold what the REST API takes and returns.

mod access;
mod allotment;
mod check;
mod class;
mod field;
mod file;
mod health;
mod keys;
mod pool;
mod requests;
mod scores;
mod selector;
mod set;
pub mod share;
mod show;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::{
    access::{Access, Groups, Member},
    allotment::{AllotmentOverrides, UserSettings},
    check::PolicyError,
    class::{Brakes, Class, ClassPolicy, Idle, Packing},
    file::KeyLines,
    health::Health,
    pool::Pool,
    requests::{PolicyEffect, PolicyFile, PolicySetting, PolicyView},
    scores::{NodeChoice, Scores},
    selector::Selector,
};
use crate::{
    base::{
        ids::{ClassName, PoolName, UserName},
        units::Seconds,
    },
    node::resources::Resources,
};

/// The scheduling rules of a cluster. The serde form is the stored one. Admins write the TOML form,
/// which [`Policy::read`] parses.
// Stored policies lack a new field, so one here or in a nested table needs `#[serde(default)]`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub order: Order,
    pub placement: Placement,
    /// While this is true, no job starts.
    pub paused: bool,
    /// Whether other jobs may start ahead of a blocked job.
    pub backfill: bool,
    /// How many blocked jobs may hold a reservation at once. The number is small because a
    /// reservation keeps GPUs idle while its job waits.
    pub reservations: u32,
    /// How many typical run times a blocked job waits before it may make a reservation.
    pub patience: u32,
    pub preempt: Preempt,
    /// Work that has run for less than this is not preempted, unless it is opportunistic.
    pub min_run: Seconds,
    /// The half-life of recent usage, which breaks ties between shares.
    pub half_life: Seconds,
    pub default_class: ClassName,
    /// How much each user may hold in work that is never preempted. A value of 0 means unlimited.
    pub allotment: Resources,
    /// Whether an allotment of GPUs also caps the CPUs and memory that it leaves unlimited.
    pub proportional_allotments: bool,
    /// The hosts that a job's webhook may call, as `HOST` or `HOST:PORT`. Both parts may contain
    /// `*`.
    pub webhook_hosts: Vec<String>,
    pub access: Access,
    pub scores: Scores,
    pub health: Health,
    /// Always includes the default pool.
    pub pools: BTreeMap<PoolName, Pool>,
    pub classes: BTreeMap<ClassName, Class>,
    pub users: BTreeMap<UserName, UserSettings>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            order: Order::Fair,
            placement: Placement::LeastWaste,
            paused: false,
            backfill: true,
            reservations: 3,
            patience: 10,
            preempt: Preempt::Priority,
            min_run: Seconds::minutes(10),
            half_life: Seconds::days(7),
            default_class: ClassName::default(),
            allotment: Resources::default(),
            proportional_allotments: false,
            webhook_hosts: Vec::new(),
            access: Access::default(),
            scores: Scores::default(),
            health: Health::default(),
            pools: BTreeMap::from([(PoolName::default(), Pool::default())]),
            classes: BTreeMap::from([(ClassName::default(), Class::default())]),
            users: BTreeMap::new(),
        }
    }
}

words!(
    /// The order in which waiting jobs are served.
    Order {
        /// The class, and then the user, that holds the smallest part of its share goes first.
        Fair = "fair",
        FirstCome = "first-come",
        /// Jobs go by their priority, size and age, whoever owns them.
        Priority = "priority",
        /// The job with the shortest predicted run time goes first.
        Shortest = "shortest",
    }
);

words!(
    /// How a node is chosen among those that fit a task.
    Placement {
        /// Chooses the node that strands the least GPU capacity, given the mix of recent requests.
        LeastWaste = "least-waste",
        BestFit = "best-fit",
        Spread = "spread",
        /// Fragmentation gradient descent (Weng et al., USENIX ATC 2023).
        Fgd = "fgd",
    }
);

words!(
    /// Which work may be preempted. Each level includes the levels before it.
    Preempt {
        /// Only opportunistic jobs.
        Opportunistic = "opportunistic",
        /// Also fair-share work in a class of lower priority.
        Priority = "priority",
        /// Also fair-share work that is over its share.
        Share = "share",
    }
);
