//! A node with all that is known about it: its record, its ledger, and its agent's latest sample.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    api::fit_error::FitError,
    base::ids::{AttemptId, GpuUuid, NodeName},
    job::cache_keys::Fingerprint,
    node::inventory::{Gpu, Inventory},
    protocol::telemetry::{AttemptUsage, GpuReading, HostUsage},
};

use crate::{
    nodes::liveness::HeartbeatTracker,
    state::{
        State,
        node::{Ledger, NodeRecord},
    },
};

/// A node's latest usage sample.
#[derive(Debug, Default, Clone)]
pub struct Load {
    pub host: HostUsage,
    pub gpus: Vec<GpuReading>,
    pub attempts: Vec<AttemptUsage>,
    pub cached: Vec<Fingerprint>,
}

/// A usage sample, with the load from outside remuda worked out when the sample arrived. A node
/// must not lose score for running its tasks, nor for the last figures of a job that has since
/// ended.
pub(crate) struct LoadSample {
    host: HostUsage,
    readings: Vec<GpuReading>,
    attempts: Vec<AttemptUsage>,
    cached: Arc<BTreeSet<Fingerprint>>,
    /// The load on CPUs or memory that remuda has not granted, in percent.
    outside: u8,
    outside_on_gpus: BTreeMap<GpuUuid, u8>,
}

/// The penalty of a throttled GPU, in percent. A hardware slowdown halves the clocks.
const THROTTLED_PENALTY: u8 = 50;

fn percent(value: u64) -> u8 {
    value.min(100) as u8
}

impl LoadSample {
    pub fn new(Load { host: usage, gpus, attempts, cached }: Load, node: NodeSnapshot<'_>) -> Self {
        let granted_cpus = node.ledger.cpus.share(100, node.inventory().cpus.0).0;
        let cpus = u64::from(usage.cpu_percent.unwrap_or(0)).saturating_sub(granted_cpus);
        let memory =
            (usage.memory_used_bytes - node.ledger.memory).share(100, usage.memory_total_bytes.0);
        let ungranted =
            gpus.iter().filter(|reading| !node.ledger.gpus.contains_key(&reading.gpu.uuid));
        let on_gpus = ungranted.map(|reading| {
            let memory = reading.memory_used_bytes.zip(reading.gpu.memory);
            let memory = memory.map_or(0, |(used, total)| used.share(100, total.0).0);
            (
                reading.gpu.uuid.clone(),
                percent(memory.max(reading.utilization_percent.unwrap_or(0).into())),
            )
        });
        Self {
            outside: percent(cpus.max(memory.0)),
            outside_on_gpus: on_gpus.collect(),
            host: usage,
            readings: gpus,
            attempts,
            cached: Arc::new(cached.into_iter().collect()),
        }
    }
}

/// A borrowed view of one node.
#[derive(Clone, Copy)]
pub(crate) struct NodeSnapshot<'a> {
    pub name: &'a NodeName,
    pub record: &'a NodeRecord,
    pub ledger: &'a Ledger,
    sample: Option<&'a LoadSample>,
    /// Whether the node's heartbeats arrive.
    pub answering: bool,
}

impl<'a> NodeSnapshot<'a> {
    pub fn find(
        name: &NodeName,
        state: &'a State,
        heartbeats: &HeartbeatTracker,
        samples: &'a BTreeMap<NodeName, Arc<LoadSample>>,
    ) -> Option<Self> {
        let (name, record) = state.records().nodes.get_key_value(name)?;
        let ledger = state.ledger(name);
        let sample = samples.get(name).map(Arc::as_ref);
        let answering = heartbeats.is_answering(name);
        Some(Self { name, record, ledger, sample, answering })
    }

    pub fn inventory(self) -> &'a Inventory {
        &self.record.inventory
    }

    /// The node's latest readings, and those of its GPUs.
    pub fn readings(self) -> Option<(HostUsage, Vec<GpuReading>)> {
        self.sample.map(|sample| (sample.host, sample.readings.clone()))
    }

    pub fn reading(self, gpu: &GpuUuid) -> Option<&'a GpuReading> {
        self.sample?.readings.iter().find(|reading| reading.gpu.uuid == *gpu)
    }

    pub fn usage_of(self, id: AttemptId) -> Option<&'a AttemptUsage> {
        self.sample?.attempts.iter().find(|usage| usage.id() == id)
    }

    pub fn cached(self) -> Option<&'a Arc<BTreeSet<Fingerprint>>> {
        self.sample.map(|sample| &sample.cached)
    }

    pub fn outside_load(self) -> u32 {
        self.sample.map_or(0, |sample| sample.outside.into())
    }

    pub fn has_image(self, image: &str) -> bool {
        self.cached().is_some_and(|cached| cached.contains(&Fingerprint::of_image(image)))
    }

    /// How much less a task would get of this GPU than of an idle and healthy one, in percent.
    pub fn penalty_of(self, gpu: &Gpu) -> u8 {
        if self.record.quarantines.contains_key(gpu.card()) {
            return u8::MAX;
        }
        let outside = self.sample.and_then(|sample| sample.outside_on_gpus.get(&gpu.uuid).copied());
        let is_throttled = self
            .reading(&gpu.uuid)
            .is_some_and(|reading| !reading.extended.throttled_by.is_empty());
        outside.unwrap_or(0).max(if is_throttled { THROTTLED_PENALTY } else { 0 })
    }

    /// Whether the node would start any task at all.
    pub fn is_open(self) -> Result<(), FitError> {
        if !self.answering {
            return Err(FitError::Silent);
        }
        if let Some(drain) = self.record.drain.as_ref().filter(|drain| drain.has_begun) {
            return Err(FitError::Drained { drain: drain.clone() });
        }
        if let Some(detail) = &self.inventory().fault {
            return Err(FitError::NodeFault { detail: detail.clone() });
        }
        match &self.record.reputation.backoff {
            Some(backoff) => {
                Err(FitError::BackingOff { until: backoff.until, detail: backoff.detail.clone() })
            }
            None => Ok(()),
        }
    }
}
