//! The policy as decisions read it: pools and classes by number, and the rules for each job.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use remuda_common::{
    base::{
        ids::{BookingId, ClassName, NodeName, PoolName},
        units::Bytes,
    },
    job::spec::JobSpec,
    node::inventory::Labels,
    policy::{Class, ClassPolicy, Policy, Preempt, Selector},
};

/// Pools are numbered depth first, so a pool and all under it are a range.
pub(crate) type PoolIndex = usize;

/// A class's position in `CompiledPolicy::classes`.
pub(crate) type ClassIndex = usize;

/// One pool of the policy.
#[derive(Clone)]
pub(crate) struct PoolRules {
    pub name: PoolName,
    /// The pool and all its sub-pools.
    pub reach: Range<PoolIndex>,
    pub depth: usize,
    /// The pool's topmost ancestor. Pools under different roots are scheduled apart.
    pub root: PoolIndex,
    pub quantum: Bytes,
    selector: Selector,
}

/// The policy, with its pools and classes numbered. Variables of this type are called `rules`.
#[derive(Clone)]
pub(crate) struct CompiledPolicy {
    pub policy: Arc<Policy>,
    pub pools: Vec<PoolRules>,
    /// Sorted by name.
    pub classes: Vec<(ClassName, Class)>,
    /// The classes for which room is kept.
    pub classes_with_kept_room: Vec<ClassIndex>,
}

/// The kinds of work, in the order in which they are served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WorkKind {
    Booked,
    Regular,
    Opportunistic,
}

/// Work of a lower tier is served first, whatever anyone holds.
pub(crate) type Tier = (WorkKind, Reverse<i32>);

/// Work that is served together. The first three fields give the order, so the classes of a
/// sub-pool go before the classes that only spill into it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ShareGroup {
    pub kind: WorkKind,
    pub priority: Reverse<i32>,
    pub depth: Reverse<usize>,
    /// The pool that the group's share is a part of.
    pub pool: PoolIndex,
    pub class: ClassIndex,
}

impl ShareGroup {
    pub fn tier(self) -> Tier {
        (self.kind, self.priority)
    }
}

/// The nodes that a job may use, and how.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeScope {
    pub pool_name: PoolName,
    pub pool: PoolIndex,
    /// How many of the pools that follow `pool` the job may spill into.
    pub sub_pools: usize,
    /// If set, the job uses this booking's nodes in place of any pool.
    pub booking: Option<BookingId>,
    pub whole_nodes: bool,
}

impl CompiledPolicy {
    /// The policy must have passed its check.
    pub fn new(policy: Arc<Policy>) -> Self {
        let pools = compile_pools(&policy);
        let classes: Vec<_> = policy.classes.clone().into_iter().collect();
        let classes_with_kept_room =
            (0..classes.len()).filter(|&class| classes[class].1.keep_percent > 0).collect();
        Self { policy, pools, classes, classes_with_kept_room }
    }

    pub fn pool(&self, name: &PoolName) -> PoolIndex {
        self.pools.iter().position(|pool| pool.name == *name).unwrap_or(0)
    }

    /// The pools whose selectors match a node. More than one is an error in the policy.
    pub fn pools_that_take(
        &self,
        node: &NodeName,
        labels: &Labels,
    ) -> impl Iterator<Item = PoolIndex> {
        (0..self.pools.len()).filter(move |&pool| self.pools[pool].selector.selects(node, labels))
    }

    pub fn pool_of(&self, node: &NodeName, labels: &Labels) -> PoolIndex {
        self.pools_that_take(node, labels).next().unwrap_or_else(|| self.pool(&PoolName::default()))
    }

    /// Looks a class up. A class that has jobs or bookings cannot be removed, so theirs is always
    /// found.
    pub fn class(&self, name: &ClassName) -> (ClassIndex, &Class) {
        let position = self.classes.binary_search_by_key(&name, |(name, _)| name).unwrap_or(0);
        (position, &self.classes[position].1)
    }

    pub fn class_of(&self, spec: &JobSpec) -> (ClassIndex, &Class) {
        self.class(spec.class.as_ref().unwrap_or(&self.policy.default_class))
    }

