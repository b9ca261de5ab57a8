//! What makes a policy unsound, whatever cluster it is for.

use std::fmt::Display;

use super::{Class, Policy, Selector, keys::unknown};
use crate::{
    base::{
        error::UserError,
        ids::{ClassName, PoolName},
        limits,
        units::Seconds,
    },
    node::score::Points,
};

/// A mistake, and the dotted key that it is in.
#[derive(Debug)]
pub struct PolicyError {
    pub key: String,
    pub mistake: UserError,
}

impl PolicyError {
    pub fn in_two_pools(node: impl Display, first: &PoolName, second: &PoolName) -> Self {
        let mistake = UserError::new(format!("{node} is in two pools, {first} and {second}"))
            .hint("a node has one pool; fair-share work of a parent uses its sub-pools anyway");
        Self { key: format!("pools.{second}.nodes"), mistake }
    }
}

fn fault<T>(key: impl Into<String>, mistake: UserError) -> Result<T, PolicyError> {
    Err(PolicyError { key: key.into(), mistake })
}

fn within<T: PartialOrd + Display>(
    key: &str,
    value: T,
    least: T,
    most: T,
) -> Result<(), PolicyError> {
    if value >= least && value <= most {
        Ok(())
    } else {
        fault(key, UserError::new(format!("it is {value}, and must be from {least} to {most}")))
    }
}

impl Policy {
    pub fn check(&self) -> Result<(), PolicyError> {
        self.check_size().or_else(|error| fault("", error))?;
        within("reservations", self.reservations, 1, 100)?;
        within("patience", self.patience, 0, 1_000_000)?;
        within("min_run", self.min_run, Seconds(0), limits::TIME)?;
        within("half_life", self.half_life, Seconds(1), limits::TIME)?;
        // With no class of that name, a job must name its own.
        if self.default_class != ClassName::default() {
            self.require_class("default_class", &self.default_class)?;
        }
        self.check_scores()?;
        self.check_health()?;
        self.check_pools()?;
        self.classes.iter().try_for_each(|(name, class)| self.check_class(name, class))?;
        for (user, terms) in &self.users {
            let (key, Some(name)) = (format!("users.{user}.class"), &terms.class) else { continue };
            let class = self.require_class(&key, name)?;
            // Who is in a group is known only when they submit.
            if !class.authorises(user, &class.groups().cloned().collect()) {
                return fault(
                    key,
                    UserError::new(format!("{user} is not among the users of class {name}")),
                );
            }
        }
        Ok(())
    }

    pub fn class(&self, name: &ClassName) -> Result<&Class, UserError> {
        let known = self.classes.keys().map(ClassName::as_str);
        self.classes.get(name).ok_or_else(|| unknown("class", name.as_str(), known))
    }

    fn require_class(&self, key: &str, name: &ClassName) -> Result<&Class, PolicyError> {
        self.class(name).or_else(|error| fault(key, error))
    }

    fn require_pool(&self, key: &str, name: &PoolName) -> Result<(), PolicyError> {
        if self.pools.contains_key(name) {
            Ok(())
        } else {
            fault(key, unknown("pool", name.as_str(), self.pools.keys().map(PoolName::as_str)))
        }
    }

    fn check_pools(&self) -> Result<(), PolicyError> {
        let mut earlier: Vec<(&PoolName, Selector)> = Vec::new();
        for (name, pool) in &self.pools {
            let key = |key: &str| format!("pools.{name}.{key}");
            pool.parent.iter().try_for_each(|parent| self.require_pool(&key("parent"), parent))?;
            if let Some(length) = self.lineage(name).skip(1).position(|above| above == name) {
                let cycle: Vec<&str> =
                    self.lineage(name).take(length + 2).map(PoolName::as_str).collect();
                return fault(
                    key("parent"),
                    UserError::new(format!("the pools form a cycle: {}", cycle.join(" > "))),
                );
            }
            within(&key("quantum"), pool.quantum, Default::default(), limits::MEMORY)?;
            let own = Selector::new(pool).or_else(|error| fault(key("nodes"), error))?;
            if earlier.iter().map(|(_, other)| other.names.len()).sum::<usize>() + own.names.len()
                > 2 * limits::HOSTS
            {
                return fault(
                    key("nodes"),
                    UserError::new(format!("the pools name more than {} nodes", 2 * limits::HOSTS)),
                );
            }
            for (first, other) in &earlier {
                let shared = |a: &Selector, b: &Selector| {
                    a.names.iter().chain(&a.patterns).find(|word| b.takes_name(word)).cloned()
                };
                if let Some(node) = shared(&own, other).or_else(|| shared(other, &own)) {
                    return Err(PolicyError::in_two_pools(node, first, name));
                }
                if other.takes_labels(&pool.labels) || own.takes_labels(&self.pools[*first].labels)
                {
                    return Err(PolicyError {
                        key: key("labels"),
                        ..PolicyError::in_two_pools("a node with these labels", first, name)
                    });
                }
            }
            earlier.push((name, own));
        }
        Ok(())
    }

