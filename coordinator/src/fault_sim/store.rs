//! JetStream, as a head sees it: any call may be lost on its way there or back, or arrive late.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{anyhow, bail};
use bytes::Bytes;
use rand::RngExt;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{head::Life, world::World};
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
pub struct Stored {
    /// Each with whether it is a manifest.
    records: BTreeMap<u64, (bool, Bytes)>,
    last: u64,
}

impl World {
    fn store(&mut self, log: usize, after: u64, is_manifest: bool, payload: Bytes) -> Option<u64> {
        (self.logs[log].last == after).then_some(())?;
        self.tally.digest = crc32fast::hash(
            &[&self.tally.digest.to_be_bytes()[..], &payload[..payload.len().min(5)]].concat(),
        );
        if log == JOURNAL {
            self.see_record(after + 1, &payload);
        }
        self.logs[log].records.insert(after + 1, (is_manifest, payload));
        self.logs[log].last = after + 1;
        Some(after + 1)
    }

    pub fn damage_newest_snapshot(&mut self) {
        let records = &mut self.logs[SNAPSHOTS].records;
        let Some(manifest) =
            records.iter().rfind(|(_, (is_manifest, _))| *is_manifest).map(|(at, _)| *at)
        else {
            return;
        };
        let at = manifest - self.rng.random_range(0..2);
        if self.rng.random_bool(0.5) {
            drop(records.remove(&at))
        } else {
            records.entry(at).or_default().1 = Bytes::from_static(&[0; 40])
        }
        self.count("damaged snapshots");
    }
}

#[derive(Clone)]
pub struct SimulatedLog {
    life: Life,
    log: usize,
    trouble: watch::Sender<Option<String>>,
}

pub fn snapshots(life: &Life) -> Snapshots<SimulatedLog> {
    let open = |log| SimulatedLog { life: life.clone(), log, trouble: watch::Sender::new(None) };
    Snapshots { log: open(SNAPSHOTS), journal: open(JOURNAL) }
}

impl SimulatedLog {
    /// `look` is told by how many records the replica that answers is behind.
    async fn call<T>(&self, look: impl FnOnce(&mut Stored, u64) -> T) -> anyhow::Result<T> {
        self.life.step().await;
        let (answer, delay) = {
            let world = &mut *self.life.world.lock();
            let is_stale =
                world.has_three_heads && world.befalls(world.rates.stale_read, "stale reads");
            let behind = if is_stale { world.rng.random_range(1..4) } else { 0 };
            let gets_through =
                self.life.reaches_store(world) && !world.chance(world.rates.failed_call / 10.0);
            (gets_through.then(|| look(&mut world.logs[self.log], behind)), world.millis(1..4))
        };
        sleep(if answer.is_some() { delay } else { TIMEOUT }).await;
        answer.ok_or_else(|| anyhow!("timed out"))
    }
}

impl Life {
    fn reaches_store(&self, world: &World) -> bool {
        !self.is_cut_off(world) && Instant::now() >= world.store_is_down_until
    }
}

impl AppendLog for SimulatedLog {
    fn name(&self) -> &'static str {
        ["journal", "snapshots"][self.log]
    }

    fn record_room(&self) -> usize {
        self.life.world.lock().record_room.max(if self.log == SNAPSHOTS { 8000 } else { 0 })
    }

    fn max_lag(&self) -> Duration {
        Duration::from_secs(if self.life.world.lock().has_three_heads { 30 } else { 0 })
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
            Some(log.records.get(&sequence).filter(|_| sequence + behind <= log.last)?.1.clone())
        })
        .await
    }

    async fn next_of(&self, _: &str, from: u64) -> anyhow::Result<Option<(u64, Bytes)>> {
        self.call(|log, _| {
            log.records
                .range(from..)
                .find(|(_, (is_manifest, _))| *is_manifest)
                .map(|(at, (_, content))| (*at, content.clone()))
        })
        .await
    }

    async fn drop_before(&self, sequence: u64) -> anyhow::Result<()> {
        self.call(|log, _| log.records = log.records.split_off(&sequence)).await
    }

    /// Once it is on its way it arrives, whatever becomes of its sender.
    async fn offer(&self, key: &str, after: u64, payload: Bytes) -> anyhow::Result<Option<u64>> {
        self.life.step().await;
        let (reply, answer) = oneshot::channel();
        {
            let world = &mut *self.life.world.lock();
            let rate = world.rates.failed_call / 4.0;
            let log = self.log;
            let is_manifest = key == MANIFEST_KEY;
            let is_late = world.befalls(rate, "appends stored after their time-out");
            let delay = world.millis(if is_late { 1600..12_000 } else { 1..6 });
            if !self.life.reaches_store(world) || world.befalls(rate, "appends lost") {
                drop(reply);
            } else if world.befalls(rate, "appends acknowledged with sequence 0") {
                return Ok(Some(0));
            } else {
                world.after(delay, move |world| {
                    let outcome = world.store(log, after, is_manifest, payload);
                    if !world.befalls(rate, "appends with their answer lost") {
                        let _sender_may_be_gone = reply.send(outcome);
                    }
                });
            }
        }
        let heard = async {
            match answer.await {
                Ok(outcome) => outcome,
                Err(_lost) => std::future::pending().await,
            }
        };
        let Ok(outcome) = timeout(TIMEOUT, heard).await else { bail!("timed out") };
        self.life.step().await;
        Ok(outcome)
    }

    async fn off_thread<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        Ok(work())
    }
}