    pub fn group(
        &self,
        kind: WorkKind,
        class: ClassIndex,
        chosen: Option<PoolIndex>,
    ) -> ShareGroup {
        let terms = &self.classes[class].1;
        let class_pool = self.pool(&terms.pool);
        // Picking a sub-pool must not win a second share.
        let is_apart = |pool: &PoolIndex| {
            terms.policy != ClassPolicy::FairShare || !self.pools[class_pool].reach.contains(pool)
        };
        let pool = chosen.filter(is_apart).unwrap_or(class_pool);
        ShareGroup {
            kind,
            priority: Reverse(terms.priority),
            depth: Reverse(self.pools[pool].depth),
            pool,
            class,
        }
    }

    pub fn root_pool_of(&self, group: ShareGroup) -> PoolIndex {
        self.pools[group.pool].root
    }

    /// The pools that a group's share is taken from. Only fair-share work spills into sub-pools.
    pub fn reach_of(&self, group: ShareGroup) -> Range<PoolIndex> {
        match self.classes[group.class].1.policy {
            ClassPolicy::FairShare => self.pools[group.pool].reach.clone(),
            _ => group.pool..group.pool + 1,
        }
    }

    pub fn group_of(&self, spec: &JobSpec) -> ShareGroup {
        let kind = match spec {
            JobSpec { booking: Some(_), .. } => WorkKind::Booked,
            JobSpec { opportunistic: true, .. } => WorkKind::Opportunistic,
            _ => WorkKind::Regular,
        };
        self.group(kind, self.class_of(spec).0, spec.pool.as_ref().map(|pool| self.pool(pool)))
    }

    pub fn scope_of(&self, spec: &JobSpec) -> NodeScope {
        let class = self.class_of(spec).1;
        let pool_name = spec.pool.as_ref().unwrap_or(&class.pool).clone();
        let pool = self.pool(&pool_name);
        let spills = self.is_preemptible(spec);
        NodeScope {
            pool_name,
            pool,
            sub_pools: if spills { self.pools[pool].reach.len() - 1 } else { 0 },
            booking: spec.booking,
            whole_nodes: spec.exclusive
                || (class.policy == ClassPolicy::Reserve
                    && spec.booking.is_none()
                    && !spec.opportunistic),
        }
    }

    pub fn is_preemptible(&self, spec: &JobSpec) -> bool {
        let is_fair = self.class_of(spec).1.policy == ClassPolicy::FairShare;
        spec.opportunistic || (is_fair && !spec.no_preempt && !spec.shell && spec.booking.is_none())
    }

    /// The class priority above which other work displaces the job. `None` if nothing does.
    pub fn yields_above(&self, spec: &JobSpec) -> Option<i32> {
        let by_priority = self.policy.preempt >= Preempt::Priority && self.is_preemptible(spec);
        if spec.opportunistic {
            Some(i32::MIN)
        } else {
            by_priority.then(|| self.class_of(spec).1.priority)
        }
    }
}

/// Numbers the pools depth first, by sorting their paths from the root.
fn compile_pools(policy: &Policy) -> Vec<PoolRules> {
    let mut paths: Vec<Vec<&PoolName>> = Vec::new();
    for name in policy.pools.keys() {
        let mut path: Vec<_> = policy.pool_and_ancestors(name).collect();
        path.reverse();
        paths.push(path);
    }
    paths.sort();
    let compile = |(position, path): (usize, &Vec<&PoolName>)| {
        let &name = path.last()?;
        let subtree = paths[position..].iter().take_while(|other| other.starts_with(path));
        // A pool with no quantum has that of its nearest ancestor.
        let mut upwards = path.iter().rev().filter_map(|name| policy.pools.get(name));
        let quantum = upwards.find(|pool| pool.quantum.0 > 0).map_or(Bytes(0), |pool| pool.quantum);
        Some(PoolRules {
            name: name.clone(),
            reach: position..position + subtree.count(),
            depth: path.len(),
            root: paths.partition_point(|other| other[0] < path[0]),
            quantum,
            selector: Selector::new(policy.pools.get(name)?).unwrap_or_default(),
        })
    };
    paths.iter().enumerate().filter_map(compile).collect()
}
