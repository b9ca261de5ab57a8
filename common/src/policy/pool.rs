//! Pools: sets of nodes, which may be nested.

use serde::{Deserialize, Serialize};

use super::{Class, Policy};
use crate::{
    base::{ids::PoolName, units::Bytes},
    node::inventory::Labels,
};

/// A set of nodes. Each node is in exactly one pool.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub parent: Option<PoolName>,
    /// Selects nodes by name, by a range such as `gpu[01-08]`, or by a pattern with `*` and `?`.
    pub nodes: Vec<String>,
    /// Selects the nodes that have all of these labels.
    pub labels: Labels,
    /// Requests for memory are rounded up to a multiple of this size. With 0, the parent pool's
    /// quantum applies.
    pub quantum: Bytes,
}

impl Policy {
    /// Yields `pool`, then its parent, and so on. The iterator ends even if the pools form a cycle.
    pub fn pool_and_ancestors<'a>(
        &'a self,
        pool: &'a PoolName,
    ) -> impl Iterator<Item = &'a PoolName> {
        let parent = |pool: &&PoolName| self.pools.get(*pool)?.parent.as_ref();
        std::iter::successors(Some(pool), parent).take(self.pools.len() + 1)
    }

    /// Whether jobs of `class` may ask for `pool`.
    pub fn permits(&self, class: &Class, pool: &PoolName) -> bool {
        self.pools.contains_key(pool)
            && self
                .pool_and_ancestors(pool)
                .any(|ancestor| *ancestor == class.pool || class.other_pools.contains(ancestor))
    }
}
