//! How this head is doing, as it reports that to the leader and to clients.

use remuda_common::{
    VERSION,
    protocol::heads::{HeadId, HeadReport},
};
use tokio::sync::watch;

use crate::config::Config;

/// This head's current [`HeadReport`].
#[derive(Clone)]
pub(crate) struct HeadStatus(watch::Sender<HeadReport>);

impl HeadStatus {
    pub fn new(id: HeadId, config: &Config) -> Self {
        Self(watch::Sender::new(HeadReport {
            id,
            version: VERSION.to_owned(),
            settings: config.shared_settings(),
            trouble: Some("it is connecting to NATS".to_owned()),
            wants_snapshot: false,
        }))
    }

    pub fn report(&self) -> HeadReport {
        self.0.borrow().clone()
    }

    /// Sets why this head could not lead at the moment. Only the first of a run of troubles is logged.
    pub fn set_trouble(&self, trouble: impl Into<String>) {
        let trouble = trouble.into();
        self.0.send_modify(|report| {
            if report.trouble.is_none() {
                tracing::warn!("{trouble}");
            }
            report.trouble = Some(trouble);
        });
    }

    pub fn clear_trouble(&self) {
        self.0.send_modify(|report| report.trouble = None);
    }

    /// Asks the leader for a snapshot, which lets a standby skip a damaged part of the journal.
    pub fn set_wants_snapshot(&self, wants_snapshot: bool) {
        self.0.send_modify(|report| report.wants_snapshot = wants_snapshot);
    }
}