    fn check_scores(&self) -> Result<(), PolicyError> {
        let scores = &self.scores;
        let worst = Points::whole(-20);
        let none = Points(0);
        for (key, value, least, most) in [
            ("success", scores.success, none, Points::MOST),
            ("node_fault", scores.node_fault, worst, none),
            ("refused_connection", scores.refused_connection, worst, none),
            ("timeout", scores.timeout, worst, none),
            ("slow_start", scores.slow_start, worst, none),
            ("in_flight", scores.in_flight, Points::LEAST, none),
            ("cached", scores.cached, none, Points::MOST),
            ("throttle", scores.throttle, none, Points::MAX_THROTTLE),
            ("back_off_base", scores.back_off_base, Points::whole(1), Points::MOST),
        ] {
            within(&format!("scores.{key}"), value, least, most)?;
        }
        within("scores.slow_after", scores.slow_after, Seconds(1), Seconds::days(1))?;
        within("scores.half_life", scores.half_life, Seconds(1), Seconds::days(30))?;
        within("scores.longest_back_off", scores.longest_back_off, Seconds(0), Seconds::days(1))
    }

    fn check_health(&self) -> Result<(), PolicyError> {
        let health = &self.health;
        let in_two = health
            .quarantine_xids
            .intersection(&health.fail_job_xids)
            .map(|xid| ("fail_job_xids", xid));
        let graver = health.quarantine_xids.union(&health.fail_job_xids);
        let ignored =
            graver.filter(|xid| health.ignore_xids.contains(xid)).map(|xid| ("ignore_xids", xid));
        if let Some((key, xid)) = in_two.chain(ignored).next() {
            return fault(
                format!("health.{key}"),
                UserError::new(format!("Xid {xid} is in two lists")),
            );
        }
        within("health.hold_after", health.hold_after, 0, 1000)?;
        within("health.most_quarantined_percent", health.most_quarantined_percent, 0, 100)
    }

    fn check_class(&self, name: &ClassName, class: &Class) -> Result<(), PolicyError> {
        let key = |key: &str| format!("classes.{name}.{key}");
        self.require_pool(&key("pool"), &class.pool)?;
        class
            .other_pools
            .iter()
            .try_for_each(|pool| self.require_pool(&key("other_pools"), pool))?;
        within(&key("weight"), class.weight, 1, 1_000_000)?;
        within(&key("keep_percent"), class.keep_percent, 0, 90)?;
        let longest = class.max_time.unwrap_or(limits::TIME);
        within(&key("max_time"), longest, Seconds(1), limits::TIME)?;
        within(&key("default_time"), class.default_time.unwrap_or(longest), Seconds(1), longest)?;
        within(&key("max_shell_time"), class.max_shell_time, Seconds(1), limits::TIME)?;
        within(&key("default_shell_time"), class.default_shell_time, Seconds(1), limits::TIME)?;
        within(&key("max_ahead"), class.max_ahead, Seconds(0), limits::TIME)?;
        within(&key("packing.under_percent"), class.packing.under_percent, 10, 200)?;
        within(&key("idle.below_percent"), class.idle.below_percent, 1, 100)?;
        if class
            .idle
            .stop_after
            .is_some_and(|stop| class.idle.warn_after.is_none_or(|warn| warn >= stop))
        {
            let error = UserError::new("a job is warned before it is stopped")
                .hint("set `idle.warn_after` to less than this");
            return fault(key("idle.stop_after"), error);
        }
        within(&key("brakes.initial_cap"), class.brakes.initial_cap, 0, limits::ARRAY_TASKS)?;
        within(&key("brakes.prove_after"), class.brakes.prove_after, Seconds(1), limits::TIME)?;
        within(&key("brakes.fudge"), class.brakes.fudge, Seconds(0), limits::TIME)
    }
}
