//! Small tools that every other module may use.

pub(crate) mod lookup;
pub(crate) mod shell;
