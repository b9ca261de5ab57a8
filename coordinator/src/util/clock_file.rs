//! A leader's note of the cluster's time beside the machine's uptime. A coordinator that restarts
//! with no reboot knows the time from that note, whatever the system's date says.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use remuda_client::files::{self, PRIVATE};
use remuda_common::base::time::Timestamp;
use remuda_wire::uptime::Uptime;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::clock::{Clock, Reading, system_date};

const FILE: &str = "clock";
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// How soon a step of the clock is saved.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Note {
    boot_id: String,
    uptime: Duration,
    time: Timestamp,
    steps: u32,
}

/// What this head knows of the cluster's time from having led.
#[derive(Clone, Copy)]
pub(crate) struct SavedTime {
    /// The time that was saved.
    pub at_least: Timestamp,
    /// That time, advanced by the uptime. `None` if the machine has rebooted since.
    pub continued: Option<Reading>,
    /// The number of steps that the clock had made.
    pub steps: u32,
}

fn boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").map(|id| id.trim().to_owned())
}

/// A file that is missing or damaged counts as none, since the nodes know the time too. This blocks.
pub(crate) fn load(state_dir: &Path) -> Option<SavedTime> {
    let note: Note = serde_json::from_slice(&fs::read(state_dir.join(FILE)).ok()?).ok()?;
    let mut continued = None;
    if boot_id().ok()? == note.boot_id {
        let elapsed = Uptime::open().ok()?.now().checked_sub(note.uptime);
        continued = elapsed.map(|elapsed| Reading::of(note.time + elapsed));
    }
    Some(SavedTime { at_least: note.time, continued, steps: note.steps })
}

/// As [`Clock::latest`], for work that goes on whether or not this head leads. This blocks.
pub(crate) fn latest(state_dir: &Path) -> Timestamp {
    let saved = load(state_dir).map(|saved| saved.continued.map_or(saved.at_least, Reading::now));
    system_date().max(saved.unwrap_or_else(system_date))
}

fn save(state_dir: &Path, clock: Clock) -> anyhow::Result<()> {
    let (time, steps) = clock.now_and_steps();
    let note = Note { uptime: Uptime::open()?.now(), boot_id: boot_id()?, time, steps };
    Ok(files::replace(&state_dir.join(FILE), &serde_json::to_vec(&note)?, PRIVATE)?)
}

pub(crate) async fn keep_saved(state_dir: PathBuf, clock: Clock) -> anyhow::Result<()> {
    let mut is_failing = false;
    loop {
        let (_, steps) = clock.now_and_steps();
        let state_dir = state_dir.clone();
        let saved = tokio::task::spawn_blocking(move || save(&state_dir, clock)).await?;
        // A full disk must not stop the coordinator, and an older note is still true.
        if let Err(error) = &saved
            && !is_failing
        {
            tracing::warn!("cannot save the cluster's time: {error:#}");
        }
        is_failing = saved.is_err();
        let saved_at = Instant::now();
        while saved_at.elapsed() < SAVE_INTERVAL && clock.now_and_steps().1 == steps {
            sleep(POLL_INTERVAL).await;
        }
    }
}
