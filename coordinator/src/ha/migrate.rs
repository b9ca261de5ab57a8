//! Moves the store from the first head's lone nats-server to the cluster of all three.
//!
//! The other two servers connect to each other while the first head still leads. The first head then stops
//! leading, takes a backup, has its server join with an empty directory, restores, and reads everything back.
//! Each step is noted in its seat, so a crash resumes the move, and until the last step the old store is
//! there to go back to.

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
use remuda_client::files::if_present;
use remuda_common::protocol::heads::Roster;
use tokio::time::{Instant, sleep, timeout};

use super::{StartAfresh, ThisHead, membership::Growth, readiness};
use crate::{
    Services,
    journal::writer::Replica,
    nats::{
        connection::{Bus, Traffic},
        stream::Stream,
    },
    recovery::backup::{restoring, saving},
    util::clock::Clock,
};

const BACKUP: &str = "growth.backup";
/// Why the last try was given up. While it is fresh there is no other.
const FAILURE: &str = "growth.failed";
const RETRY_AFTER: Duration = Duration::from_secs(600);
const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// For its server to start, and for the three to agree.
const FORMS_WITHIN: Duration = Duration::from_secs(60);
const COPIES_TRIED: u32 = 3;

/// Whatever can be known to fail is found before anything stops.
async fn check_readiness(head: &ThisHead, roster: &Roster) -> anyhow::Result<()> {
    let failure = head.config.state_dir.join(FAILURE);
    if let Some(written) = if_present(tokio::fs::metadata(&failure).await)?
        && written.modified()?.elapsed().is_ok_and(|age| age < RETRY_AFTER)
    {
        let cause = tokio::fs::read_to_string(&failure).await?;
        anyhow::bail!(
            "{cause}; it is tried again after 10m, or once {} is deleted",
            failure.display()
        );
    }
    readiness::check(head, roster).await
}

/// For a leader. It ends its term once the move can begin.
pub(crate) async fn watch(services: Arc<Services>) -> anyhow::Result<()> {
    let mut rosters = services.leader.watch_roster();
    loop {
        let roster = rosters.borrow_and_update().clone();
        services.head.hear_of(&roster).await?;
        if !roster.is_ready_to_grow() {
            rosters.changed().await?;
            continue;
        }
        match check_readiness(&services.head, &roster).await {
            Ok(()) => return Err(StartAfresh("the store is about to move to three heads").into()),
            Err(why) => drop(services.others.growth.send_replace(Some(format!("{why:#}")))),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// For a coordinator that has taken over and does not lead yet, so that nothing changes meanwhile.
pub(crate) async fn begin_if_ready(
    head: &Arc<ThisHead>,
    replica: &Replica<Stream>,
    clock: Clock,
) -> anyhow::Result<()> {
    let roster = replica.registry.roster.clone();
    if !roster.is_ready_to_grow() || check_readiness(head, &roster).await.is_err() {
        return Ok(());
    }
    head.set_trouble(Some("the store is moving to three heads".to_owned()));
    let roster =
        Roster { revision: roster.revision + 1, is_replicated: true, ..Roster::clone(&roster) };
    let mut snapshot = replica.snapshot();
    snapshot.registry.roster = roster.clone().into();
    match saving::to_file(head, snapshot, clock, &head.config.state_dir.join(BACKUP)).await {
        Ok(()) => {
            head.change_seat(|seat| (seat.roster, seat.growth) = (roster, Some(Growth::Copying)))
                .await?
        }
        Err(error) => return note_failure(head, &error.context("its backup has failed")).await,
    }
    Err(StartAfresh("its nats-server is joining the other two").into())
}

async fn note_failure(head: &ThisHead, error: &anyhow::Error) -> anyhow::Result<()> {
    tracing::error!("the store stays on this head for now: {error:#}");
    if_present(tokio::fs::remove_file(head.config.state_dir.join(BACKUP)).await)?;
    Ok(tokio::fs::write(head.config.state_dir.join(FAILURE), format!("{error:#}")).await?)
}

async fn copy(head: &Arc<ThisHead>) -> anyhow::Result<()> {
    let give_up_at = Instant::now() + FORMS_WITHIN;
    let bus = loop {
        let join = async {
            let bus = Bus::connect(&head.login, Traffic::Monitoring).await?;
            ensure!(bus.replicas() > 1, "`remuda nats` has not restarted its server");
            bus.jetstream().query_account().await?;
            Ok(bus)
        };
        match timeout(ANSWERS_WITHIN, join).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(bus) => break bus,
            Err(error) if Instant::now() > give_up_at => {
                return Err(error.context("its nats-server has not joined the other two"));
            }
            Err(_) => sleep(Duration::from_millis(250)).await,
        }
    };
    let file = head.config.state_dir.join(BACKUP);
    let mut tries = 1..COPIES_TRIED;
    loop {
        match restoring::as_it_was(head, &bus, &file).await {
            // A server that has just joined is not known to have room for replicas yet.
            Err(error) if Instant::now() < give_up_at || tries.next().is_some() => {
                tracing::info!("the copy begins again: {}", error.root_cause());
                sleep(Duration::from_secs(1)).await;
            }
            outcome => return outcome,
        }
    }
}

/// Before a coordinator connects for good.
pub(crate) async fn resume(head: &Arc<ThisHead>) -> anyhow::Result<()> {
    if head.seat().growth != Some(Growth::Copying) {
        return Ok(());
    }
    head.set_trouble(Some("the store is moving to three heads".to_owned()));
    match copy(head).await {
        Ok(()) => head.change_seat(|seat| seat.growth = Some(Growth::Verified)).await,
        Err(error) => {
            let go_back = head.change_seat(|seat| {
                seat.roster.revision = seat.roster.revision - 1;
                seat.roster.is_replicated = false;
                seat.growth = None;
            });
            go_back.await?;
            note_failure(head, &error).await
        }
    }
}

/// Once the new journal has had a leader. `remuda nats` then deletes the old store.
pub(crate) async fn finish(head: &ThisHead) -> anyhow::Result<()> {
    if head.seat().growth.is_some() {
        for file in [BACKUP, FAILURE] {
            if_present(tokio::fs::remove_file(head.config.state_dir.join(file)).await)?;
        }
        head.change_seat(|seat| seat.growth = None).await?;
        tracing::info!("the store is on three heads now");
    }
    Ok(())
}
