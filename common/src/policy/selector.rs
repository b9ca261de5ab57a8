//! Which nodes a pool takes.

use std::collections::BTreeSet;

use super::Pool;
use crate::{
    hostlist,
    ids::NodeName,
    inventory::Labels,
    limits,
    mistake::{Mistake, quoted},
};

const MOST_PATTERNS: usize = 64;

/// A node is taken for its name, or for having all of the labels.
#[derive(Debug, Default, Clone)]
pub struct Selector {
    pub(super) names: BTreeSet<String>,
    pub(super) patterns: Vec<String>,
    labels: Labels,
}

/// `*` stands for any text, and `?` for one character.
pub fn is_like(pattern: &str, name: &str) -> bool {
    // Which beginnings of the name the pattern so far can stand for.
    let mut reached: Vec<bool> = (0..=name.len()).map(|length| length == 0).collect();
    for wanted in pattern.bytes() {
        let mut before = reached[0];
        reached[0] &= wanted == b'*';
        for (at, byte) in name.bytes().enumerate() {
            let here = reached[at + 1];
            reached[at + 1] = match wanted {
                b'*' => here || reached[at],
                _ => before && (wanted == b'?' || wanted == byte),
            };
            before = here;
        }
    }
    reached[name.len()]
}

impl Selector {
    pub fn new(pool: &Pool) -> Result<Self, Mistake> {
        let words = hostlist::expand_ranges(&pool.nodes.join(","))?;
        if let Some(bad) =
            words.iter().find(|word| word.replace(['*', '?'], "x").parse::<NodeName>().is_err())
        {
            return Err(Mistake::new(format!("{} is no node name or pattern", quoted(bad)))
                .hint("write names, ranges such as `gpu[01-08]`, or patterns with `*` and `?`"));
        }
        let (patterns, names): (Vec<_>, Vec<_>) =
            words.into_iter().partition(|word| word.contains(['*', '?']));
        if patterns.len() > MOST_PATTERNS {
            return Err(Mistake::new(format!(
                "a pool has at most {MOST_PATTERNS} patterns, and {} names",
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
