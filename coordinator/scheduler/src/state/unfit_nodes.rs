//! A job's record of the healthy nodes that could not start it.

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    job::ending::{Exit, NextTry},
};
use serde::{Deserialize, Serialize};

use crate::state::job::{Attempt, Job};

/// After this many failed starts or quick losses of a node, the job is probably the cause.
pub(crate) const MAX_ATTEMPTS: u32 = 5;

/// A job must fit one journal record, with the cause that each of these nodes gave.
const MAX_UNFIT_NODES: usize = 32;

const FIRST_PAUSE: Seconds = Seconds(5);

const PAUSE_GROWTH: u64 = 6;

/// For this long after the pause, the job tries only other nodes.
const OTHER_NODES_FIRST_FOR: Seconds = Seconds::minutes(5);

/// Why a job avoids a healthy node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UnfitNode {
    pub detail: String,
    /// When the job may try the node again, if the cause may pass.
    pub(super) until: Option<Timestamp>,
}

/// How long to wait before the next try, after this attempt could not start.
pub(crate) fn pause_after(attempt: &Attempt) -> Seconds {
    FIRST_PAUSE.share(PAUSE_GROWTH.pow(attempt.failed_starts.min(MAX_ATTEMPTS)), 1)
}

impl Job {
    pub(crate) fn on_failed_start(&mut self, at: Timestamp, attempt: &Attempt) {
        let Some(Exit::CannotStart { detail, next_try: Some(next_try) }) = &attempt.exit else {
            return;
        };
        let until = match next_try {
            NextTry::OnAnotherNode => None,
            NextTry::LaterElsewhere => Some(at + pause_after(attempt) + OTHER_NODES_FIRST_FOR),
            // No other node is left, so after the pause each gets another chance.
            NextTry::Later => return self.unfit_nodes.clear(),
            NextTry::WithCuda(_) | NextTry::ByInventory => return,
        };
        if self.unfit_nodes.len() >= MAX_UNFIT_NODES {
            self.unfit_nodes.pop_first();
        }
        self.unfit_nodes
            .insert(attempt.grant.node.clone(), UnfitNode { detail: detail.clone(), until });
    }

    /// When a node that could not start the job is next given another chance.
    pub(crate) fn next_unfit_expiry(&self) -> Option<Timestamp> {
        self.unfit_nodes.values().filter_map(|unfit| unfit.until).min()
    }

    pub(crate) fn expire_unfit_nodes(&mut self, at: Timestamp) {
        self.unfit_nodes.retain(|_, unfit| unfit.until.is_none_or(|until| until > at));
    }
}
