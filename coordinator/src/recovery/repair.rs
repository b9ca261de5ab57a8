//! Goes on from a damaged journal, with what can be trusted of it, once an admin has agreed.
//!
//! `remuda repair` only leaves a file in the state directory, and the coordinator does the rest. So
//! the command needs no connection of its own, and works for a `remuda dev` too.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::TryStreamExt;
use remuda_client::files::if_present;
use remuda_common::base::{error::UserError, ids::JobId, text::counted, time::Timestamp};

use crate::{
    error::RunError,
    journal::{
        JournalError,
        append_log::AppendLog,
        high_water_mark,
        record::{Change, Record},
        replica::Replica,
        snapshots::{Snapshot, Snapshots},
        writer::Journal,
    },
    util::clock::Clock,
};

/// The file in the state directory that says what damage the coordinator has found.
pub const FINDINGS: &str = "damage.txt";
/// The file with which an admin agrees to a repair.
pub const CONSENT: &str = "repair.wanted";
/// The file that says what the last repair has done.
pub const OUTCOME: &str = "repair.txt";
const MAX_JOBS_NAMED: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Leaves a finding for `remuda repair`, and returns the error that points an admin to that command.
pub(crate) async fn report_damage(state_dir: &Path, finding: &str) -> anyhow::Error {
    if let Err(error) = tokio::fs::write(state_dir.join(FINDINGS), finding).await {
        tracing::warn!("cannot write {FINDINGS}: {error}");
    }
    anyhow::anyhow!(
        "{finding}\nhint: running jobs go on, and nothing has been changed; `remuda repair` says what can be saved"
    )
}

/// Restarts the coordinator when an admin asks for a repair, since a repair runs at the start.
pub(crate) async fn watch_for_consent(state_dir: PathBuf) -> Result<(), RunError> {
    while !tokio::fs::try_exists(state_dir.join(CONSENT)).await? {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Err(RunError::Restart("an admin has asked for a repair"))
}

/// Repairs the journal if an admin has agreed to that, and returns a summary of what was done.
pub(crate) async fn run_if_wanted<L: AppendLog>(
    state_dir: &Path,
    snapshots: &Snapshots<L>,
) -> Result<Option<String>, RunError> {
    if !tokio::fs::try_exists(state_dir.join(CONSENT)).await? {
        return Ok(None);
    }
    let outcome = run(snapshots, Clock::start()).await;
    let text = match &outcome {
        Ok(summary) => summary.clone(),
        Err(RunError::NeedsAdmin(error)) => error.to_string(),
        // The consent stays, so the repair is tried again.
        Err(_) => return outcome.map(Some),
    };
    tracing::warn!("{text}");
    tokio::fs::write(state_dir.join(OUTCOME), text).await?;
    if outcome.is_ok() {
        if_present(tokio::fs::remove_file(state_dir.join(FINDINGS)).await)?;
    }
    tokio::fs::remove_file(state_dir.join(CONSENT)).await?;
    outcome.map(Some)
}

async fn run<L: AppendLog>(snapshots: &Snapshots<L>, clock: Clock) -> Result<String, RunError> {
    let log = &snapshots.journal;
    if sound_part(snapshots, log.bounds().await?.last).await?.registry.identity.is_none() {
        let message =
            "nothing can be repaired: no snapshot is whole, and the journal lacks its beginning";
        let hint = format!(
            "`remuda restore` brings back a backup; to start with no jobs and no users, delete NATS's store and the coordinator's {}",
            high_water_mark::FILE
        );
        return Err(RunError::NeedsAdmin(UserError::new(message).hint(hint)));
    }
    let fence = write_fence(log, clock).await?;
    let Replica { journal: sound, mut registry, state, at } =
        sound_part(snapshots, fence - 1).await?;
    let rest = read_rest(log, sound.sequence + 1, fence - 1).await?;

    for change in &rest.changes {
        registry.apply(change);
    }
    let events = rest.changes.iter().filter_map(|change| match change {
        Change::Decided { event, .. } => Some(event),
        _ => None,
    });
    let now = clock.now();
    let since_sound = at.map_or(Duration::ZERO, |at| now.since(at));
    let (records, held_jobs) = state.salvage(events, since_sound).map_err(anyhow::Error::from)?;
    registry.reincarnate(now);
    registry.go_back(now, at);
    // The snapshot keeps the journal's time, since this machine's date may be wrong.
    snapshots.start_from(Snapshot { sequence: fence, at, registry, records }).await?;
    Ok(summarise(sound.sequence, at, &rest, &held_jobs))
}

/// The state at the last record, up to `last`, that follows from a whole snapshot with no gap.
async fn sound_part<L: AppendLog>(
    snapshots: &Snapshots<L>,
    last: u64,
) -> Result<Replica<L>, JournalError> {
    let mut replica = Replica::load(snapshots).await?;
    match replica.read_up_to(last).await {
        Ok(()) => return Ok(replica),
        Err(JournalError::Corrupt(_)) => {}
        Err(error) => return Err(error),
    }
    // That replica may have applied a part of the bad record, so a new one stops before the record.
    let sound_until = replica.journal.sequence;
    replica = Replica::load(snapshots).await?;
    replica.read_up_to(sound_until).await?;
    Ok(replica)
}

/// Appends a record that ends any leader's term, and that stops every other head until the repair
/// has saved its snapshot. Returns the record's sequence.
async fn write_fence<L: AppendLog>(log: &L, clock: Clock) -> Result<u64, JournalError> {
    loop {
        let mut journal = Journal::at(log.clone(), log.bounds().await?.last);
        match journal.append(clock.now(), &[Change::Repairing]).await {
            Ok(()) => return Ok(journal.sequence),
            // A leader has written in between.
            Err(JournalError::Superseded) => {}
            Err(error) => return Err(error),
        }
    }
}

/// What can be read of the records after the sound part.
#[derive(Default)]
struct Rest {
    changes: Vec<Change>,
    records: u64,
    unreadable_records: u64,
}

async fn read_rest<L: AppendLog>(log: &L, first: u64, last: u64) -> Result<Rest, JournalError> {
    let mut rest = Rest::default();
    let mut records = log.scan(first..=last);
    while let Some((sequence, sealed)) = records.try_next().await? {
        rest.records += 1;
        match sealed.map(|sealed| Record::decode(sequence, &sealed)) {
            Some(Ok(record)) => rest.changes.extend(record.changes),
            None | Some(Err(JournalError::Corrupt(_))) => rest.unreadable_records += 1,
            Some(Err(error)) => return Err(error),
        }
    }
    Ok(rest)
}

fn summarise(
    last_sound: u64,
    last_sound_at: Option<Timestamp>,
    rest: &Rest,
    held_jobs: &BTreeSet<JobId>,
) -> String {
    let mut summary = format!("the journal is repaired: it was sound up to record {last_sound}");
    if let Some(at) = last_sound_at {
        summary += &format!(", of {at:#}");
    }
    if rest.records > 0 {
        summary += &format!(
            "; of the {} after that, {} could not be read, and the rest gave their users, tokens, secrets, policies and submissions",
            counted(rest.records, "record"),
            rest.unreadable_records
        );
    }
    if !held_jobs.is_empty() {
        let ids: Vec<_> = held_jobs.iter().take(MAX_JOBS_NAMED).map(JobId::to_string).collect();
        summary += &format!(
            "; {} may have run or been cancelled since, and must wait for `remuda release` or `remuda cancel`: {}",
            counted(held_jobs.len(), "job"),
            ids.join(", ")
        );
    }
    summary + "; access is suspended, and nothing starts, until root confirms `remuda review`"
}
