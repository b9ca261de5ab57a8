//! Which nodes a pool takes.

use std::collections::BTreeSet;

use super::Pool;
use crate::{
    base::{
        error::{UserError, quoted},
        hostlist,
        ids::NodeName,
        limits,
        wildcard::is_like,
    },
    node::inventory::Labels,
};

const MAX_PATTERNS: usize = 64;

/// A node is taken for its name, or for having all of the labels.
#[derive(Debug, Default, Clone)]
pub struct Selector {
    pub(super) names: BTreeSet<String>,
    pub(super) patterns: Vec<String>,
    labels: Labels,
}

impl Selector {
    pub fn new(pool: &Pool) -> Result<Self, UserError> {
        let words = hostlist::expand_ranges(&pool.nodes.join(","))?;
        if let Some(bad) =
            words.iter().find(|word| word.replace(['*', '?'], "x").parse::<NodeName>().is_err())
        {
            return Err(UserError::new(format!("{} is no node name or pattern", quoted(bad)))
                .hint("write names, ranges such as `gpu[01-08]`, or patterns with `*` and `?`"));
        }
        let (patterns, names): (Vec<_>, Vec<_>) =
            words.into_iter().partition(|word| word.contains(['*', '?']));
        if patterns.len() > MAX_PATTERNS {
            return Err(UserError::new(format!(
                "a pool has at most {MAX_PATTERNS} patterns, and {} names",
                limits::HOSTS
            )));
        }
        Ok(Self { names: names.into_iter().collect(), patterns, labels: pool.labels.clone() })
    }

    pub(super) fn takes_name(&self, name: &str) -> bool {
        self.names.contains(name) || self.patterns.iter().any(|pattern| is_like(pattern, name))
    }

    pub(super) fn takes_labels(&self, labels: &Labels) -> bool {
        !self.labels.is_empty()
            && self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub fn takes(&self, node: &NodeName, labels: &Labels) -> bool {
        self.takes_name(node.as_str()) || self.takes_labels(labels)
    }
}
