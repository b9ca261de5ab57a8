//! Decides which nodes a pool selects.

use std::collections::BTreeSet;

use super::Pool;
use crate::{
    base::{
        error::{UserError, quoted},
        hostlist,
        ids::NodeName,
        limits,
        wildcard::matches_wildcard,
    },
    node::inventory::Labels,
};

const MAX_PATTERNS: usize = 64;

/// A pool's `nodes` and `labels`, prepared for matching. A node is selected if its name matches, or
/// if it has all of the labels.
#[derive(Debug, Default, Clone)]
pub struct Selector {
    names: BTreeSet<String>,
    patterns: Vec<String>,
    labels: Labels,
}

impl Selector {
    /// Expands the pool's ranges. Fails on an invalid name or pattern, or on too many.
    pub fn new(pool: &Pool) -> Result<Self, UserError> {
        let entries = hostlist::expand_ranges(&pool.nodes.join(","))?;
        let is_valid = |entry: &str| entry.replace(['*', '?'], "x").parse::<NodeName>().is_ok();
        if let Some(bad) = entries.iter().find(|entry| !is_valid(entry)) {
            return Err(UserError::new(format!("{} is no node name or pattern", quoted(bad)))
                .hint("write names, ranges such as `gpu[01-08]`, or patterns with `*` and `?`"));
        }
        let (patterns, names): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.contains(['*', '?']));
        if patterns.len() > MAX_PATTERNS {
            return Err(UserError::new(format!(
                "a pool has at most {MAX_PATTERNS} patterns, and {} names",
                limits::HOSTS
            )));
        }
        Ok(Self { names: names.into_iter().collect(), patterns, labels: pool.labels.clone() })
    }

    /// The number of nodes that are selected by their exact names.
    pub(super) fn name_count(&self) -> usize {
        self.names.len()
    }

    /// The first of this selector's names and patterns that `other` selects too.
    pub(super) fn first_overlap(&self, other: &Self) -> Option<&str> {
        let mut entries = self.names.iter().chain(&self.patterns).map(String::as_str);
        entries.find(|entry| other.matches_name(entry))
    }

    fn matches_name(&self, name: &str) -> bool {
        self.names.contains(name)
            || self.patterns.iter().any(|pattern| matches_wildcard(pattern, name))
    }

    pub(super) fn matches_labels(&self, labels: &Labels) -> bool {
        !self.labels.is_empty()
            && self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub fn selects(&self, node: &NodeName, labels: &Labels) -> bool {
        self.matches_name(node.as_str()) || self.matches_labels(labels)
    }
}
