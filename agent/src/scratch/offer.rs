//! How much disk space the node offers to jobs that ask for some.

use std::{
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use remuda_bundles::tree::measure;
use remuda_common::base::units::Bytes;
use tokio::{sync::watch, time::sleep};

use crate::{
    base::off_thread,
    config::Limits,
    disk::{Level, Levels},
    state_dir::{ATTEMPTS, CACHE},
};

/// Each change of the offer is journalled, so it changes only by this part of the disk or more.
const STEPS_PER_DISK: u64 = 64;
const MEASURE_TIMEOUT: Duration = Duration::from_secs(120);
/// After measuring the tasks' files, this rests for so many times as long.
const REST_FACTOR: u32 = 50;

/// Keeps the offer current: what is free, in the cache or the tasks' already, less the reserve.
pub struct ScratchOffer {
    state_dir: PathBuf,
    limits: Limits,
    offer: watch::Sender<Bytes>,
}

fn step(space: Level) -> u64 {
    space.total / STEPS_PER_DISK
}

/// Returns `None` if the disk has changed too much meanwhile for the result to mean anything.
/// This blocks.
fn measure_offer(state_dir: &Path, reserve: Option<Bytes>) -> io::Result<Option<Bytes>> {
    let before = Levels::read(state_dir, reserve)?.space;
    let deadline = Instant::now() + MEASURE_TIMEOUT;
    let of_tasks = measure(&state_dir.join(ATTEMPTS), deadline)?.bytes;
    let of_cache = measure(&state_dir.join(CACHE), deadline)?.bytes;
    let after = Levels::read(state_dir, reserve)?.space;
    let is_steady = before.free.abs_diff(after.free) <= step(after) / 2;
    Ok(is_steady.then(|| Bytes(after.free) + of_tasks + of_cache - Bytes(after.reserve)))
}

impl ScratchOffer {
    /// The first offer is only what is free, so that the node's start waits for no measurement.
    pub async fn open(state_dir: PathBuf, limits: Limits) -> io::Result<Self> {
        let opened = Self { state_dir, limits, offer: watch::Sender::default() };
        let space = opened.space().await?;
        opened.offer.send_replace(Bytes(space.free) - Bytes(space.reserve));
        Ok(opened)
    }

    pub fn subscribe(&self) -> watch::Receiver<Bytes> {
        self.offer.subscribe()
    }

    async fn space(&self) -> io::Result<Level> {
        let state_dir = self.state_dir.clone();
        let reserve = self.limits.reserve_disk;
        Ok(off_thread(move || Levels::read(&state_dir, reserve)).await?.space)
    }

    pub async fn run(&self) -> anyhow::Result<()> {
        let mut free_when_measured = None;
        loop {
            let began = Instant::now();
            if let Err(error) = self.update(&mut free_when_measured).await {
                tracing::debug!("cannot measure the scratch space: {error}");
            }
            sleep(self.limits.usage_every.duration().max(began.elapsed() * REST_FACTOR)).await;
        }
    }

    async fn update(&self, free_when_measured: &mut Option<u64>) -> io::Result<()> {
        let space = self.space().await?;
        if free_when_measured.is_some_and(|free| free.abs_diff(space.free) < step(space) / 2) {
            return Ok(());
        }
        let state_dir = self.state_dir.clone();
        let reserve = self.limits.reserve_disk;
        if let Some(measured) = off_thread(move || measure_offer(&state_dir, reserve)).await? {
            *free_when_measured = Some(space.free);
            let offered = *self.offer.borrow();
            if offered.0.abs_diff(measured.0) >= step(space) {
                self.offer.send_replace(measured);
            }
        }
        Ok(())
    }
}
