//! What follows from an incident on a GPU: a note, a failed task, or a quarantine.

use std::collections::BTreeSet;

use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, JobId, NodeName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Ending,
    node::{
        gpu_fault::{GpuFault, Incident, Quarantine, Severity},
        inventory::{Gpu, Inventory},
    },
};

use crate::{Scheduler, event::Event, job::Stop};

/// Harm that lies further apart than this is bad luck, which a long and large job is sure to have.
pub(crate) const HARM_COUNTS_FOR: Seconds = Seconds::minutes(60);

impl Scheduler {
    /// Should a crash cut these events short, the agent repeats the incident, and they are finished.
    pub(crate) fn hear_of_incident(&mut self, now: Timestamp, node: &NodeName, incident: Incident) {
        let Some(host) = self.host(node).filter(|host| incident.number > host.node.incidents_heard)
        else {
            return;
        };
        let gravity = self.rules.policy.health.gravity(incident.symptom);
        let slice = incident.slice.as_ref().filter(|_| gravity < Severity::Quarantine);
        let is_struck = |gpu: &&Gpu| {
            *gpu.card() == incident.card && slice.is_none_or(|slice| *slice == gpu.uuid)
        };
        let struck = host.inventory().gpus.iter().filter(is_struck);
        let index = struck.clone().next().map(|gpu| gpu.index);
        let holders = struck
            .filter_map(|gpu| host.ledger.gpus.get(&gpu.uuid))
            .flat_map(|all| all.keys().copied());
        let holders = BTreeSet::from_iter(holders);
        let detail = incident.symptom.to_string();
        let known = host.node.quarantines.get(&incident.card).map(|known| known.is_enforced);

        let name = node.clone();
        let gpu = index.unwrap_or(0);
        let has_started = |id: &AttemptId| {
            self.state.live_attempt(*id).is_some_and(|(_, own)| own.started_at.is_some())
        };
        // On a shared GPU, nothing says whose data was spoilt.
        let is_one_running = holders.len() == 1 && holders.iter().all(has_started);
        if gravity == Severity::Quarantine && index.is_some() {
            let is_enforced = incident.symptom == GpuFault::Vanished || self.may_quarantine();
            if known < Some(is_enforced) {
                let quarantine = Quarantine { since: now, cause: detail.clone(), is_enforced };
                self.decide(
                    now,
                    Event::GpuQuarantined {
                        node: name.clone(),
                        card: incident.card.clone(),
                        quarantine,
                    },
                );
            }
            let ending = Ending::GpuFault { node: name, gpu, detail };
            for id in holders.iter().copied() {
                // One fault can strike several of a job's GPUs, and counts once.
                if self.stop_for_its_gpu(now, id, ending.clone()) && known != Some(true) {
                    self.note_harm(now, id.job, format!("{node}:{gpu} in attempt {}", id.number));
                }
            }
        } else if gravity == Severity::Contained && is_one_running {
            let ending = Ending::GpuError { node: name, gpu, detail };
            for id in &holders {
                self.stop_for_its_gpu(now, *id, ending.clone());
            }
        }
        let noted: Vec<_> = holders.into_iter().filter(|_| gravity > Severity::Notice).collect();
        self.decide(now, Event::IncidentHandled { node: node.clone(), incident, noted });
    }

    fn may_quarantine(&self) -> bool {
        let mut cards = 0;
        let mut quarantined = 0;
        for node in self.state.records().nodes.values() {
            let own = node.inventory.cards();
            cards += own.len();
            quarantined += node
                .quarantines
                .iter()
                .filter(|(card, it)| it.is_enforced && own.contains(card))
                .count();
        }
        let percent = self.rules.policy.health.most_quarantined_percent as usize;
        percent > 0 && quarantined < (cards * percent / 100).max(1)
    }

