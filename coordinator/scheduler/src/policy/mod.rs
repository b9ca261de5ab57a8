//! What admins have decided, in the form that the other parts read.

pub(crate) mod accounts;
pub(crate) mod compiled;
pub(crate) mod settings;
pub(crate) mod user_groups;
