//! The checks of a policy that do not depend on the cluster's state.

use std::fmt::Display;

use super::{Class, Policy, Selector, keys::unknown};
use crate::{
    base::{
        error::UserError,
        ids::{ClassName, PoolName},
        limits,
        units::{Bytes, Seconds},
    },
    node::score::Points,
};

/// The maximum number of nodes that all pools together may select by their exact names.
const MAX_NAMED_NODES: usize = 2 * limits::HOSTS;

/// An error in a policy, and the key that causes it.
#[derive(Debug)]
pub struct PolicyError {
    /// The dotted path of the key. Empty if the error is about the policy as a whole.
    pub key: String,
    pub error: UserError,
}

impl PolicyError {
    fn new(key: impl Into<String>, error: UserError) -> Self {
        Self { key: key.into(), error }
    }

    /// The error for a node that two pools both select.
    pub fn in_two_pools(node: impl Display, first: &PoolName, second: &PoolName) -> Self {
        let error = UserError::new(format!("{node} is in two pools, {first} and {second}"))
            .hint("a node has one pool; fair-share work of a parent uses its sub-pools anyway");
        Self::new(format!("pools.{second}.nodes"), error)
    }
}

fn check_range<T: PartialOrd + Display>(
    key: &str,
    value: T,
    min: T,
    max: T,
) -> Result<(), PolicyError> {
    if value >= min && value <= max {
        return Ok(());
    }
    let error = UserError::new(format!("it is {value}, and must be from {min} to {max}"));
    Err(PolicyError::new(key, error))
}

impl Policy {
    /// Returns the first error in the policy, if it has any.
    pub fn check(&self) -> Result<(), PolicyError> {
        self.check_size().map_err(|error| PolicyError::new("", error))?;
        check_range("reservations", self.reservations, 1, 100)?;
        check_range("patience", self.patience, 0, 1_000_000)?;
        check_range("min_run", self.min_run, Seconds(0), limits::TIME)?;
        check_range("half_life", self.half_life, Seconds(1), limits::TIME)?;
        // The class `default` need not exist. Without it, a job must get its class some other way.
        if self.default_class != ClassName::default() {
            self.require_class("default_class", &self.default_class)?;
        }
        self.check_scores()?;
        self.check_health()?;
        self.check_pools()?;
        for (name, class) in &self.classes {
            self.check_class(name, class)?;
        }
        self.check_users()
    }

    fn check_size(&self) -> Result<(), UserError> {
        if self.classes.len() > limits::CLASSES || self.pools.len() > limits::POOLS {
            return Err(UserError::new(format!(
                "a policy has at most {} classes and {} pools",
                limits::CLASSES,
                limits::POOLS
            )));
        }
        let stored = serde_json::to_vec(self)
            .map_err(|error| UserError::new(format!("the policy cannot be stored: {error}")))?;
        if stored.len() > limits::POLICY.length() {
            return Err(UserError::new(format!(
                "with its defaults, a policy is at most {}",
                limits::POLICY
            )));
        }
        Ok(())
    }

    fn require_class(&self, key: &str, name: &ClassName) -> Result<&Class, PolicyError> {
        self.class(name).map_err(|error| PolicyError::new(key, error))
    }

    fn require_pool(&self, key: &str, name: &PoolName) -> Result<(), PolicyError> {
        if self.pools.contains_key(name) {
            return Ok(());
        }
        let known = self.pools.keys().map(PoolName::as_str);
        Err(PolicyError::new(key, unknown("pool", name.as_str(), known)))
    }

    fn check_users(&self) -> Result<(), PolicyError> {
        for (user, terms) in &self.users {
            let Some(name) = &terms.class else { continue };
            let key = format!("users.{user}.class");
            let class = self.require_class(&key, name)?;
            // A user's groups are known only when the user submits a job, so this check assumes
            // that the user is in every group that the class lists.
            let groups = class.groups().cloned().collect();
            if !class.authorises(user, &groups) {
                let error =
                    UserError::new(format!("{user} is not among the users of class {name}"));
                return Err(PolicyError::new(key, error));
            }
        }
        Ok(())
    }

    fn check_pools(&self) -> Result<(), PolicyError> {
        let mut earlier: Vec<(&PoolName, Selector)> = Vec::new();
        let mut named_nodes = 0;
        for (name, pool) in &self.pools {
            let key = |key: &str| format!("pools.{name}.{key}");
            if let Some(parent) = &pool.parent {
                self.require_pool(&key("parent"), parent)?;
            }
            self.check_no_cycle(name).map_err(|error| PolicyError::new(key("parent"), error))?;
            check_range(&key("quantum"), pool.quantum, Bytes(0), limits::MEMORY)?;

            let selector =
                Selector::new(pool).map_err(|error| PolicyError::new(key("nodes"), error))?;
            named_nodes += selector.name_count();
            if named_nodes > MAX_NAMED_NODES {
                let error =
                    UserError::new(format!("the pools name more than {MAX_NAMED_NODES} nodes"));
                return Err(PolicyError::new(key("nodes"), error));
            }
            for (other_name, other) in &earlier {
                let overlap =
                    selector.first_overlap(other).or_else(|| other.first_overlap(&selector));
                if let Some(node) = overlap {
                    return Err(PolicyError::in_two_pools(node, other_name, name));
                }
                let other_labels = &self.pools[*other_name].labels;
                if other.matches_labels(&pool.labels) || selector.matches_labels(other_labels) {
                    let error =
                        PolicyError::in_two_pools("a node with these labels", other_name, name);
                    return Err(PolicyError { key: key("labels"), ..error });
                }
            }
            earlier.push((name, selector));
        }
        Ok(())
    }

