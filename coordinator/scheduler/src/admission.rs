//! Refuses a job that no node could ever hold, and finds the nearest one that would fit.

use std::collections::BTreeSet;

use remuda_common::{
    ids::NodeName,
    mistake::Mistake,
    refusal::Refusal,
    spec::{Demand, JobSpec},
    units::{Bytes, Cpus},
};

use crate::{
    Scheduler,
    placement::{Host, count, size},
    queue::Claims,
};

const WAIT_ANYWAY: &str = "`--wait-for-nodes` queues it anyway";

/// The demand cut down to what a node has.
fn trimmed(demand: &Demand, host: Host<'_>) -> Demand {
    let mut fitting = demand.clone();
    if host.matching_gpus(demand).next().is_none() {
        fitting.gpu_model = None;
    }
    fitting.gpus = demand.gpus.min(count(host.matching_gpus(&fitting)));
    fitting.cpus = demand.cpus.map(|cpus| cpus.min(host.inventory().cpus));
    fitting.memory = demand.memory.map(|memory| memory.min(host.inventory().memory));
    fitting
}

fn as_flags(demand: &Demand) -> String {
    let model = demand.gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
    let flags = [
        Some(format!("--gpus {model}{}", demand.gpus)),
        demand.cpus.map(|cpus| format!("--cpus {cpus}")),
        demand.memory.map(|memory| format!("--memory {}", memory.to_string().replace(' ', ""))),
    ];
    flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

impl Scheduler {
    pub fn admit(&self, spec: &JobSpec, wait_for_nodes: bool) -> Result<(), Mistake> {
        spec.check()?;
        let demand = spec.demand();
        if wait_for_nodes {
            return Ok(());
        }
        let mut refusals = Vec::new();
        for host in self.hosts() {
            match host.could_hold(&demand) {
                Ok(()) => return Ok(()),
                Err(refusal) => refusals.push((host, refusal, trimmed(&demand, host))),
            }
        }
        let nearest = refusals.into_iter().rev().max_by_key(|(_, _, fitting)| {
            (fitting.gpu_model.is_some(), fitting.gpus, fitting.memory, fitting.cpus)
        });
        let Some((host, refusal, fitting)) = nearest else {
            return Err(Mistake::new("no node has joined the cluster yet").hint(WAIT_ANYWAY));
        };
        let cause = match (&refusal, &host.inventory().gpu_fault) {
            (Refusal::TooFewGpus { .. } | Refusal::NoSuchModel { .. }, Some(fault)) => {
                format!(" ({fault})")
            }
            (Refusal::NoSuchModel { .. }, None) => self.known_models(),
            _ => String::new(),
        };
        let name = host.name;
        Err(Mistake::new(format!("no node could ever hold this job: {name} {refusal}{cause}"))
            .hint(format!("the nearest that fits is `{}`; {WAIT_ANYWAY}", as_flags(&fitting))))
    }

    fn known_models(&self) -> String {
        let gpus = self.hosts().flat_map(|host| &host.inventory().gpus);
        let models: BTreeSet<&str> = gpus.filter_map(|gpu| gpu.model.as_deref()).collect();
        match models.is_empty() {
            true => String::new(),
            false => format!(" (the cluster has {})", Vec::from_iter(models).join(", ")),
        }
    }

    /// The CPUs and memory that a task would get on the node where it would most likely start.
    pub fn likely_size(&self, demand: &Demand) -> Option<(NodeName, Cpus, Bytes)> {
        let best = self.best_offer(&Claims::default(), self.state.next_job_id(), demand);
        let host = match best {
            Some(grant) => self.host(&grant.node),
            None => self.hosts().find(|host| host.could_hold(demand).is_ok()),
        }?;
        let (cpus, memory) = size(demand, host.inventory());
        Some((host.name.clone(), cpus, memory))
    }
}
