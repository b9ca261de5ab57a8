//! What a standby keeps ready besides the journal's state, so that taking over costs it no more
//! than one record.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use remuda_client::files::if_present;
use remuda_common::base::time::Timestamp;
use tokio::time::Instant;

use super::{HeadStatus, MembershipStore, Migration, RoleTracker, standby::StandbyHooks};
use crate::{
    error::RunError,
    history::{self, History},
    journal::{
        high_water_mark::{HighWaterMark, JournalPosition},
        replica::Replica,
    },
    nats::{connection::Bus, stream::Stream},
    recovery::repair,
    util::clock::system_date,
};

const INDEX_INTERVAL: Duration = Duration::from_secs(5);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);

/// Keeps a standby's history index, high-water mark, membership and role in step with the journal.
pub(crate) struct StandbyCache {
    state_dir: PathBuf,
    bus: Bus,
    mark: HighWaterMark,
    membership: MembershipStore,
    roles: RoleTracker,
    status: HeadStatus,
    migration: Migration,
    history: Option<History>,
    indexed_at: Instant,
    pruned_at: Instant,
    /// The id of the term whose leader this head follows.
    followed_term: Option<u64>,
}

impl StandbyCache {
    pub fn new(bus: Bus, mark: HighWaterMark, roles: RoleTracker, migration: Migration) -> Self {
        Self {
            state_dir: migration.config.state_dir.clone(),
            membership: migration.membership.clone(),
            status: migration.status.clone(),
            bus,
            mark,
            roles,
            migration,
            history: None,
            indexed_at: Instant::now(),
            pruned_at: Instant::now(),
            followed_term: None,
        }
    }

    /// Hands the history over to the leader that this standby has become.
    pub async fn into_history(mut self, replica: &Replica<Stream>) -> Result<History, RunError> {
        self.open_history(replica).await?;
        Ok(self.history.context("it has no history")?)
    }

    /// Opens the index of the replica's incarnation. A journal that has had no leader has none.
    async fn open_history(
        &mut self,
        replica: &Replica<Stream>,
    ) -> Result<Option<&mut History>, RunError> {
        let Some((cluster, incarnation)) = &replica.registry.identity else { return Ok(None) };
        let file = history::index_file(&self.state_dir, cluster, *incarnation);
        if self.history.as_ref().is_none_or(|open| open.index_file() != file) {
            self.history = Some(History::open(&self.bus, file).await?);
        }
        Ok(self.history.as_mut())
    }

    /// Indexes what is new in history, and drops those jobs from the replica.
    async fn index_history(
        &mut self,
        replica: &mut Replica<Stream>,
        is_fresh: bool,
    ) -> Result<(), RunError> {
        self.indexed_at = Instant::now();
        let Some(history) = self.open_history(replica).await? else { return Ok(()) };
        let caught_up = history.catch_up().await;
        let is_current = caught_up.is_ok();
        match caught_up {
            Ok(indexed) => replica.state.forget_finished(indexed.ordinal),
            // Only a freshly loaded snapshot can lack jobs that the index does not have either.
            Err(error) if is_fresh => return Err(error.context("cannot index the history").into()),
            Err(error) => tracing::debug!("history is indexed later: {error:#}"),
        }
        if is_current && self.pruned_at.elapsed() >= PRUNE_INTERVAL {
            self.pruned_at = Instant::now();
            self.follow_retention().await;
        }
        Ok(())
    }

    async fn follow_retention(&self) {
        let retention = self.migration.config.limits.history_retention;
        if let Some(history) = &self.history
            && let Err(error) = history.follow_retention(retention).await
        {
            tracing::debug!("the totals of usage are indexed later: {error:#}");
        }
    }
}

impl StandbyHooks<Stream> for StandbyCache {
    async fn after_read(
        &mut self,
        replica: &mut Replica<Stream>,
        is_fresh: bool,
    ) -> Result<(), RunError> {
        let position = JournalPosition::of(&replica.registry, replica.journal.sequence);
        self.mark.check(position.as_ref())?;
        // A copied store that no leader has written to may still be given up, so nothing relies on it.
        if replica.journal.sequence > 0 {
            self.mark.set(position);
            self.membership.on_roster(&replica.registry.roster).await?;
            self.migration.finish().await?;
        }
        // The journal has been read to its end, so any earlier finding of damage no longer holds.
        if is_fresh {
            if_present(tokio::fs::remove_file(self.state_dir.join(repair::FINDINGS)).await)?;
        }
        let term = replica.registry.term();
        let term_id = term.map(|term| term.id);
        if term_id != self.followed_term {
            self.followed_term = term_id;
            if let Some(term) = term {
                self.roles.follow(&term.head)?;
            }
        }
        if is_fresh || self.indexed_at.elapsed() >= INDEX_INTERVAL {
            self.index_history(replica, is_fresh).await?;
        }
        Ok(())
    }

    fn report_trouble(&mut self, trouble: Option<&RunError>) {
        match trouble {
            Some(error) => {
                self.status.set_trouble(format!("it cannot follow the journal: {error:#}"))
            }
            None => self.status.clear_trouble(),
        }
        self.status.set_wants_snapshot(matches!(trouble, Some(RunError::Corrupt(_))));
    }

    fn date(&self) -> Timestamp {
        system_date()
    }

    fn random(&mut self) -> u64 {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        high ^ low
    }
}
