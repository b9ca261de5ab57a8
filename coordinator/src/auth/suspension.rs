//! The access that a restore or a repair has brought back, and that is suspended until an admin has
//! reviewed it. Any of it may have been taken away in the lost time.

use std::collections::BTreeSet;

use remuda_common::base::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::accounts::TokenHash;

/// While there is one, only root on a head and the holders of newer tokens may call the cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Suspension {
    /// The time that the cluster has gone back to, if that is known.
    pub as_of: Option<Timestamp>,
    /// The tokens that were brought back. One that root makes during the review is not among them.
    pub tokens: BTreeSet<TokenHash>,
}
