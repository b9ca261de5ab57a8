//! The newest desired set that this node has had, kept across restarts of the agent.
//!
//! A head that has been rolled back does not know the attempts that have started since, and would have
//! them stopped. Only this record tells it so.

use std::{fs, io};

use remuda_client::files::if_present;
use remuda_common::protocol::agent::LastSet;

use super::StateDir;

const FILE: &str = "last-set";

impl StateDir {
    /// The file is not synced, because it protects only containers, and those do not outlive a power cut.
    pub fn save_last_set(&self, set: &LastSet) -> io::Result<()> {
        fs::write(self.root.join(FILE), serde_json::to_vec(set)?)
    }

    /// Returns `None` if there is no record, or if a crash has cut it short.
    pub fn last_set(&self) -> io::Result<Option<LastSet>> {
        let saved = if_present(fs::read(self.root.join(FILE)))?;
        Ok(saved.and_then(|json| serde_json::from_slice(&json).ok()))
    }
}
