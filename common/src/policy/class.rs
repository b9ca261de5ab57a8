//! Classes: who may use which pools, and on what terms.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{AllotmentOverrides, Groups, Member, Policy, keys::unknown};
use crate::{
    base::{
        error::UserError,
        ids::{ClassName, PoolName, UserName},
        units::Seconds,
    },
    node::resources::Resources,
};

/// Says who may use which pools, and on what terms. Every job belongs to one class.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Class {
    pub policy: ClassPolicy,
    pub pool: PoolName,
    /// More pools that `--pool` may name. It may also name a sub-pool of `pool` or of any of these.
    pub other_pools: BTreeSet<PoolName>,
    pub priority: i32,
    /// The size of the class's share, relative to other classes of the same priority.
    pub weight: u32,
    /// Who may use the class. `None` means everyone.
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
    /// Whether a job's priority and deadline can move it ahead of other users' jobs in the class.
    pub queue_jumping: bool,
    pub allow_opportunistic: bool,
    /// The percentage of the cluster's GPUs that all other classes together must leave free.
    pub keep_percent: u32,
    /// The values of `--partition` that select this class in a Slurm script.
    pub partitions: Vec<String>,
    /// The values of `--account` that select this class in a Slurm script.
    pub accounts: Vec<String>,
    /// The values of `--qos` that select this class in a Slurm script.
    pub qos: Vec<String>,
    /// Whether a Slurm script on one node uses that node's network, unless it asks for a private one.
    #[serde(default = "as_in_slurm", skip_serializing_if = "Clone::clone")]
    pub scripts_use_host_network: bool,
    /// How much all the class's jobs may hold together. A value of 0 means unlimited.
    pub quota: Resources,
    /// A separate allotment for each user, which counts only their work in this class.
    pub allotment: AllotmentOverrides,
    pub brakes: Brakes,
    pub packing: Packing,
    pub idle: Idle,
}

fn as_in_slurm() -> bool {
    true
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
            scripts_use_host_network: as_in_slurm(),
            quota: Resources::default(),
            allotment: AllotmentOverrides::default(),
            packing: Packing::default(),
            idle: Idle::default(),
            brakes: Brakes::default(),
        }
    }
}

impl Class {
    /// The names under which Slurm's commands list a class, given its `partitions`, `accounts` or `qos`.
    pub fn slurm_names(name: &ClassName, aliases: &[String]) -> Vec<String> {
        if aliases.is_empty() { vec![name.to_string()] } else { aliases.to_vec() }
    }

    /// Whether `user`, who is in `groups`, may use this class.
    pub fn authorises(&self, user: &UserName, groups: &Groups) -> bool {
        self.users.as_ref().is_none_or(|members| {
            members.contains(&Member::User(user.clone()))
                || groups.iter().any(|group| members.contains(&Member::Group(group.clone())))
        })
    }
}

words!(
    /// How a class's jobs are treated. `fair-share` jobs can be preempted, and `fixed-share` jobs
    /// cannot. `reserve` jobs take whole nodes, and cannot be preempted.
    ClassPolicy {
        FairShare = "fair-share",
        FixedShare = "fixed-share",
        Reserve = "reserve",
    }
);

/// Limits on how fast arrays and elastic roles grow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredBrakes")]
pub struct Brakes {
    /// Whether the brakes also hold back tasks for which resources are free. Otherwise they hold
    /// back only tasks that would preempt other jobs.
    pub always: bool,
    /// Only this many tasks run until one has proved that it works. 0 means no cap.
    pub initial_cap: u32,
    /// A task that has run for this long has proved that it works.
    pub prove_after: Seconds,
    /// Whether the number of tasks may only double each time that one of the newest proves itself.
    pub doubling: bool,
    /// Whether growth stops once the remaining work should finish before a new task would be
    /// useful.
    pub predict: bool,
    /// The margin that `predict` adds to a task's start-up time.
    pub fudge: Seconds,
}

impl Default for Brakes {
    fn default() -> Self {
        Self {
            always: false,
            initial_cap: 2,
            prove_after: Seconds(10),
            doubling: true,
            predict: true,
            fudge: Seconds(60),
        }
    }
}

impl Brakes {
    /// An admin who turns a brake on means it to apply always, unless they also state `always`.
    pub(super) fn apply_if_turned_on(&mut self, keys: &[String]) {
        let is_stated = |key: &str| keys.iter().any(|stated| stated == key);
        let turns_one_on = (is_stated("initial_cap") && self.initial_cap > 0)
            || (is_stated("doubling") && self.doubling)
            || (is_stated("predict") && self.predict);
        if turns_one_on && !is_stated("always") {
            self.always = true;
        }
    }
}

/// [`Brakes`] as any release has stored them.
#[derive(Deserialize)]
struct StoredBrakes {
    always: Option<bool>,
    initial_cap: u32,
    prove_after: Seconds,
    doubling: bool,
    predict: bool,
    fudge: Seconds,
}

impl From<StoredBrakes> for Brakes {
    fn from(stored: StoredBrakes) -> Self {
        let StoredBrakes { always, initial_cap, prove_after, doubling, predict, fudge } = stored;
        // A stored policy has its defaults filled in, so only another cap shows that a brake was
        // turned on.
        let has_own_cap = initial_cap > 0 && initial_cap != Self::default().initial_cap;
        let always = always.unwrap_or(has_own_cap);
        Self { always, initial_cap, prove_after, doubling, predict, fudge }
    }
}

/// Lets jobs share a GPU without asking to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packing {
    /// Whether a one-GPU job that has run before gets only the part of a GPU that it is predicted
    /// to use.
    pub by_use: bool,
    /// The predicted utilisations of the jobs on one GPU must add up to less than this.
    pub under_percent: u32,
    /// Whether the next job prepares while the previous job on its GPU is predicted to be
    /// finishing.
    pub overlap: bool,
}

impl Default for Packing {
    fn default() -> Self {
        Self { by_use: false, under_percent: 130, overlap: false }
    }
}

/// When GPUs are taken back from a job that leaves them idle.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idle {
    /// How long a job can be idle before it is warned. `None` means never.
    pub warn_after: Option<Seconds>,
    /// How long a job can be idle before it is stopped. `None` means never.
    pub stop_after: Option<Seconds>,
    /// A job is idle while the utilisation of all its GPUs is below this.
    pub below_percent: u32,
}

impl Default for Idle {
    fn default() -> Self {
        Self { warn_after: None, stop_after: None, below_percent: 5 }
    }
}

impl Policy {
    /// Looks up a class. The error for an unknown name lists the known ones.
    pub fn class(&self, name: &ClassName) -> Result<&Class, UserError> {
        let known = self.classes.keys().map(ClassName::as_str);
        self.classes.get(name).ok_or_else(|| unknown("class", name.as_str(), known))
    }

    /// The class of a job that names none. The user's own `class` setting comes first, then the
    /// fair-share class that lists the user if there is exactly one, and then the default class.
    pub fn default_class_of(&self, user: &UserName, groups: &Groups) -> &ClassName {
        if let Some(class) = self.users.get(user).and_then(|terms| terms.class.as_ref()) {
            return class;
        }
        let mut team_classes = self.classes.iter().filter(|(_, class)| {
            class.policy == ClassPolicy::FairShare
                && class.users.is_some()
                && class.authorises(user, groups)
        });
        match (team_classes.next(), team_classes.next()) {
            (Some((only, _)), None) => only,
            _ => &self.default_class,
        }
    }
}
