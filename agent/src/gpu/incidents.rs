//! The incidents that the coordinator has yet to journal. They are kept on disk meanwhile.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use remuda_common::{
    base::{ids::GpuUuid, time::Timestamp},
    node::gpu_fault::{GpuFault, Incident},
};
use serde::{Deserialize, Serialize};

use crate::{
    Node, off_thread,
    state_dir::{if_present, replace},
};

const PER_REPORT: usize = 32;
/// A program can raise one Xid thousands of times a second.
const REPEATS_AFTER: Duration = Duration::from_secs(1);

/// Of each symptom on each GPU, only the latest is kept. So there are few, and a flood of one
/// cannot push out a graver one.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Incidents {
    last_number: u64,
    unheard: Vec<Incident>,
    /// As last read, so that errors are noticed that came while the agent was down.
    pub uncorrectable_errors: BTreeMap<GpuUuid, u64>,
    /// By card and code, how often each Xid has come since the agent started, and when it last did.
    #[serde(skip)]
    pub xids: BTreeMap<(GpuUuid, u32), (u64, Timestamp)>,
}

fn file(root: &Path) -> PathBuf {
    root.join("incidents")
}

impl Incidents {
    /// This blocks.
    pub fn open(root: &Path) -> Self {
        let read = || -> io::Result<Option<Self>> {
            Ok(if_present(fs::read(file(root)))?
                .map(|json| serde_json::from_slice(&json))
                .transpose()?)
        };
        let stored = read().inspect_err(|error| {
            tracing::warn!(
                "a GPU's incident may be lost: cannot read {}: {error}",
                file(root).display()
            )
        });
        stored.ok().flatten().unwrap_or_default()
    }

    pub fn to_report(&self) -> Vec<Incident> {
        self.unheard.iter().take(PER_REPORT).cloned().collect()
    }

    pub fn forget_up_to(&mut self, heard: u64) -> bool {
        self.last_number = self.last_number.max(heard);
        self.unheard.extract_if(.., |incident| incident.number <= heard).count() > 0
    }

    /// Whether there is now more to report.
    fn add(
        &mut self,
        now: Timestamp,
        card: GpuUuid,
        slice: Option<GpuUuid>,
        symptom: GpuFault,
    ) -> bool {
        let is_same = |known: &Incident| {
            (&known.card, &known.slice, known.symptom) == (&card, &slice, symptom)
        };
        if let GpuFault::Xid(xid) = symptom {
            let (count, at) = self.xids.entry((card.clone(), xid)).or_insert((0, now));
            *count += 1;
            if *count > 1 && slice.is_none() && now < *at + REPEATS_AFTER {
                return false;
            }
            *at = now;
        }
        self.unheard.retain(|known| !is_same(known));
        // By the clock, so that numbers still rise after the state directory has been emptied.
        self.last_number = (self.last_number + 1).max(now.millis().unsigned_abs());
        self.unheard.push(Incident { number: self.last_number, card, slice, symptom });
        true
    }
}

pub(crate) fn raise(node: &Node, card: GpuUuid, slice: Option<GpuUuid>, symptom: GpuFault) {
    if node
        .incidents
        .send_if_modified(|incidents| incidents.add(crate::now(), card.clone(), slice, symptom))
    {
        tracing::warn!("{card}: {symptom}");
    }
}

pub(crate) async fn keep_on_disk(node: &Arc<Node>) -> anyhow::Result<()> {
    let mut incidents = node.incidents.subscribe();
    loop {
        incidents.changed().await?;
        let json = serde_json::to_vec(&*incidents.borrow_and_update())?;
        let path = file(&node.store.root);
        if let Err(error) = off_thread(move || replace(&path, &json, 0o600)).await {
            tracing::warn!("a restart of the agent may lose a GPU's incident: {error}");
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
        let symptoms =
            |of: &Incidents| of.to_report().iter().map(|it| it.symptom).collect::<Vec<_>>();
        assert_eq!(symptoms(&incidents), [GpuFault::Xid(62), GpuFault::Xid(13)]);
        assert_eq!(incidents.xids[&(card, 13)].0, 9995);
        incidents.forget_up_to(5);
        assert_eq!(symptoms(&incidents), [GpuFault::Xid(13)]);
    }
}
