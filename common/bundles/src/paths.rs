//! Which paths a pattern takes in, and which links stay inside a directory. No I/O.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use remuda_common::base::wildcard::is_like;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Apart,
    /// Something under it may match.
    OnTheWay,
    /// It matches, or is under a directory that does.
    Inside,
}

/// In a pattern, `*` is any part of a name, and `**` is any run of directories.
pub fn reach(pattern: &Path, path: &Path) -> Reach {
    let parts: Vec<_> = pattern.iter().map(|part| part.to_string_lossy()).collect();
    let is_run = |position: usize| parts.get(position).is_some_and(|part| part == "**");
    let onward =
        |from: usize| from..=(from..parts.len()).find(|at| !is_run(*at)).unwrap_or(parts.len());
    let mut positions = BTreeSet::from_iter(onward(0));
    for name in path.iter().map(|name| name.to_string_lossy()) {
        if positions.contains(&parts.len()) {
            break;
        }
        let matching = positions.iter().filter(|at| is_like(&parts[**at], &name));
        positions = matching.flat_map(|&at| onward(at + usize::from(!is_run(at)))).collect();
    }
    match positions.last() {
        None => Reach::Apart,
        Some(last) if *last == parts.len() => Reach::Inside,
        Some(_) => Reach::OnTheWay,
    }
}

/// A link's target with `..` only at its start, if it stays inside. No chain of such links can
/// lead out. `roots` are the absolute paths by which the directory is known.
pub(crate) fn inner_link(link: &Path, target: &Path, roots: &[PathBuf]) -> Option<PathBuf> {
    let directory = link.parent()?;
    let (mut place, rest) = if target.is_absolute() {
        (PathBuf::new(), roots.iter().find_map(|root| target.strip_prefix(root).ok())?)
    } else {
        (directory.to_owned(), target)
    };
    for part in rest.components() {
        match part {
            Component::ParentDir => place.pop().then_some(())?,
            Component::Normal(name) => place.push(name),
            _ => {}
        }
    }
    let shared = directory.iter().zip(&place).take_while(|(a, b)| a == b).count();
    let way = PathBuf::from_iter(
        directory.iter().skip(shared).map(|_| "..".as_ref()).chain(place.iter().skip(shared)),
    );
    Some(if way.as_os_str().is_empty() { ".".into() } else { way })
}
