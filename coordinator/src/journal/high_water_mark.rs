//! How far this head has seen the journal go. The mark is kept beside NATS's store and not in it,
//! because a journal that has been cut short, or put back from an older copy, otherwise looks whole.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::base::ids::ClusterId;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

use super::{JournalError, registry::Registry};

pub(crate) const FILE: &str = "journal.mark";
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// A position in one cluster's journal.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct JournalPosition {
    cluster: ClusterId,
    incarnation: u32,
    sequence: u64,
}

impl JournalPosition {
    /// Returns `None` for a journal that has never had a leader.
    pub fn of(registry: &Registry, sequence: u64) -> Option<Self> {
        let (cluster, incarnation) = registry.identity.clone()?;
        Some(Self { cluster, incarnation, sequence })
    }
}

/// The furthest position that this head has seen, and the file that keeps it.
#[derive(Clone)]
pub(crate) struct HighWaterMark {
    file: PathBuf,
    position: watch::Sender<Option<JournalPosition>>,
}

impl HighWaterMark {
    /// Reads the file. A damaged file counts as none. This blocks.
    pub fn load(state_dir: &Path) -> anyhow::Result<Self> {
        let file = state_dir.join(FILE);
        let mut position = None;
        if let Some(content) = if_present(fs::read(&file))? {
            match serde_json::from_slice(&content) {
                Ok(saved) => position = Some(saved),
                Err(error) => tracing::warn!("{FILE} is written afresh: {error}"),
            }
        }
        Ok(Self { file, position: watch::Sender::new(position) })
    }

    /// Whether this head has ever seen a journal.
    pub fn is_set(&self) -> bool {
        self.position.borrow().is_some()
    }

    pub fn set(&self, position: Option<JournalPosition>) {
        let is_new = *self.position.borrow() != position;
        if is_new {
            self.position.send_replace(position);
        }
    }

    /// Fails if the journal, which ends at `found`, does not reach the mark.
    pub fn check(&self, found: Option<&JournalPosition>) -> Result<(), JournalError> {
        let Some(mark) = self.position.borrow().clone() else { return Ok(()) };
        let finding = match found.filter(|found| found.cluster == mark.cluster) {
            Some(found)
                if (found.incarnation, found.sequence) >= (mark.incarnation, mark.sequence) =>
            {
                return Ok(());
            }
            Some(found) if found.incarnation == mark.incarnation => format!(
                "the journal ends at record {}, though it has had {}",
                found.sequence, mark.sequence
            ),
            Some(_) => "the journal is one that has since been replaced".to_owned(),
            None => format!("NATS no longer has the journal of cluster {}", mark.cluster),
        };
        Err(JournalError::Corrupt(finding))
    }

    /// Saves the mark whenever it has moved, at most once in each interval.
    pub async fn keep_saved(self) -> anyhow::Result<()> {
        let mut positions = self.position.subscribe();
        // The mark may have moved before this task began.
        positions.mark_changed();
        let mut is_failing = false;
        loop {
            positions.changed().await?;
            let Some(position) = positions.borrow_and_update().clone() else { continue };
            let content = serde_json::to_vec(&position)?;
            let file = self.file.clone();
            let saved =
                tokio::task::spawn_blocking(move || files::replace(&file, &content, PRIVATE))
                    .await?;
            // A full disk must not stop the coordinator, and an older mark is still true.
            if let Err(error) = &saved
                && !is_failing
            {
                tracing::warn!("{error}");
            }
            is_failing = saved.is_err();
            sleep(SAVE_INTERVAL).await;
        }
    }

    /// Moves the mark along with the sequences that a leader writes, in the incarnation of `first`.
    pub async fn follow(
        self,
        first: JournalPosition,
        mut written: watch::Receiver<u64>,
    ) -> anyhow::Result<()> {
        loop {
            let sequence = *written.borrow_and_update();
            self.set(Some(JournalPosition { sequence, ..first.clone() }));
            sleep(SAVE_INTERVAL / 10).await;
            written.changed().await?;
        }
    }
}
