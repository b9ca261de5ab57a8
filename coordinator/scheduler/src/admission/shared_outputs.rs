//! Refuses outputs in a shared directory that could be another task's.
//!
//! A node collects what has changed at a task's output paths while the task ran. It cannot tell who
//! has made the change, so no two tasks that may run at once can have the same paths.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use remuda_common::{
    base::{error::UserError, ids::JobId, wildcard::matches_wildcard},
    job::spec::{Accepted, JobSpec},
};

use crate::state::State;

const WILDCARDS: [char; 2] = ['*', '?'];

/// Checks that each task of an array has output paths of its own.
pub(super) fn check_array(spec: &JobSpec) -> Result<(), UserError> {
    let is_shared = spec.roles.iter().any(|role| spec.files.shared_base(role).is_some());
    if !is_shared || spec.array.as_ref().is_none_or(|array| array.count() < 2) {
        return Ok(());
    }
    for output in &spec.files.outputs {
        let text = output.to_string();
        // With a wildcard beside the index, task 1 would also collect the files of task 11.
        let is_own = text.match_indices("%a").any(|(at, index)| {
            !text[..at].ends_with(WILDCARDS) && !text[at + index.len()..].starts_with(WILDCARDS)
        });
        if !is_own {
            return Err(UserError::new(format!(
                "the array's tasks run in one shared directory, so each would collect the others' {output}"
            ))
            .hint("put the task's index in the path as `%a`, with no `*` next to it; or give each task its own directory with `--upload .`"));
        }
    }
    Ok(())
}

/// Checks that no job of the user's that may run beside this one collects the same files.
pub(super) fn check_other_jobs(state: &State, new: &Accepted) -> Result<(), UserError> {
    let own_paths = shared_paths(&new.spec, state.next_job_id());
    if own_paths.is_empty() {
        return Ok(());
    }
    let earlier = jobs_that_end_first(state, &new.spec);
    for other in state.jobs_of(&new.user.name, JobId::NONE) {
        if other.finish.is_some() || earlier.contains(&other.id) {
            continue;
        }
        let id = other.id;
        for theirs in shared_paths(&other.accepted.spec, id) {
            if let Some(path) = own_paths.iter().find(|own| may_overlap(own, &theirs)) {
                return Err(UserError::new(format!(
                    "job {id} has not ended and also collects {}, so each job could get the other's files",
                    path.display()
                ))
                .hint(format!("put the job's id in the path as `%j`, run in a copy with `--upload .`, or wait with `--after-any {id}`")));
            }
        }
    }
    Ok(())
}

/// The patterns of a job's outputs that are in shared directories, as paths on a node.
fn shared_paths(spec: &JobSpec, id: JobId) -> BTreeSet<PathBuf> {
    let mut paths = BTreeSet::new();
    for output in &spec.files.outputs {
        for base in spec.roles.iter().filter_map(|role| spec.files.shared_base_on_node(role)) {
            paths.insert(base.join(output.filled(&id.to_string(), "*").path()));
        }
    }
    paths
}

/// The jobs that a job waits for, directly or through others.
fn jobs_that_end_first(state: &State, spec: &JobSpec) -> BTreeSet<JobId> {
    let mut found = BTreeSet::new();
    let mut to_visit = vec![spec];
    while let Some(spec) = to_visit.pop() {
        if spec.after.any_one && spec.after.jobs.len() > 1 {
            continue;
        }
        for dependency in &spec.after.jobs {
            if found.insert(dependency.job) {
                to_visit.extend(state.job(dependency.job).map(|job| &job.accepted.spec));
            }
        }
    }
    found
}

/// Whether one file could match both patterns. A pattern also matches all that is under a match.
fn may_overlap(left: &Path, right: &Path) -> bool {
    for (left_name, right_name) in left.iter().zip(right) {
        if left_name == "**" || right_name == "**" {
            let last_name = |path: &Path| path.iter().next_back().unwrap_or_default().to_owned();
            return names_may_overlap(
                &last_name(left).to_string_lossy(),
                &last_name(right).to_string_lossy(),
            );
        }
        if !names_may_overlap(&left_name.to_string_lossy(), &right_name.to_string_lossy()) {
            return false;
        }
    }
    true
}

/// The text of a pattern before its first wildcard and after its last. `None` if it has no wildcard.
fn literal_ends(pattern: &str) -> Option<(&str, &str)> {
    Some((pattern.split_once(WILDCARDS)?.0, pattern.rsplit_once(WILDCARDS)?.1))
}

fn names_may_overlap(left: &str, right: &str) -> bool {
    match (literal_ends(left), literal_ends(right)) {
        (None, None) => left == right,
        (Some(_), None) => matches_wildcard(left, right),
        (None, Some(_)) => matches_wildcard(right, left),
        (Some((left_start, left_end)), Some((right_start, right_end))) => {
            (left_start.starts_with(right_start) || right_start.starts_with(left_start))
                && (left_end.ends_with(right_end) || right_end.ends_with(left_end))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_overlap_only_if_one_file_could_match_both() {
        for (left, right, expected) in [
            ("/d/model.pt", "/d/model.pt", true),
            ("/d/out", "/d/out/7/x", true),
            ("/d/*.pt", "/d/model.pt", true),
            ("/d/a-*", "/d/*.pt", true),
            ("/d/**/*.pt", "/d/runs/best.pt", true),
            ("/d/out-1", "/d/out-12", false),
            ("/d/*.pt", "/d/*.json", false),
            ("/d/out-1-*", "/d/out-2-*", false),
            ("/d/**/*.ipynb", "/d/model.pt", false),
            ("/d/**/*.pt", "/e/model.pt", false),
        ] {
            assert_eq!(may_overlap(left.as_ref(), right.as_ref()), expected, "{left} {right}");
            assert_eq!(may_overlap(right.as_ref(), left.as_ref()), expected, "{right} {left}");
        }
    }
}
