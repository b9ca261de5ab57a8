//! Which files are an attempt's outputs. Everything here blocks, and runs as the user in the directory
//! that has the files.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use remuda_bundles::{Error, Listing, Reach, Stamp, reach};
use remuda_common::{
    base::{error::UserError, limits},
    job::files::InnerPath,
};

use super::{baseline::Baseline, plan::Plan};

/// What an attempt has left.
pub(super) struct Outputs {
    pub listing: Listing,
    /// The output paths at which the job has written nothing.
    pub missing: Vec<InnerPath>,
    /// A file at one of those paths, which was there before the job started.
    pub older_file: Option<PathBuf>,
    /// The listing has files that no output path names.
    pub has_other_files: bool,
    /// Why the listing lacks the unverified checkpoint that the plan asks for.
    pub checkpoint_refusal: Option<UserError>,
}

fn list_matches(
    plan: &Plan,
    patterns: &[InnerPath],
    hidden: &[PathBuf],
    is_wanted: impl Fn(&Path, Option<Stamp>) -> bool,
) -> Result<Listing, Error> {
    let is_wanted = |path: &Path, stamp| !path.as_os_str().is_empty() && is_wanted(path, stamp);
    Listing::of_results(patterns, &plan.seen_as, hidden, limits::BUNDLE, plan.staged_at, is_wanted)
}

/// A listing with no entries.
pub(super) fn nothing(plan: &Plan) -> Result<Listing, Error> {
    list_matches(plan, &[], &[], |_, _| false)
}

fn is_match(pattern: &InnerPath, path: &Path) -> bool {
    reach(pattern.path(), path) == Reach::Inside
}

/// Whether a path in a workspace is no result, although it is new: the checkpoint is saved by itself,
/// the runtime makes mount points, and Python and git write caches when they only read.
fn is_by_product(plan: &Plan, path: &Path) -> bool {
    plan.checkpoint.as_ref().is_some_and(|(directory, _)| path.starts_with(directory.path()))
        || plan.mount_points.iter().any(|mount_point| path.starts_with(mount_point))
        || path.iter().any(|name| name == "__pycache__")
        || path == Path::new(".git/index")
}

/// Lists what matches `named`, and whatever else is new in the workspace. Returns `None` if nothing
/// else is, apart from directories.
fn list_with_changes(
    plan: &Plan,
    baseline: &Baseline,
    named: &[InnerPath],
) -> Result<Option<Listing>, Error> {
    let has_other_files = Cell::new(false);
    let listing = list_matches(plan, &[InnerPath::default()], &[], |path, stamp| {
        if named.iter().any(|pattern| is_match(pattern, path)) {
            return true;
        }
        let is_result = !is_by_product(plan, path) && baseline.is_written(path, plan.staged_at);
        if is_result && stamp.is_some() {
            has_other_files.set(true);
        }
        is_result
    })?;
    Ok(has_other_files.get().then_some(listing))
}

/// Lists an attempt's outputs.
///
/// An output path counts only if the job has written something there. In a shared directory, only
/// what the job has written is collected. In a workspace, so is the rest of what the path matches.
pub(super) fn list(plan: &Plan, baseline: &Baseline, hidden: &[PathBuf]) -> Result<Outputs, Error> {
    let is_shared = plan.shared.is_some();
    let written = RefCell::new(BTreeSet::new());
    let older_files = RefCell::new(BTreeMap::new());
    let mut listing = list_matches(plan, &plan.outputs, hidden, |path, stamp| {
        let is_new = baseline.given.is_new(path);
        for pattern in &plan.outputs {
            if written.borrow().contains(pattern) || !is_match(pattern, path) {
                continue;
            }
            if is_new {
                written.borrow_mut().insert(pattern);
            } else if stamp.is_some() {
                older_files.borrow_mut().entry(pattern).or_insert_with(|| path.to_owned());
            }
        }
        is_new || !is_shared
    })?;
    let is_found =
        |pattern: &InnerPath| written.borrow().contains(pattern) && listing.has(pattern.path());
    let (found, missing): (Vec<_>, Vec<_>) = plan.outputs.iter().cloned().partition(is_found);
    let older_file = missing.iter().find_map(|pattern| older_files.borrow().get(pattern).cloned());

    // If an output is missing, the result may well be in the workspace under another name.
    let keeps_all_changes = plan.outputs.is_empty() || (plan.owes_outputs && !missing.is_empty());
    let mut has_other_files = false;
    if !is_shared {
        let with_changes =
            if keeps_all_changes { list_with_changes(plan, baseline, &found)? } else { None };
        if let Some(with_changes) = with_changes {
            has_other_files = true;
            listing = with_changes;
        } else if missing.iter().any(|pattern| listing.has(pattern.path())) {
            listing = list_matches(plan, &found, hidden, |_, _| true)?;
        }
    }
    Ok(Outputs { listing, missing, older_file, has_other_files, checkpoint_refusal: None })
}
