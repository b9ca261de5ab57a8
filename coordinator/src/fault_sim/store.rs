//! JetStream, as a head sees it: any call may be lost on its way there or back, or arrive late.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{anyhow, bail};
use bytes::Bytes;
use rand::RngExt;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{head::Process, world::World};
use crate::{
    journal::{
        append_log::AppendLog,
        snapshots::{MANIFEST_KEY, Snapshots},
    },
    nats::stream::Bounds,
};

const JOURNAL: usize = 0;
const SNAPSHOTS: usize = 1;
const TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Default)]
struct StoredRecord {
    is_manifest: bool,
    payload: Bytes,
}

/// What JetStream really holds of one log.
#[derive(Default)]
pub struct Stored {
    records: BTreeMap<u64, StoredRecord>,
    last: u64,
}

impl World {
    fn store(&mut self, log: usize, after: u64, is_manifest: bool, payload: Bytes) -> Option<u64> {
        if self.logs[log].last != after {
            return None;
        }
        // The first five bytes of a sealed record are its format and its checksum.
        self.statistics.digest = crc32fast::hash(
            &[&self.statistics.digest.to_be_bytes()[..], &payload[..payload.len().min(5)]].concat(),
        );
        if log == JOURNAL {
            self.on_record(after + 1, &payload);
        }
        self.logs[log].records.insert(after + 1, StoredRecord { is_manifest, payload });
        self.logs[log].last = after + 1;
        Some(after + 1)
    }

    /// Removes or overwrites the newest snapshot's manifest, or its last part.
    pub fn damage_newest_snapshot(&mut self) {
        let records = &mut self.logs[SNAPSHOTS].records;
        let Some(manifest) =
            records.iter().rfind(|(_, record)| record.is_manifest).map(|(at, _)| *at)
        else {
            return;
        };
        let at = manifest - self.rng.random_range(0..2);
        if self.rng.random_bool(0.5) {
            records.remove(&at);
        } else {
            records.entry(at).or_default().payload = Bytes::from_static(&[0; 40]);
        }
        self.count("damaged snapshots");
    }
}

/// One process's view of the journal or of the snapshots.
#[derive(Clone)]
pub struct SimulatedLog {
    process: Process,
    log: usize,
    trouble: watch::Sender<Option<String>>,
}

pub fn snapshots(process: &Process) -> Snapshots<SimulatedLog> {
    let open =
        |log| SimulatedLog { process: process.clone(), log, trouble: watch::Sender::new(None) };
    Snapshots { log: open(SNAPSHOTS), journal: open(JOURNAL) }
}

impl SimulatedLog {
    /// Makes a call that may time out. `request` gets the log, and the number of records by which
    /// the replica that answers is behind.
    async fn call<T>(&self, request: impl FnOnce(&mut Stored, u64) -> T) -> anyhow::Result<T> {
        self.process.step().await;
        let (answer, delay) = {
            let world = &mut *self.process.world.lock();
            let is_stale =
                world.has_three_heads && world.fault_happens(world.rates.stale_read, "stale reads");
            let behind = if is_stale { world.rng.random_range(1..4) } else { 0 };
            let gets_through =
                self.process.reaches_store(world) && !world.chance(world.rates.failed_call / 10.0);
            let answer = gets_through.then(|| request(&mut world.logs[self.log], behind));
            (answer, world.millis(1..4))
        };
        sleep(if answer.is_some() { delay } else { TIMEOUT }).await;
        answer.ok_or_else(|| anyhow!("timed out"))
    }
}

impl Process {
    fn reaches_store(&self, world: &World) -> bool {
        !self.is_cut_off(world) && Instant::now() >= world.store_is_down_until
    }
}

impl AppendLog for SimulatedLog {
    fn name(&self) -> &'static str {
        ["journal", "snapshots"][self.log]
    }

    fn record_room(&self) -> usize {
        self.process.world.lock().record_room.max(if self.log == SNAPSHOTS { 8000 } else { 0 })
    }

    fn max_lag(&self) -> Duration {
        Duration::from_secs(if self.process.world.lock().has_three_heads { 30 } else { 0 })
    }

    fn trouble(&self) -> &watch::Sender<Option<String>> {
        &self.trouble
    }

    async fn bounds(&self) -> anyhow::Result<Bounds> {
        self.call(|log, behind| Bounds {
            first: log.records.keys().next().map_or(log.last + 1, |first| *first),
            last: log.last.saturating_sub(behind),
        })
        .await
    }

    async fn get(&self, sequence: u64) -> anyhow::Result<Option<Bytes>> {
        self.call(|log, behind| {
            if sequence + behind > log.last {
                return None;
            }
            log.records.get(&sequence).map(|record| record.payload.clone())
        })
        .await
    }

    async fn next_of(&self, _: &str, from: u64) -> anyhow::Result<Option<(u64, Bytes)>> {
        self.call(|log, _| {
            log.records
                .range(from..)
                .find(|(_, record)| record.is_manifest)
                .map(|(at, record)| (*at, record.payload.clone()))
        })
        .await
    }

    async fn drop_before(&self, sequence: u64) -> anyhow::Result<()> {
        self.call(|log, _| log.records = log.records.split_off(&sequence)).await
    }

    /// An append that is on its way arrives, whatever becomes of its sender.
    async fn offer(&self, key: &str, after: u64, payload: Bytes) -> anyhow::Result<Option<u64>> {
        self.process.step().await;
        let (reply, answer) = oneshot::channel();
        {
            let world = &mut *self.process.world.lock();
            let rate = world.rates.failed_call / 4.0;
            let log = self.log;
            let is_manifest = key == MANIFEST_KEY;
            let is_late = world.fault_happens(rate, "appends stored after their time-out");
            let delay = world.millis(if is_late { 1600..12_000 } else { 1..6 });
            if !self.process.reaches_store(world) || world.fault_happens(rate, "appends lost") {
                drop(reply);
            } else if world.fault_happens(rate, "appends acknowledged with sequence 0") {
                return Ok(Some(0));
            } else {
                world.after(delay, move |world| {
                    let outcome = world.store(log, after, is_manifest, payload);
                    if !world.fault_happens(rate, "appends with their answer lost") {
                        let _sender_may_be_gone = reply.send(outcome);
                    }
                });
            }
        }
        let acknowledgement = async {
            match answer.await {
                Ok(outcome) => outcome,
                Err(_lost) => std::future::pending().await,
            }
        };
        let Ok(outcome) = timeout(TIMEOUT, acknowledgement).await else { bail!("timed out") };
        self.process.step().await;
        Ok(outcome)
    }

    async fn off_thread<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        Ok(work())
    }
}
