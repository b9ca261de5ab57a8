//! A node with all that is known of it: its record, its ledger, and what its agent last said.

use std::collections::BTreeMap;

use remuda_common::{
    ids::{AttemptId, GpuUuid, NodeName},
    inventory::Inventory,
    refusal::Refusal,
    telemetry::{GpuReading, HostUsage},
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
    /// What tasks say is left of their job's work.
    pub remaining_work: Vec<(AttemptId, f64)>,
}

/// A sample, less what the node had granted when it was taken. A node must not lose score for
/// doing what it was told, nor for the last figures of a job that has since ended.
#[derive(Clone)]
pub(crate) struct Sample {
    readings: Vec<GpuReading>,
    outside: u8,
    outside_on_gpus: BTreeMap<GpuUuid, u8>,
}

fn percent(value: u64) -> u8 {
    value.min(100) as u8
}

impl Sample {
    pub fn new(Load { host: usage, gpus, .. }: Load, host: Host<'_>) -> Self {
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
            readings: gpus,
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

    pub(crate) fn host(&self, name: &NodeName) -> Option<Host<'_>> {
        Host::find(name, &self.state, &self.hearing, &self.samples)
    }
}

impl<'a> Host<'a> {
    pub fn find(
        name: &NodeName,
        state: &'a State,
        hearing: &Hearing,
        samples: &'a BTreeMap<NodeName, Sample>,
    ) -> Option<Self> {
        let (name, node) = state.records().nodes.get_key_value(name)?;
        let (ledger, sample, answering) =
            (state.ledger(name), samples.get(name), hearing.is_answering(name));
        Some(Self { name, node, ledger, sample, answering })
    }

    pub fn inventory(self) -> &'a Inventory {
        &self.node.inventory
    }

    pub fn reading(self, gpu: &GpuUuid) -> Option<&'a GpuReading> {
        self.sample?.readings.iter().find(|reading| reading.gpu.uuid == *gpu)
    }

    pub fn outside_load_of(self, gpu: &GpuUuid) -> u8 {
        self.sample.and_then(|sample| sample.outside_on_gpus.get(gpu).copied()).unwrap_or(0)
    }

    /// Whether the node would start any task at all.
    pub fn is_open(self) -> Result<(), Refusal> {
        if !self.answering {
            return Err(Refusal::Silent);
        }
        if let Some(detail) = &self.inventory().fault {
            return Err(Refusal::NodeFault { detail: detail.clone() });
        }
        match &self.node.strikes.rest {
            Some(rest) => {
                Err(Refusal::BackingOff { until: rest.until, detail: rest.detail.clone() })
            }
            None => Ok(()),
        }
    }

    /// From 0 to 100.
    pub fn score(self) -> u8 {
        let unloaded = 100 - self.sample.map_or(0, |sample| sample.outside);
        percent(u64::from(unloaded) / (u64::from(self.node.strikes.count) + 1))
    }
}
