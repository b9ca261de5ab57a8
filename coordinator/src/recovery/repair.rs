//! Goes on from a damaged journal, with what can be trusted of it, once an admin has agreed.
//!
//! `remuda repair` only leaves a file in the state directory, and the coordinator does the rest. So it needs
//! no connection of its own, and works for a `remuda dev` too.

use std::{fmt::Write, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use remuda_client::files::if_present;
use remuda_common::base::{error::UserError, text::counted};

use crate::{
    Config,
    ha::{StartAfresh, ThisHead},
    journal::{
        append_log::{Damage, Log, Superseded},
        high_water_mark,
        record::Change,
        snapshots::{Snapshot, Snapshots},
        writer::{Record, Replica},
    },
    util::clock::Clock,
};

/// In the state directory: what the coordinator has found, the admin's consent, and what has been done.
pub const FINDINGS: &str = "damage.txt";
pub const CONSENT: &str = "repair.wanted";
pub const OUTCOME: &str = "repair.txt";
const JOBS_NAMED: usize = 200;

/// Leaves the findings for `remuda repair`, and names that.
pub(crate) async fn if_damage(config: &Config, error: anyhow::Error) -> anyhow::Error {
    let Some(Damage(found)) = error.downcast_ref() else { return error };
    if let Err(error) = tokio::fs::write(config.state_dir.join(FINDINGS), found).await {
        tracing::warn!("cannot write {FINDINGS}: {error}");
    }
    anyhow::anyhow!(
        "{found}\nhint: running jobs go on, and nothing has been changed; `remuda repair` says what can be saved"
    )
}

/// Ends this coordinator when an admin asks for a repair, so that the next begins with that.
pub(crate) async fn watch(head: Arc<ThisHead>) -> anyhow::Result<()> {
    while !tokio::fs::try_exists(head.config.state_dir.join(CONSENT)).await? {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Err(StartAfresh("an admin has asked for a repair").into())
}

/// Says what it has done, if it was asked to.
pub(crate) async fn if_wanted<L: Log>(
    config: &Config,
    snapshots: &Snapshots<L>,
) -> anyhow::Result<Option<String>> {
    let file = |name| config.state_dir.join(name);
    if !tokio::fs::try_exists(file(CONSENT)).await? {
        return Ok(None);
    }
    let outcome = match run(snapshots, Clock::start()).await {
        Err(error) if !error.is::<UserError>() => return Err(error),
        outcome => outcome,
    };
    let text = outcome.as_ref().map_or_else(|error| format!("{error:#}"), String::clone);
    tracing::warn!("{text}");
    tokio::fs::write(file(OUTCOME), text).await?;
    if outcome.is_ok() {
        if_present(tokio::fs::remove_file(file(FINDINGS)).await)?;
    }
    tokio::fs::remove_file(file(CONSENT)).await?;
    outcome.map(Some)
}

/// The state at the last record that follows, with no gap, from a whole snapshot.
async fn sound_part<L: Log>(snapshots: &Snapshots<L>, last: u64) -> anyhow::Result<Replica<L>> {
    let mut replica = Replica::load(snapshots).await?;
    match replica.read_up_to(last).await {
        Err(error) if error.is::<Damage>() => {}
        other => return other.map(|()| replica),
    }
    // That one has taken in a part of the bad record.
    let sound_until = replica.journal.sequence;
    replica = Replica::load(snapshots).await?;
    replica.read_up_to(sound_until).await.map(|()| replica)
}

pub(crate) async fn run<L: Log>(snapshots: &Snapshots<L>, clock: Clock) -> anyhow::Result<String> {
    let journal = &snapshots.journal;
    if sound_part(snapshots, journal.bounds().await?.1).await?.registry.identity.is_none() {
        let hint = format!(
            "`remuda restore` brings back a backup; to start with no jobs and no users, delete NATS's store and the coordinator's {}",
            high_water_mark::FILE
        );
        return Err(UserError::new(
            "nothing can be repaired: no snapshot is whole, and the journal lacks its beginning",
        )
        .hint(hint)
        .into());
    }
    // It ends any leader's term, and stops every other head until the snapshot below is there.
    let fence = loop {
        let (_, sequence) = journal.bounds().await?;
        let mut writer = crate::journal::writer::Journal {
            log: journal.clone(),
            sequence,
            since_snapshot: Default::default(),
            term: 0,
        };
        match writer.append(clock.now(), &[Change::Repairing]).await {
            Err(error) if error.is::<Superseded>() => {}
            other => break other.map(|()| writer.sequence)?,
        }
    };
    let Replica { journal: sound, mut registry, state, at } =
        sound_part(snapshots, fence - 1).await?;

    let mut later = Vec::new();
    let mut lost = 0;
    let mut records = journal.scan(sound.sequence + 1..=fence - 1);
    while let Some((sequence, sealed)) = records.try_next().await? {
        match sealed.map(|sealed| Record::decode(sequence, &sealed)) {
            Some(Ok(record)) => later.extend(record.changes),
            Some(Err(error)) if !error.is::<Damage>() => return Err(error),
            _ => lost += 1,
        }
    }
    for change in later.iter() {
        registry.apply(change);
    }
    let events = later.iter().filter_map(|change| match change {
        Change::Decided { event, .. } => Some(event),
        _ => None,
    });
    let now = clock.now();
    let (records, held) = state.salvage(events, at.map_or(Duration::ZERO, |at| now.since(at)))?;
    registry.reincarnate(now);
    registry.went_back_at = Some(now);
    snapshots.start_from(Snapshot { sequence: fence, at: Some(now), registry, records }).await?;

    let mut said = format!("the journal is repaired: it was sound up to record {}", sound.sequence);
    at.iter().try_for_each(|at| write!(said, ", of {at:#}"))?;
    let rest = (fence - 1).saturating_sub(sound.sequence);
    if rest > 0 {
        write!(
            said,
            "; of the {} after that, {lost} could not be read, and the rest gave their users, tokens, secrets, policies and submissions",
            counted(rest, "record")
        )?;
    }
    if !held.is_empty() {
        let named =
            held.iter().take(JOBS_NAMED).map(ToString::to_string).collect::<Vec<_>>().join(", ");
        write!(
            said,
            "; {} may have run or been cancelled since, and must wait for `remuda release` or `remuda cancel`: {named}",
            counted(held.len(), "job")
        )?;
    }
    Ok(said)
}
