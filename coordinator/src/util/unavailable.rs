//! The error of a part that cannot answer at the moment.

/// The leader or the name service cannot answer now, and a retry may succeed. A change that was
/// requested may or may not have been made.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unavailable(pub String);
