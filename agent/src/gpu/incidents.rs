//! The GPU faults that the coordinator has yet to journal. They are kept on disk meanwhile.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use remuda_client::files::{PRIVATE, if_present, replace};
use remuda_common::{
    base::{ids::GpuUuid, time::Timestamp},
    node::gpu_fault::{GpuFault, Incident},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::base::{now, off_thread};

const MAX_PER_REPORT: usize = 32;
/// A program can raise one Xid thousands of times a second, so repeats within this time are only counted.
const MIN_REPEAT_INTERVAL: Duration = Duration::from_secs(1);

/// How often one Xid has come on one card since the agent started.
#[derive(Clone, Copy)]
pub struct XidCount {
    pub count: u64,
    /// When the Xid last became an incident.
    pub last_at: Timestamp,
}

/// The content of the log. Only the latest incident of each fault on each GPU is kept. So there are few,
/// and a flood of one fault cannot push out a graver one.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Incidents {
    last_number: u64,
    #[serde(rename = "unheard")]
    unacknowledged: Vec<Incident>,
    /// Each card's count at the latest probe, which reveals errors that came while the agent was down.
    pub uncorrectable_errors: BTreeMap<GpuUuid, u64>,
    /// The counts by card and Xid.
    #[serde(skip)]
    pub xids: BTreeMap<(GpuUuid, u32), XidCount>,
}

impl Incidents {
    /// This blocks.
    fn load(file: &Path) -> io::Result<Self> {
        match if_present(fs::read(file))? {
            Some(json) => Ok(serde_json::from_slice(&json)?),
            None => Ok(Self::default()),
        }
    }

    /// The oldest incidents, as many as one report takes.
    pub fn to_report(&self) -> Vec<Incident> {
        self.unacknowledged.iter().take(MAX_PER_REPORT).cloned().collect()
    }

    /// Returns whether any incident was dropped.
    fn acknowledge(&mut self, up_to: u64) -> bool {
        self.last_number = self.last_number.max(up_to);
        self.unacknowledged.extract_if(.., |incident| incident.number <= up_to).count() > 0
    }

    /// Returns whether there is something new to report.
    fn add(
        &mut self,
        now: Timestamp,
        card: GpuUuid,
        slice: Option<GpuUuid>,
        fault: GpuFault,
    ) -> bool {
        if let GpuFault::Xid(xid) = fault {
            let unseen = XidCount { count: 0, last_at: now };
            let seen = self.xids.entry((card.clone(), xid)).or_insert(unseen);
            seen.count += 1;
            if seen.count > 1 && slice.is_none() && now < seen.last_at + MIN_REPEAT_INTERVAL {
                return false;
            }
            seen.last_at = now;
        }
        self.unacknowledged
            .retain(|known| known.card != card || known.slice != slice || known.symptom != fault);
        // Numbers follow the clock, so that they still rise after the state directory has been emptied.
        self.last_number = (self.last_number + 1).max(now.millis().unsigned_abs());
        self.unacknowledged.push(Incident {
            number: self.last_number,
            card,
            slice,
            symptom: fault,
        });
        true
    }
}

/// The node's log of incidents. Clones share it, and only its methods change it.
#[derive(Clone)]
pub struct IncidentLog {
    file: PathBuf,
    incidents: watch::Sender<Incidents>,
}

impl IncidentLog {
    /// This blocks.
    pub fn open(state_dir: &Path) -> Self {
        let file = state_dir.join("incidents");
        let incidents = Incidents::load(&file).unwrap_or_else(|error| {
            tracing::warn!("a GPU's incident may be lost: cannot read {}: {error}", file.display());
            Incidents::default()
        });
        Self { file, incidents: watch::Sender::new(incidents) }
    }

    pub fn subscribe(&self) -> watch::Receiver<Incidents> {
        self.incidents.subscribe()
    }

    /// Records a fault of a card, or of one slice of it.
    pub fn raise(&self, card: GpuUuid, slice: Option<GpuUuid>, fault: GpuFault) {
        let add = |incidents: &mut Incidents| incidents.add(now(), card.clone(), slice, fault);
        if self.incidents.send_if_modified(add) {
            tracing::warn!("{card}: {fault}");
        }
    }

    /// Drops the incidents up to this number, which the coordinator has journalled.
    pub fn acknowledge(&self, up_to: u64) {
        self.incidents.send_if_modified(|incidents| incidents.acknowledge(up_to));
    }

    pub(super) fn set_uncorrectable_errors(&self, counts: &BTreeMap<GpuUuid, u64>) {
        self.incidents.send_if_modified(|incidents| {
            let has_changed = incidents.uncorrectable_errors != *counts;
            incidents.uncorrectable_errors.clone_from(counts);
            has_changed
        });
    }

    /// Writes the log to disk after each change.
    pub async fn persist(&self) -> anyhow::Result<()> {
        let mut incidents = self.subscribe();
        loop {
            incidents.changed().await?;
            let json = serde_json::to_vec(&*incidents.borrow_and_update())?;
            let file = self.file.clone();
            if let Err(error) = off_thread(move || replace(&file, &json, PRIVATE)).await {
                tracing::warn!("a restart of the agent may lose a GPU's incident: {error}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_xid_leaves_the_graver_one_before_it() {
        let mut incidents = Incidents::default();
        let card = "GPU-a".parse::<GpuUuid>().unwrap();
        let at = Timestamp::from_millis;
        incidents.add(at(5), card.clone(), None, GpuFault::Xid(62));
        for millis in 5..10_000 {
            incidents.add(at(millis), card.clone(), None, GpuFault::Xid(13));
        }
        let faults = |incidents: &Incidents| -> Vec<_> {
            incidents.to_report().iter().map(|incident| incident.symptom).collect()
        };
        assert_eq!(faults(&incidents), [GpuFault::Xid(62), GpuFault::Xid(13)]);
        assert_eq!(incidents.xids[&(card, 13)].count, 9995);
        incidents.acknowledge(5);
        assert_eq!(faults(&incidents), [GpuFault::Xid(13)]);
    }
}