    /// Fails if `pool` is its own ancestor.
    fn check_no_cycle(&self, pool: &PoolName) -> Result<(), UserError> {
        let mut chain = vec![pool.as_str()];
        for ancestor in self.pool_and_ancestors(pool).skip(1) {
            chain.push(ancestor.as_str());
            if ancestor == pool {
                return Err(UserError::new(format!(
                    "the pools form a cycle: {}",
                    chain.join(" > ")
                )));
            }
        }
        Ok(())
    }

    fn check_scores(&self) -> Result<(), PolicyError> {
        let scores = &self.scores;
        let max_penalty = Points::whole(-20);
        let zero = Points(0);
        for (key, value, min, max) in [
            ("success", scores.success, zero, Points::MAX),
            ("node_fault", scores.node_fault, max_penalty, zero),
            ("refused_connection", scores.refused_connection, max_penalty, zero),
            ("timeout", scores.timeout, max_penalty, zero),
            ("slow_start", scores.slow_start, max_penalty, zero),
            ("in_flight", scores.in_flight, Points::MIN, zero),
            ("cached", scores.cached, zero, Points::MAX),
            ("throttle", scores.throttle, zero, Points::MAX_THROTTLE),
            ("back_off_base", scores.back_off_base, Points::whole(1), Points::MAX),
        ] {
            check_range(&format!("scores.{key}"), value, min, max)?;
        }
        check_range("scores.slow_after", scores.slow_after, Seconds(1), Seconds::days(1))?;
        check_range("scores.half_life", scores.half_life, Seconds(1), Seconds::days(30))?;
        check_range(
            "scores.longest_back_off",
            scores.longest_back_off,
            Seconds(0),
            Seconds::days(1),
        )
    }

    fn check_health(&self) -> Result<(), PolicyError> {
        let health = &self.health;
        let in_two_lists = |key: &str, xid: &u32| {
            PolicyError::new(key, UserError::new(format!("Xid {xid} is in two lists")))
        };
        if let Some(xid) = health.quarantine_xids.intersection(&health.fail_job_xids).next() {
            return Err(in_two_lists("health.fail_job_xids", xid));
        }
        let mut acted_on = health.quarantine_xids.union(&health.fail_job_xids);
        if let Some(xid) = acted_on.find(|xid| health.ignore_xids.contains(xid)) {
            return Err(in_two_lists("health.ignore_xids", xid));
        }
        check_range("health.hold_after", health.hold_after, 0, 1000)?;
        check_range("health.most_quarantined_percent", health.most_quarantined_percent, 0, 100)
    }

    fn check_class(&self, name: &ClassName, class: &Class) -> Result<(), PolicyError> {
        let key = |key: &str| format!("classes.{name}.{key}");
        self.require_pool(&key("pool"), &class.pool)?;
        for pool in &class.other_pools {
            self.require_pool(&key("other_pools"), pool)?;
        }
        check_range(&key("weight"), class.weight, 1, 1_000_000)?;
        check_range(&key("keep_percent"), class.keep_percent, 0, 90)?;
        let max_time = class.max_time.unwrap_or(limits::TIME);
        check_range(&key("max_time"), max_time, Seconds(1), limits::TIME)?;
        check_range(
            &key("default_time"),
            class.default_time.unwrap_or(max_time),
            Seconds(1),
            max_time,
        )?;
        check_range(&key("max_shell_time"), class.max_shell_time, Seconds(1), limits::TIME)?;
        check_range(
            &key("default_shell_time"),
            class.default_shell_time,
            Seconds(1),
            limits::TIME,
        )?;
        check_range(&key("max_ahead"), class.max_ahead, Seconds(0), limits::TIME)?;
        check_range(&key("packing.under_percent"), class.packing.under_percent, 10, 200)?;
        check_range(&key("idle.below_percent"), class.idle.below_percent, 1, 100)?;
        if let Some(stop_after) = class.idle.stop_after
            && class.idle.warn_after.is_none_or(|warn_after| warn_after >= stop_after)
        {
            let error = UserError::new("a job is warned before it is stopped")
                .hint("set `idle.warn_after` to less than this");
            return Err(PolicyError::new(key("idle.stop_after"), error));
        }
        check_range(&key("brakes.initial_cap"), class.brakes.initial_cap, 0, limits::ARRAY_TASKS)?;
        check_range(
            &key("brakes.prove_after"),
            class.brakes.prove_after,
            Seconds(1),
            limits::TIME,
        )?;
        check_range(&key("brakes.fudge"), class.brakes.fudge, Seconds(0), limits::TIME)
    }
}
