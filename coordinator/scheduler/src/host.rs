//! A node with all that is known of it: its record, its ledger, and what its agent last said.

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
    Scheduler, State,
    liveness::Hearing,
    node::{Ledger, Node},
};

/// A node's latest usage sample.
#[derive(Debug, Default, Clone)]
pub struct Load {
    pub host: HostUsage,
    pub gpus: Vec<GpuReading>,
    pub attempts: Vec<AttemptUsage>,
    pub cached: Vec<Fingerprint>,
}

/// A sample, less what the node had granted when it was taken. A node must not lose score for
/// doing what it was told, nor for the last figures of a job that has since ended.
pub(crate) struct Sample {
    host: HostUsage,
    readings: Vec<GpuReading>,
    attempts: Vec<AttemptUsage>,
    cached: Arc<BTreeSet<Fingerprint>>,
    outside: u8,
    outside_on_gpus: BTreeMap<GpuUuid, u8>,
}

/// A hardware slowdown halves the clocks.
const THROTTLED: u8 = 50;

fn percent(value: u64) -> u8 {
    value.min(100) as u8
}

impl Sample {
    pub fn new(Load { host: usage, gpus, attempts, cached }: Load, host: Host<'_>) -> Self {
        let granted_cpus = host.ledger.cpus.share(100, host.inventory().cpus.0).0;
        let cpus = u64::from(usage.cpu_percent.unwrap_or(0)).saturating_sub(granted_cpus);
        let memory =
            (usage.memory_used_bytes - host.ledger.memory).share(100, usage.memory_total_bytes.0);
        let ungranted =
            gpus.iter().filter(|reading| !host.ledger.gpus.contains_key(&reading.gpu.uuid));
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

#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    pub name: &'a NodeName,
    pub node: &'a Node,
    pub ledger: &'a Ledger,
    sample: Option<&'a Sample>,
    pub answering: bool,
}

impl Scheduler {
    pub(crate) fn hosts(&self) -> impl Iterator<Item = Host<'_>> {
        self.state.records().nodes.keys().filter_map(|name| self.host(name))
    }

    /// As a node has last measured them, unless it is silent.
    pub fn readings(&self, node: &NodeName) -> Option<(HostUsage, Vec<GpuReading>)> {
        let sample = self.host(node).filter(|host| host.answering)?.sample?;
        Some((sample.host, sample.readings.clone()))
    }

    pub(crate) fn host(&self, name: &NodeName) -> Option<Host<'_>> {
        Host::find(name, &self.state, &self.hearing, &self.samples)
    }
}

impl<'a> Host<'a> {
    pub fn find(
        name: &NodeName,
        state: &'a State,
        hearing: &Hearing,
        samples: &'a BTreeMap<NodeName, Arc<Sample>>,
    ) -> Option<Self> {
        let (name, node) = state.records().nodes.get_key_value(name)?;
        let ledger = state.ledger(name);
        let sample = samples.get(name).map(Arc::as_ref);
        let answering = hearing.is_answering(name);
        Some(Self { name, node, ledger, sample, answering })
    }

    pub fn inventory(self) -> &'a Inventory {
        &self.node.inventory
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

    /// How much less a task would get of it than of an idle and sound one, in percent.
    pub fn drawback_of(self, gpu: &Gpu) -> u8 {
        if self.node.quarantines.contains_key(gpu.card()) {
            return u8::MAX;
        }
        let outside = self.sample.and_then(|sample| sample.outside_on_gpus.get(&gpu.uuid).copied());
        let is_throttled =
            self.reading(&gpu.uuid).is_some_and(|it| !it.vitals.throttled_by.is_empty());
        outside.unwrap_or(0).max(if is_throttled { THROTTLED } else { 0 })
    }

    /// Whether the node would start any task at all.
    pub fn is_open(self) -> Result<(), FitError> {
        if !self.answering {
            return Err(FitError::Silent);
        }
        if let Some(drain) = self.node.drain.as_ref().filter(|drain| drain.has_begun) {
            return Err(FitError::Drained { drain: drain.clone() });
        }
        if let Some(detail) = &self.inventory().fault {
            return Err(FitError::NodeFault { detail: detail.clone() });
        }
        match &self.node.reputation.rest {
            Some(rest) => {
                Err(FitError::BackingOff { until: rest.until, detail: rest.detail.clone() })
            }
            None => Ok(()),
        }
    }
}