    /// False if it was stopping for another cause, or for this one already.
    fn stop_for_its_gpu(&mut self, now: Timestamp, id: AttemptId, ending: Ending) -> bool {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return false };
        // Its peers on other nodes may have been the first to fail of it.
        let is_open = attempt.stop.as_ref().is_none_or(|stop| match stop {
            Stop::End(why) | Stop::Retry { after: why, .. } => match why {
                Ending::Exited { code, .. } => *code != 0,
                Ending::GpuError { .. } => matches!(ending, Ending::GpuFault { .. }),
                _ => false,
            },
            _ => false,
        });
        let spec = &job.accepted.spec;
        let task = attempt.unit();
        let by_default = matches!(ending, Ending::GpuFault { .. }) || spec.retries.count > 0;
        let is_added = attempt.is_alone && !job.is_array();
        let stop = if is_added || (spec.retries.requeue.unwrap_or(by_default) && !spec.shell) {
            Stop::Retry { after: ending, at: now }
        } else {
            Stop::End(ending)
        };
        if is_open {
            self.decide(now, Event::StopRequested { job: id.job, task, stop });
        }
        is_open
    }

    /// A GPU or a node has gone bad under the job. One that does this again and again is held.
    pub(crate) fn note_harm(&mut self, now: Timestamp, job: JobId, to: String) {
        let most = self.rules.policy.health.hold_after as usize;
        if most == 0 {
            return;
        }
        self.decide(now, Event::JobHarmed { at: now, job, to });
        let is_due = self.state.job(job).is_some_and(|job| {
            job.harms.len() >= most && !job.is_held_for_harm() && !job.is_ending()
        });
        if is_due {
            self.decide(now, Event::JobHeld { job, by: UserName::scheduler() });
        }
    }

    /// Their jobs run on: they were placed after the fault.
    fn enforce_what_the_cap_allows(&mut self, now: Timestamp) {
        let waiting = self.hosts().flat_map(|host| {
            let own = host.node.quarantines.iter().filter(|(_, it)| !it.is_enforced);
            own.map(move |(card, it)| {
                (host.name.clone(), card.clone(), Quarantine { is_enforced: true, ..it.clone() })
            })
        });
        for (node, card, quarantine) in Vec::from_iter(waiting) {
            if self.may_quarantine() {
                self.decide(now, Event::GpuQuarantined { node, card, quarantine });
            }
        }
    }

    /// A card that has been moved to a known node brings its quarantine along.
    pub(crate) fn follow_moved_cards(&mut self, now: Timestamp, node: &NodeName, new: &Inventory) {
        let Some(known) = self.host(node).map(|host| host.inventory().cards()) else { return };
        let arrived = new.cards().into_iter().filter(|card| !known.contains(card));
        let marked = arrived.filter_map(|card| {
            let quarantine = self.hosts().find_map(|host| host.node.quarantines.get(card))?;
            Some(Event::GpuQuarantined {
                node: node.clone(),
                card: card.clone(),
                quarantine: quarantine.clone(),
            })
        });
        for event in Vec::from_iter(marked) {
            self.decide(now, event);
        }
    }

    /// Ends drains and quarantines, and forgets missing GPUs. For a whole node, it ends a back-off too.
    pub fn resume(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        gpu: Option<&str>,
    ) -> Result<(), UserError> {
        let (host, cards) = self.find_cards(node, gpu)?;
        let drained = host.node.drains().map(|(card, _)| card.cloned());
        let drained = drained
            .filter(|card| gpu.is_none() || card.as_ref().is_some_and(|card| cards.contains(card)));
        let undrained =
            drained.map(|card| Event::DrainSet { node: node.clone(), card, drain: None });
        let out = cards.iter().filter(|card| host.node.is_out_of_service(card));
        let resumed = out.map(|card| Event::GpuResumed { node: node.clone(), card: card.clone() });
        for event in undrained.chain(resumed).collect::<Vec<_>>() {
            self.decide(now, event);
        }
        if gpu.is_none() {
            self.start_afresh(now, node);
        }
        self.enforce_what_the_cap_allows(now);
        Ok(())
    }
}
