//! Moves the store from the first head's lone nats-server to the cluster of all three.
//!
//! The other two servers connect to each other while the first head still leads. The first head
//! then stops leading, takes a backup, has its server join with an empty directory, restores the
//! backup, and reads everything back. Each step is noted in its membership, so a crash resumes the
//! move, and until the last step the old store is there to go back to.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use backon::Retryable;
use remuda_client::files::if_present;
use remuda_common::protocol::heads::Roster;
use tokio::time::{Instant, sleep, timeout};

use super::{
    HeadStatus, MembershipStore, Peers, membership::MigrationStep, readiness::ReadinessCheck,
};
use crate::{
    config::Config,
    error::RunError,
    journal::replica::Replica,
    nats::{
        connection::{Bus, Login, Traffic},
        stream::Stream,
    },
    recovery::backup::{restoring, saving},
    util::{clock::Clock, retry::backoff},
};

const BACKUP_FILE: &str = "growth.backup";
/// Says why the last try failed. There is no new try until this file is old or has been deleted.
const FAILURE_FILE: &str = "growth.failed";
const RETRY_AFTER: Duration = Duration::from_secs(600);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The time for this head's server to restart, and for the three servers to elect a leader.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The copy is retried until the join timeout, and then this many times more.
const LATE_COPY_RETRIES: u32 = 2;
const MOVING: &str = "the store is moving to three heads";

/// The steps of the move. Each does nothing unless the move has reached it.
#[derive(Clone)]
pub(crate) struct Migration {
    pub config: Arc<Config>,
    pub login: Login,
    /// The login to NATS's system account.
    pub system_login: Login,
    pub membership: MembershipStore,
    pub status: HeadStatus,
}

impl Migration {
    /// Step 1, for a leader: adopts each new roster, and ends the term once the move can begin.
    pub async fn watch(
        self,
        mut rosters: tokio::sync::watch::Receiver<Arc<Roster>>,
        peers: Arc<Peers>,
    ) -> Result<(), RunError> {
        loop {
            let roster = rosters.borrow_and_update().clone();
            self.membership.on_roster(&roster).await?;
            if !roster.is_ready_to_replicate() {
                rosters.changed().await.context("the leader has stopped")?;
                continue;
            }
            match self.check_readiness(&roster).await {
                Ok(()) => {
                    return Err(RunError::Restart("the store is about to move to three heads"));
                }
                Err(blocker) => peers.set_migration_blocker(format!("{blocker:#}")),
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Step 2, for a coordinator that has taken over and does not lead yet, so that nothing changes
    /// meanwhile: takes the backup, and restarts.
    pub async fn begin_if_ready(
        &self,
        replica: &Replica<Stream>,
        clock: Clock,
    ) -> Result<(), RunError> {
        let roster = &replica.registry.roster;
        if !roster.is_ready_to_replicate() || self.check_readiness(roster).await.is_err() {
            return Ok(());
        }
        self.status.set_trouble(MOVING);
        let roster =
            Roster { revision: roster.revision + 1, is_replicated: true, ..Roster::clone(roster) };
        let mut snapshot = replica.snapshot();
        snapshot.registry.roster = roster.clone().into();
        let file = self.file(BACKUP_FILE);
        if let Err(error) = saving::to_file(&self.config, &self.login, snapshot, clock, &file).await
        {
            return Ok(self.note_failure(&error.context("its backup has failed")).await?);
        }
        let begin = self.membership.update(|membership| {
            membership.roster = roster;
            membership.migration = Some(MigrationStep::Copying);
        });
        begin.await?;
        Err(RunError::Restart("its nats-server is joining the other two"))
    }

    /// Step 3, before a coordinator connects: fills the new store, or goes back to the old one.
    pub async fn copy_if_begun(&self) -> anyhow::Result<()> {
        if self.membership.get().migration != Some(MigrationStep::Copying) {
            return Ok(());
        }
        self.status.set_trouble(MOVING);
        let Err(error) = self.copy().await else {
            let verified = Some(MigrationStep::Verified);
            return self.membership.update(|membership| membership.migration = verified).await;
        };
        let go_back = self.membership.update(|membership| {
            membership.roster.revision -= 1;
            membership.roster.is_replicated = false;
            membership.migration = None;
        });
        go_back.await?;
        self.note_failure(&error).await
    }

    /// Step 4, once the new journal has had a leader. `remuda nats` then deletes the old store.
    pub async fn finish(&self) -> anyhow::Result<()> {
        if self.membership.get().migration.is_none() {
            return Ok(());
        }
        for name in [BACKUP_FILE, FAILURE_FILE] {
            if_present(tokio::fs::remove_file(self.file(name)).await)?;
        }
        self.membership.update(|membership| membership.migration = None).await?;
        tracing::info!("the store is on three heads now");
        Ok(())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.config.state_dir.join(name)
    }

    /// Finds whatever can be known to fail, before anything stops.
    async fn check_readiness(&self, roster: &Roster) -> anyhow::Result<()> {
        let failure = self.file(FAILURE_FILE);
        if let Some(metadata) = if_present(tokio::fs::metadata(&failure).await)?
            && metadata.modified()?.elapsed().is_ok_and(|age| age < RETRY_AFTER)
        {
            let cause = tokio::fs::read_to_string(&failure).await?;
            anyhow::bail!(
                "{cause}; it is tried again after 10m, or once {} is deleted",
                failure.display()
            );
        }
        let Self { config, login, system_login, .. } = self;
        ReadinessCheck { config, login, system_login, roster }.run().await
    }

    async fn note_failure(&self, error: &anyhow::Error) -> anyhow::Result<()> {
        tracing::error!("the store stays on this head for now: {error:#}");
        if_present(tokio::fs::remove_file(self.file(BACKUP_FILE)).await)?;
        Ok(tokio::fs::write(self.file(FAILURE_FILE), format!("{error:#}")).await?)
    }

    async fn copy(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + JOIN_TIMEOUT;
        let connect = || async { timeout(CONNECT_TIMEOUT, self.connect_to_cluster()).await? };
        let bus = connect
            .retry(backoff(Duration::from_millis(250)))
            .when(|_| Instant::now() <= deadline)
            .await
            .context("its nats-server has not joined the other two")?;

        // A server that has just joined is not known to have room for replicas yet.
        let mut late_failures = 0;
        let should_retry = |_: &anyhow::Error| {
            if Instant::now() >= deadline {
                late_failures += 1;
            }
            late_failures <= LATE_COPY_RETRIES
        };
        let file = self.file(BACKUP_FILE);
        (|| restoring::unchanged(&self.config, &self.login, &bus, &file))
            .retry(backoff(Duration::from_secs(1)))
            .when(should_retry)
            .notify(|error, _| tracing::info!("the copy begins again: {}", error.root_cause()))
            .await
    }

    async fn connect_to_cluster(&self) -> anyhow::Result<Bus> {
        let bus = Bus::connect(&self.login, Traffic::Monitoring).await?;
        ensure!(bus.replicas() > 1, "`remuda nats` has not restarted its server");
        bus.jetstream().query_account().await?;
        Ok(bus)
    }
}
