//! The one table of job settings. The command line's flags, the keys of a job file and the fields of
//! the portal's form are all made from it.
//!
//! To add a setting:
//!
//! 1. Add its field to `JobSpec` or `RoleSpec`, in `remuda_common::job::spec`.
//! 2. Add a [`Setting`] to the file here that suits it, and list it in that file's `GROUP`.
//! 3. Give it a sample value in `tests.rs`, and a row in docs/reference/job-settings.md. The tests fail
//!    until both exist.

pub mod failures;
pub mod files;
pub mod program;
pub mod queue;
pub mod resources;
mod setting;
mod show;
pub mod tasks;
#[cfg(test)]
mod tests;

pub use self::setting::{Accessor, Field, Flag, Key, Offer, Scope, Setting, Widget};

/// Settings that `--help` shows under one heading.
pub struct Group {
    pub heading: &'static str,
    pub settings: &'static [Setting],
}

pub const GROUPS: &[Group] =
    &[program::GROUP, resources::GROUP, tasks::GROUP, queue::GROUP, files::GROUP, failures::GROUP];

/// Every setting, in the order in which values are applied. So `git` comes before its `ref`.
pub fn all() -> impl DoubleEndedIterator<Item = &'static Setting> {
    GROUPS.iter().flat_map(|group| group.settings)
}
