//! What follows from an incident on a GPU: a note, a failed task, or a quarantine.

use std::collections::BTreeSet;

use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        time::Timestamp,
    },
    job::ending::Ending,
    node::{
        gpu_fault::{GpuFault, Incident, Quarantine, Severity},
        inventory::{Gpu, Inventory},
    },
    policy::Policy,
};

use crate::{
    nodes::ClusterView,
    state::{
        State,
        event::Event,
        job::{Job, Stop},
    },
};

/// What to do about one incident.
#[derive(Default)]
pub(crate) struct IncidentPlan {
    pub quarantine: Option<Event>,
    /// The attempts that hold the affected GPU.
    pub holders: BTreeSet<AttemptId>,
    /// If set, the holders are stopped for this reason.
    pub ending: Option<Ending>,
    /// If set, the fault counts against each stopped job, under this name for the GPU.
    pub implicates: Option<String>,
    /// Whether the holders get a note of the incident.
    pub is_noted: bool,
}

/// `None` if the node is unknown or the incident has been handled already.
pub(crate) fn plan_incident(
    now: Timestamp,
    cluster: ClusterView<'_>,
    name: &NodeName,
    incident: &Incident,
) -> Option<IncidentPlan> {
    let node = cluster.node(name).filter(|node| incident.number > node.record.incidents_heard)?;
    let severity = cluster.rules.policy.health.severity(incident.symptom);
    // A quarantine takes the whole card. Anything less affects only the MIG slice that is named.
    let slice = if severity < Severity::Quarantine { incident.slice.as_ref() } else { None };
    let is_affected =
        |gpu: &&Gpu| *gpu.card() == incident.card && slice.is_none_or(|slice| *slice == gpu.uuid);
    let affected = node.inventory().gpus.iter().filter(is_affected);
    let mut plan =
        IncidentPlan { is_noted: severity > Severity::Notice, ..IncidentPlan::default() };
    let Some(gpu) = affected.clone().next().map(|gpu| gpu.index) else { return Some(plan) };
    for holders in affected.filter_map(|gpu| node.ledger.gpus.get(&gpu.uuid)) {
        plan.holders.extend(holders.keys());
    }

    let detail = incident.symptom.to_string();
    if severity == Severity::Quarantine {
        let was_enforced =
            node.record.quarantines.get(&incident.card).map(|known| known.is_enforced);
        let is_enforced = incident.symptom == GpuFault::Vanished || may_quarantine(cluster.state);
        if was_enforced < Some(is_enforced) {
            let quarantine = Quarantine { since: now, cause: detail.clone(), is_enforced };
            plan.quarantine = Some(Event::GpuQuarantined {
                node: name.clone(),
                card: incident.card.clone(),
                quarantine,
            });
        }
        if was_enforced != Some(true) {
            plan.implicates = Some(format!("{name}:{gpu}"));
        }
        plan.ending = Some(Ending::GpuFault { node: name.clone(), gpu, detail });
    } else if severity == Severity::Contained {
        // On a shared GPU, nothing says whose data was corrupted.
        if plan.holders.len() == 1 && plan.holders.iter().all(|id| cluster.state.has_started(*id)) {
            plan.ending = Some(Ending::GpuError { node: name.clone(), gpu, detail });
        }
    }
    Some(plan)
}

/// Whether the policy's cap on quarantined cards leaves room for one more.
pub(crate) fn may_quarantine(state: &State) -> bool {
    let mut cards = 0;
    let mut quarantined = 0;
    for node in state.records().nodes.values() {
        let present = node.inventory.cards();
        cards += present.len();
        quarantined += node
            .quarantines
            .iter()
            .filter(|(card, quarantine)| quarantine.is_enforced && present.contains(card))
            .count();
    }
    let percent = state.policy().health.most_quarantined_percent as usize;
    percent > 0 && quarantined < (cards * percent / 100).max(1)
}

/// Stops an attempt because of its GPU. `None` if the attempt is stopping for another cause, or for
/// this one already.
pub(crate) fn stop_for_gpu(
    now: Timestamp,
    state: &State,
    id: AttemptId,
    ending: Ending,
) -> Option<Event> {
    let (job, attempt) = state.live_attempt(id)?;
    // The attempt's peers on other nodes may have failed of this fault before it was reported.
    let may_be_the_cause = match &attempt.stop {
        None => true,
        Some(Stop::End(earlier) | Stop::Retry { after: earlier, .. }) => match earlier {
            Ending::Exited { code, .. } => *code != 0,
            Ending::GpuError { .. } => matches!(ending, Ending::GpuFault { .. }),
            _ => false,
        },
        Some(_) => false,
    };
    if !may_be_the_cause {
        return None;
    }
    let spec = &job.accepted.spec;
    let requeues_by_default = matches!(ending, Ending::GpuFault { .. }) || spec.retries.count > 0;
    let requeues = spec.retries.requeue.unwrap_or(requeues_by_default) && !spec.shell;
    let is_added_task = attempt.is_alone && !job.is_array();
    let stop = if is_added_task || requeues {
        Stop::Retry { after: ending, at: now }
    } else {
        Stop::End(ending)
    };
    Some(Event::StopRequested { job: id.job, task: attempt.unit(), stop })
}

/// Whether so much hardware has lately failed under the job that the job must be held.
pub(crate) fn must_hold(job: &Job, policy: &Policy) -> bool {
    job.hardware_faults.len() >= policy.health.hold_after as usize
        && !job.is_held_for_faults()
        && !job.is_ending()
}

/// The events that would enforce each quarantine that the cap has left unenforced. Jobs on those
/// cards run on, since they were placed after the fault.
pub(crate) fn unenforced_quarantines(state: &State) -> Vec<Event> {
    let mut events = Vec::new();
    for (name, node) in &state.records().nodes {
        for (card, quarantine) in
            node.quarantines.iter().filter(|(_, quarantine)| !quarantine.is_enforced)
        {
            let quarantine = Quarantine { is_enforced: true, ..quarantine.clone() };
            events.push(Event::GpuQuarantined {
                node: name.clone(),
                card: card.clone(),
                quarantine,
            });
        }
    }
    events
}

/// The quarantines that come along with cards that have been moved into a known node.
pub(crate) fn quarantines_of_moved_cards(
    state: &State,
    node: &NodeName,
    new: &Inventory,
) -> Vec<Event> {
    let nodes = &state.records().nodes;
    let Some(known) = nodes.get(node).map(|record| record.inventory.cards()) else {
        return Vec::new();
    };
    let mut events = Vec::new();
    for card in new.cards().into_iter().filter(|card| !known.contains(card)) {
        if let Some(quarantine) = nodes.values().find_map(|other| other.quarantines.get(card)) {
            events.push(Event::GpuQuarantined {
                node: node.clone(),
                card: card.clone(),
                quarantine: quarantine.clone(),
            });
        }
    }
    events
}
