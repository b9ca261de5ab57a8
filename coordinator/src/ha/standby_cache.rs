//! What a standby keeps warm beside the journal, so that taking over costs it no more than one record.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use remuda_client::files::if_present;
use remuda_common::base::time::Timestamp;
use tokio::time::Instant;

use super::ThisHead;
use crate::{
    ha::standby::Surroundings,
    history::archive::{self, History},
    journal::{append_log::Damage, high_water_mark::Mark, writer::Replica},
    nats::{connection::Bus, stream::Stream},
    recovery::repair,
};

const INDEX_EVERY: Duration = Duration::from_secs(5);

pub(crate) struct Following {
    head: Arc<ThisHead>,
    bus: Bus,
    history: Option<History>,
    indexed_at: Instant,
    /// The term whose leader it has begun to follow.
    term: Option<u64>,
}

impl Following {
    pub fn new(head: Arc<ThisHead>, bus: Bus) -> Self {
        Self { head, bus, history: None, indexed_at: Instant::now(), term: None }
    }

    /// A cluster that has just been founded has none yet.
    pub async fn history(
        &mut self,
        replica: &Replica<Stream>,
    ) -> anyhow::Result<Option<&mut History>> {
        let Some((cluster, incarnation)) = &replica.registry.identity else { return Ok(None) };
        let file = archive::index_file(&self.head.config.state_dir, cluster, *incarnation);
        if self.history.as_ref().is_none_or(|open| open.file != file) {
            self.history = Some(History::open(&self.bus, file).await?);
        }
        Ok(self.history.as_mut())
    }

    pub fn into_history(self) -> Option<History> {
        self.history
    }
}

impl Surroundings<Stream> for Following {
    async fn keep_up(
        &mut self,
        replica: &mut Replica<Stream>,
        is_fresh: bool,
    ) -> anyhow::Result<()> {
        let head = self.head.clone();
        let reached = Mark::of(&replica.registry, replica.journal.sequence);
        head.mark.borrow().iter().try_for_each(|mark| mark.check(reached.as_ref()))?;
        // A copy that no leader has used yet may still be given up.
        if replica.journal.sequence > 0 {
            head.mark.send_if_modified(|mark| std::mem::replace(mark, reached) != *mark);
            head.hear_of(&replica.registry.roster).await?;
            super::migrate::finish(&head).await?;
        }
        if is_fresh {
            if_present(tokio::fs::remove_file(head.config.state_dir.join(repair::FINDINGS)).await)?;
        }
        let term = replica.registry.term();
        if std::mem::replace(&mut self.term, term.map(|term| term.id)) != self.term {
            term.iter().try_for_each(|term| head.follow(&term.head))?;
        }

        if is_fresh || self.indexed_at.elapsed() >= INDEX_EVERY {
            self.indexed_at = Instant::now();
            if let Some(history) = self.history(replica).await? {
                match history.catch_up().await {
                    Ok(indexed) => replica.state.forget_finished(indexed.ordinal),
                    // Only a snapshot can lack jobs that the index does not have.
                    Err(error) if is_fresh => return Err(error.context("cannot index the history")),
                    Err(error) => tracing::debug!("history is indexed later: {error:#}"),
                }
            }
        }
        Ok(())
    }

    fn note(&mut self, trouble: Option<&anyhow::Error>) {
        self.head
            .set_trouble(trouble.map(|error| format!("it cannot follow the journal: {error:#}")));
        let is_damaged = trouble.is_some_and(anyhow::Error::is::<Damage>);
        self.head.report.send_modify(|report| report.wants_snapshot = is_damaged);
    }

    fn date(&self) -> Timestamp {
        SystemTime::now().into()
    }

    fn random(&mut self) -> u64 {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        high ^ low
    }
}
