//! How far this head has seen the journal go, kept beside NATS's store and not in it. A journal that
//! has been cut short, or put back from an older copy, looks whole to anything else.

use std::{fs, path::Path, sync::Arc, time::Duration};

use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::base::ids::ClusterId;
use serde::{Deserialize, Serialize};

use crate::{
    Services,
    ha::ThisHead,
    journal::{append_log::Damage, record::Registry},
};

pub(crate) const FILE: &str = "journal.mark";
const SAVE_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    cluster: ClusterId,
    incarnation: u32,
    sequence: u64,
}

impl Mark {
    pub fn of(registry: &Registry, sequence: u64) -> Option<Self> {
        registry.identity.clone().map(|(cluster, incarnation)| Self {
            cluster,
            incarnation,
            sequence,
        })
    }

    /// This blocks.
    pub fn load(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        let content = if_present(fs::read(state_dir.join(FILE)))?;
        let read = |content: Vec<u8>| {
            serde_json::from_slice(&content)
                .inspect_err(|error| tracing::warn!("{FILE} is written afresh: {error}"))
        };
        Ok(content.and_then(|content| read(content).ok()))
    }

    pub fn check(&self, found: Option<&Self>) -> Result<(), Damage> {
        let Self { cluster, incarnation, sequence } = self;
        Err(Damage(match found.filter(|found| found.cluster == *cluster) {
            Some(found) if (found.incarnation, found.sequence) >= (*incarnation, *sequence) => {
                return Ok(());
            }
            Some(found) if found.incarnation == *incarnation => format!(
                "the journal ends at record {}, though it has had {sequence}",
                found.sequence
            ),
            Some(_) => "the journal is one that has since been replaced".to_owned(),
            None => format!("NATS no longer has the journal of cluster {cluster}"),
        }))
    }
}

pub(crate) async fn keep_on_disk(head: Arc<ThisHead>) -> anyhow::Result<()> {
    let mut marks = head.mark.subscribe();
    let mut is_failing = false;
    // It may have moved before this task has begun.
    marks.mark_changed();
    loop {
        marks.changed().await?;
        let Some(mark) = marks.borrow_and_update().clone() else { continue };
        let content = serde_json::to_vec(&mark)?;
        let path = head.config.state_dir.join(FILE);
        // A full disk must not stop the coordinator, and an older mark is still true.
        let saved =
            tokio::task::spawn_blocking(move || files::replace(&path, &content, PRIVATE)).await?;
        for () in saved.iter() {
            is_failing = false;
        }
        if let Some(error) = saved.err().filter(|_| !std::mem::replace(&mut is_failing, true)) {
            tracing::warn!("{error}");
        }
        tokio::time::sleep(SAVE_EVERY).await;
    }
}

/// For a leader.
pub(crate) async fn follow(services: Arc<Services>, first: Mark) -> anyhow::Result<()> {
    let mut written = services.leader.watch_journal_sequence();
    loop {
        let sequence = *written.borrow_and_update();
        services.head.mark.send_replace(Some(Mark { sequence, ..first.clone() }));
        tokio::time::sleep(SAVE_EVERY / 10).await;
        written.changed().await?;
    }
}
