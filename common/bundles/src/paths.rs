//! Which paths a pattern matches, and which links stay inside a directory. No I/O.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    ops::RangeInclusive,
    path::{Component, Path, PathBuf},
};

use remuda_common::base::wildcard::matches_wildcard;

/// How a path relates to a pattern, from the worst match to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Neither the path nor anything under it can match.
    Apart,
    /// The path does not match, but something under it may.
    OnTheWay,
    /// The path matches, or is under a directory that matches.
    Inside,
}

/// The positions in a pattern that can be reached from `start` by letting each `**` match nothing.
fn skipping_globstars(parts: &[Cow<'_, str>], start: usize) -> RangeInclusive<usize> {
    let globstars = parts[start..].iter().take_while(|part| *part == "**").count();
    start..=start + globstars
}

/// Matches a path against a pattern, in which `*` is any part of a name and `**` is any run of
/// directories.
pub fn reach(pattern: &Path, path: &Path) -> Reach {
    let parts: Vec<_> = pattern.iter().map(|part| part.to_string_lossy()).collect();
    let end = parts.len();
    // Every position in the pattern that the names so far can lead to.
    let mut positions: BTreeSet<usize> = skipping_globstars(&parts, 0).collect();
    for name in path {
        if positions.contains(&end) {
            break;
        }
        let name = name.to_string_lossy();
        let mut next_positions = BTreeSet::new();
        for position in positions {
            if parts[position] == "**" {
                next_positions.extend(skipping_globstars(&parts, position));
            } else if matches_wildcard(&parts[position], &name) {
                next_positions.extend(skipping_globstars(&parts, position + 1));
            }
        }
        positions = next_positions;
    }
    if positions.contains(&end) {
        Reach::Inside
    } else if positions.is_empty() {
        Reach::Apart
    } else {
        Reach::OnTheWay
    }
}

/// Whether a pattern has a part of its own for the last name of `path`, and so would go through a link
/// there. As in a shell, `**` goes through no link.
pub(crate) fn names_a_step(pattern: &Path, path: &Path) -> bool {
    let fixed_parts = pattern.iter().take_while(|part| *part != "**").count();
    path.iter().count() <= fixed_parts && reach(pattern, path) != Reach::Apart
}

/// Rewrites a link's target as a relative path that has `..` only at its start. No chain of such links
/// can lead out of the root. Gives `None` if the target is outside the root.
///
/// `link` is relative to the root, and `roots` are the absolute paths by which the root is known.
pub(crate) fn inner_link(link: &Path, target: &Path, roots: &[PathBuf]) -> Option<PathBuf> {
    let directory = link.parent()?;
    let from_root = if target.is_absolute() {
        roots.iter().find_map(|root| target.strip_prefix(root).ok())?.to_owned()
    } else {
        directory.join(target)
    };
    let mut resolved = PathBuf::new();
    for component in from_root.components() {
        match component {
            Component::ParentDir if resolved.as_os_str().is_empty() => return None,
            Component::ParentDir => {
                resolved.pop();
            }
            Component::Normal(name) => resolved.push(name),
            _ => {}
        }
    }
    let shared_depth = directory.iter().zip(&resolved).take_while(|(a, b)| a == b).count();
    let mut relative: PathBuf = directory.iter().skip(shared_depth).map(|_| "..").collect();
    relative.extend(resolved.iter().skip(shared_depth));
    Some(if relative.as_os_str().is_empty() { ".".into() } else { relative })
}
