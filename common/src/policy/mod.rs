//! Who may use which nodes, on what terms, and how the queue is served.
//! docs/reference/policy.md has each key.

mod access;
mod check;
mod field;
mod file;
mod keys;
mod selector;
pub mod share;
#[cfg(test)]
mod tests;
mod tuning;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    access::{Access, Groups, Member},
    check::PolicyError,
    file::Lines,
    selector::Selector,
    tuning::{Choice, Health, Idle, Packing, Scores},
};
use crate::{
    base::{
        ids::{ClassName, JobId, PoolName, UserName},
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    node::{inventory::Labels, resources::Resources},
};

words!(Order {
    /// Whoever holds the least of their share.
    Fair = "fair",
    FirstCome = "first-come",
    /// By job priority, size and age, whoever's job it is.
    Priority = "priority",
    /// By predicted run time.
    Shortest = "shortest",
});

words!(Placement {
    /// Wastes the least GPU, judged by the mix of recent requests.
    LeastWaste = "least-waste",
    BestFit = "best-fit",
    Spread = "spread",
    /// Fragmentation gradient descent, of Weng et al., USENIX ATC 2023.
    Fgd = "fgd",
});

words!(Preempt {
    Opportunistic = "opportunistic",
    /// Also fair-share work of a lower class priority.
    Priority = "priority",
    /// Also fair-share work that is over its share.
    Share = "share",
});

words!(ClassPolicy {
    FairShare = "fair-share",
    FixedShare = "fixed-share",
    Reserve = "reserve",
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub order: Order,
    pub placement: Placement,
    pub paused: bool,
    pub backfill: bool,
    /// Each idles GPUs while it waits, so only a few jobs have one.
    pub reservations: u32,
    /// Typical run times that a blocked job waits for luck, before it earns a reservation.
    pub patience: u32,
    pub preempt: Preempt,
    pub min_run: Seconds,
    pub half_life: Seconds,
    pub default_class: ClassName,
    pub allotment: Resources,
    /// Whether an allotment of GPUs also caps the CPUs and memory that it leaves unlimited.
    pub proportional_allotments: bool,
    /// Hosts, perhaps with `*` and a port, that a job may call when it ends.
    pub webhook_hosts: Vec<String>,
    pub access: Access,
    pub scores: Scores,
    pub health: Health,
    /// The default pool is always among them.
    pub pools: BTreeMap<PoolName, Pool>,
    pub classes: BTreeMap<ClassName, Class>,
    pub users: BTreeMap<UserName, UserTerms>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub parent: Option<PoolName>,
    /// Names, ranges such as `gpu[01-08]`, and patterns with `*` and `?`.
    pub nodes: Vec<String>,
    pub labels: Labels,
    /// With 0, its parent's.
    pub quantum: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Class {
    pub policy: ClassPolicy,
    pub pool: PoolName,
    /// What `--pool` may pick, besides its own and all that lie under these.
    pub other_pools: BTreeSet<PoolName>,
    pub priority: i32,
    pub weight: u32,
    /// Without it, everyone.
    pub users: Option<BTreeSet<Member>>,
    pub default_time: Option<Seconds>,
    pub max_time: Option<Seconds>,
    pub default_shell_time: Seconds,
    pub max_shell_time: Seconds,
    pub max_grace: Option<Seconds>,
    pub max_opportunistic_grace: Seconds,
    /// How long before its start a booking may be made.
    pub max_ahead: Seconds,
    pub enforce_memory: bool,
    /// Whether a job's priority and deadline count against other users of the class.
    pub queue_jumping: bool,
    pub allow_opportunistic: bool,
    /// Of the GPUs, which other classes leave free.
    pub keep_percent: u32,
    /// The names by which Slurm scripts ask for this class.
    pub partitions: Vec<String>,
    pub accounts: Vec<String>,
    pub qos: Vec<String>,
    pub quota: Resources,
    pub allotment: Overrides,
    pub brakes: Brakes,
    pub packing: Packing,
    pub idle: Idle,
}

/// On arrays and elastic roles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Brakes {
    /// 0 is none.
    pub initial_cap: u32,
    pub prove_after: Seconds,
    pub doubling: bool,
    pub predict: bool,
    pub fudge: Seconds,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    pub gpus: Option<Gpus>,
    pub gpu_memory: Option<Bytes>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Bytes>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserTerms {
    pub class: Option<ClassName>,
    pub allotment: Overrides,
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
            pools: [Default::default()].into(),
            classes: [Default::default()].into(),
            users: BTreeMap::new(),
        }
    }
}

impl Default for Class {
    fn default() -> Self {
        Self {
            policy: ClassPolicy::FairShare,
            pool: PoolName::default(),
            other_pools: BTreeSet::new(),
            priority: 0,
            weight: 100,
            users: None,
            default_time: None,
            max_time: None,
            default_shell_time: Seconds::minutes(480),
            max_shell_time: Seconds::days(2),
            max_grace: Some(Seconds::minutes(15)),
            max_opportunistic_grace: Seconds::minutes(2),
            max_ahead: Seconds::days(30),
            enforce_memory: true,
            queue_jumping: false,
            allow_opportunistic: true,
            keep_percent: 0,
            partitions: Vec::new(),
            accounts: Vec::new(),
            qos: Vec::new(),
            quota: Resources::default(),
            allotment: Overrides::default(),
            packing: Packing::default(),
            idle: Idle::default(),
            brakes: Brakes {
                initial_cap: 2,
                prove_after: Seconds(10),
                doubling: true,
                predict: true,
                fudge: Seconds(60),
            },
        }
    }
}

impl Class {
    pub fn authorises(&self, user: &UserName, groups: &Groups) -> bool {
        self.users.as_ref().is_none_or(|members| {
            members.contains(&Member::User(user.clone()))
                || groups.iter().any(|group| members.contains(&Member::Group(group.clone())))
        })
    }
}

impl Overrides {
    pub fn is_stated(self) -> bool {
        self != Self::default()
    }

    fn over(self, base: Resources) -> Resources {
        Resources {
            gpus: self.gpus.unwrap_or(base.gpus),
            gpu_memory: self.gpu_memory.unwrap_or(base.gpu_memory),
            cpus: self.cpus.unwrap_or(base.cpus),
            memory: self.memory.unwrap_or(base.memory),
        }
    }
}

impl Policy {
    /// The pool, then its parent, and so on. It ends even where there is a cycle.
    pub fn lineage<'a>(&'a self, pool: &'a PoolName) -> impl Iterator<Item = &'a PoolName> {
        let parent = |pool: &&PoolName| self.pools.get(*pool)?.parent.as_ref();
        std::iter::successors(Some(pool), parent).take(self.pools.len() + 1)
    }

    pub fn permits(&self, class: &Class, pool: &PoolName) -> bool {
        self.pools.contains_key(pool)
            && self
                .lineage(pool)
                .any(|above| *above == class.pool || class.other_pools.contains(above))
    }

    fn overrides_of(&self, user: &UserName) -> Overrides {
        self.users.get(user).map(|terms| terms.allotment).unwrap_or_default()
    }

    pub fn allotment_of(&self, user: &UserName, class: &Class) -> Resources {
        self.overrides_of(user).over(class.allotment.over(self.allotment))
    }

    /// The part of the allotment that the user's own terms set, which spans all classes.
    pub fn own_allotment(&self, user: &UserName) -> Resources {
        self.overrides_of(user).over(Resources::default())
    }

    /// An unlimited one counts only where it says so of GPUs.
    pub fn has_explicit_allotment(&self, user: &UserName, class: &Class) -> bool {
        self.overrides_of(user).gpus.or(class.allotment.gpus).is_some()
            || !self.allotment_of(user, class).is_zero()
    }

    /// The user's own setting; else the one fair-share class that names them; else the default.
    pub fn usual_class(&self, user: &UserName, groups: &Groups) -> &ClassName {
        let names_them = |class: &Class| {
            class.policy == ClassPolicy::FairShare
                && class.users.is_some()
                && class.authorises(user, groups)
        };
        let mut teams = self.classes.iter().filter(|(_, class)| names_them(class));
        let team = teams.next().filter(|_| teams.next().is_none()).map(|(name, _)| name);
        self.users
            .get(user)
            .and_then(|terms| terms.class.as_ref())
            .or(team)
            .unwrap_or(&self.default_class)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyFile {
    /// TOML.
    pub text: String,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicySetting {
    /// Such as `order` or `classes.vision.weight`.
    pub key: String,
    pub value: String,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PolicyView {
    /// TOML, with every default.
    pub text: String,
    /// The same keys and values.
    #[schema(value_type = Object)]
    pub policy: serde_json::Value,
}

/// What a change of policy does at once.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PolicyEffect {
    /// Each key whose value differs, as `KEY: OLD -> NEW`.
    pub changes: Vec<String>,
    /// Jobs with a task that starts, at once or when its victims have stopped.
    pub start: Vec<JobId>,
    pub preempt: Vec<JobId>,
    /// What the admin may not expect.
    pub notes: Vec<String>,
}
