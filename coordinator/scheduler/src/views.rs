//! Nodes and GPUs as people, programs and agents are shown them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use remuda_common::{
    api::nodes::{GpuView, NodeView},
    base::{
        ids::{AttemptId, GpuUuid, JobId, NodeName},
        time::Timestamp,
        units::Gpus,
    },
    job::{ending::Ending, state::JobState},
    node::{
        inventory::Gpu,
        state::{GpuState, NodeState},
    },
    protocol::{
        agent::{Assignment, HaltCause, StopOrder},
        telemetry::{ProcessOwner, Totals},
    },
};

use crate::{Scheduler, host::Host, job::Stop, node::Liveness};

fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

impl Host<'_> {
    fn state(self) -> NodeState {
        match self.node.liveness {
            Liveness::Lost => NodeState::Lost,
            _ if !self.answering => NodeState::Suspect,
            _ if self.node.drain.as_ref().is_some_and(|drain| drain.has_begun) => {
                if self.ledger.attempts.is_empty() {
                    NodeState::Drained
                } else {
                    NodeState::Draining
                }
            }
            _ if self.is_open().is_err() => NodeState::Faulty,
            _ => NodeState::Ready,
        }
    }

    fn gpu_state(self, gpu: &Gpu) -> GpuState {
        if self.ledger.gpus.contains_key(&gpu.uuid) {
            GpuState::Allocated
        } else if gpu.hindrance().is_some() || self.is_open().is_err() {
            GpuState::Unavailable
        } else {
            GpuState::Free
        }
    }

    fn trouble(self) -> Option<String> {
        self.is_open().err().map(|refusal| format!("{} {refusal}", self.name))
    }

    /// What is amiss with GPUs that still take jobs, or that a job still has.
    fn gpu_warnings(self) -> Vec<String> {
        let mut warnings = Vec::new();
        for gpu in &self.inventory().gpus {
            let vitals = self.reading(&gpu.uuid).map(|reading| &reading.vitals);
            let remarks = [
                self.node
                    .drained_cards
                    .get(gpu.card())
                    .filter(|drain| !drain.has_begun)
                    .map(ToString::to_string),
                gpu.withheld
                    .as_ref()
                    .filter(|_| self.ledger.gpus.contains_key(&gpu.uuid))
                    .map(|by| format!("a job has it, and it is also {by}")),
                vitals
                    .and_then(|it| it.throttled_by.first())
                    .map(|cause| format!("throttled ({cause})")),
                vitals
                    .and_then(|it| it.remapped_rows)
                    .filter(|rows| rows.is_pending)
                    .map(|_| "a memory row is replaced at its next reset".to_owned()),
            ];
            warnings.extend(
                remarks.into_iter().flatten().map(|remark| format!("GPU {}: {remark}", gpu.index)),
            );
        }
        warnings.dedup();
        warnings
    }

    fn view(self, scheduler: &Scheduler) -> NodeView {
        let inventory = self.inventory();
        let rules = &scheduler.rules;
        let score_parts = scheduler.score_parts(self);
        let (cpus, memory) = inventory.usable();
        let pool = rules.pools[rules.pool_of(self.name, &inventory.labels)].name.clone();
        let other_pools = rules.pools_that_take(self.name, &inventory.labels).skip(1);
        let in_two = other_pools.map(|other| {
            format!(
                "the policy puts it in pool {} too; it counts as in {pool}",
                rules.pools[other].name
            )
        });
        let warnings = inventory
            .warnings
            .iter()
            .cloned()
            .chain(in_two)
            .chain(self.drain_warnings(&scheduler.state))
            .chain(self.gpu_warnings())
            .chain(
                inventory
                    .failed_homes
                    .iter()
                    .map(|(user, why)| format!("no job of {user} starts here: {why}")),
            )
            .collect();
        let gpu_fault = || {
            let of_one = |gpu: &Gpu| {
                let beyond_the_cap =
                    || self.node.quarantines.get(gpu.card()).map(ToString::to_string);
                Some(format!("GPU {}: {}", gpu.index, gpu.fault.clone().or_else(beyond_the_cap)?))
            };
            let withheld =
                |gpu: &Gpu| Some(format!("GPU {} is {}", gpu.index, gpu.withheld.as_ref()?));
            let of_each =
                inventory.gpus.iter().filter_map(|gpu| of_one(gpu).or_else(|| withheld(gpu)));
            let mut troubles = Vec::from_iter(of_each);
            // The slices of a card have one index, and one fate.
            troubles.dedup();
            inventory
                .gpu_fault
                .clone()
                .or_else(|| troubles.into_iter().reduce(|all, next| format!("{all}; {next}")))
        };
        NodeView {
            name: self.name.clone(),
            state: self.state(),
            reason: self.trouble().or_else(gpu_fault),
            score: score_parts.learnt,
            score_parts,
            starts_in_flight: scheduler.flights.count(self.name).starts,
            starts_allowed: scheduler.starts_allowed(self),
            back_off_until: self.node.reputation.rest.as_ref().map(|rest| rest.until),
            drain: self.node.drain.clone(),
            labels: inventory.labels.clone(),
            gpus_total: count(inventory.gpus.iter()),
            gpus_free: count(inventory.gpus.iter().filter(|g| self.gpu_state(g) == GpuState::Free)),
            cpus_total: inventory.cpus,
            cpus_free: cpus - self.ledger.cpus,
            memory_total_bytes: inventory.memory,
            memory_free_bytes: memory - self.ledger.memory,
            outside_cpus: inventory.outside_cpus,
            outside_memory_bytes: inventory.outside_memory_bytes,
            fake: inventory.fake,
            driver_version: inventory.driver_version.clone(),
            cuda_version: inventory.cuda_version,
            has_toolkit: inventory.has_toolkit,
            warnings,
            pool,
            jobs: jobs_of(&self.ledger.attempts),
        }
    }

    fn why_used_last(self, gpu: &Gpu) -> Option<String> {
        let throttle = || {
            Some(format!("throttled: {}", self.reading(&gpu.uuid)?.vitals.throttled_by.first()?))
        };
        self.node.quarantines.get(gpu.card()).map(ToString::to_string).or_else(throttle)
    }

    fn gpu_view(self, gpu: &Gpu) -> GpuView {
        let reading = self.reading(&gpu.uuid);
        let processes = reading.into_iter().flat_map(|reading| reading.processes.iter().flatten());
        GpuView {
            uuid: gpu.uuid.clone(),
            node: self.name.clone(),
            index: gpu.index,
            model: gpu.model.clone(),
            memory_bytes: gpu.memory,
            state: self.gpu_state(gpu),
            reason: gpu
                .hindrance()
                .cloned()
                .or_else(|| self.trouble())
                .or_else(|| self.why_used_last(gpu)),
            jobs: jobs_of(self.ledger.gpus.get(&gpu.uuid).into_iter().flat_map(BTreeMap::keys)),
            share_free: if gpu.hindrance().is_none() && self.is_open().is_ok() {
                Gpus::whole(1) - self.ledger.share_of(&gpu.uuid)
            } else {
                Gpus(0)
            },
            has_hard_limit: gpu.has_hard_limit,
            fake: self.inventory().fake,
            memory_used_bytes: reading.and_then(|reading| reading.memory_used_bytes),
            utilization_percent: reading.and_then(|reading| reading.utilization_percent),
            slice_of: gpu.slice_of.clone(),
            is_faulty: gpu.fault.is_some() || self.node.quarantines.contains_key(gpu.card()),
            quarantine: self.node.quarantines.get(gpu.card()).cloned(),
            drain: self.node.drained_cards.get(gpu.card()).cloned(),
            outsiders: processes
                .filter(|process| process.owner != ProcessOwner::Task)
                .cloned()
                .collect(),
        }
    }
}

fn jobs_of<'a>(attempts: impl IntoIterator<Item = &'a AttemptId>) -> Vec<JobId> {
    attempts.into_iter().map(|attempt| attempt.job).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Counts by state, with a zero for each state that does not occur.
fn tally<S: Ord + Copy>(all: &[S], states: impl Iterator<Item = S>) -> BTreeMap<S, u64> {
    let mut counts: BTreeMap<S, u64> = all.iter().map(|state| (*state, 0)).collect();
    for state in states {
        *counts.entry(state).or_default() += 1;
    }
    counts
}

impl Scheduler {
    pub fn node(&self, name: &NodeName) -> Option<NodeView> {
        self.host(name).map(|host| host.view(self))
    }

    pub fn index_of(&self, node: &NodeName, card: &GpuUuid) -> Option<u32> {
        self.host(node)?.inventory().gpus.iter().find(|gpu| gpu.card() == card).map(|gpu| gpu.index)
    }

    pub fn nodes(&self) -> Vec<NodeView> {
        self.hosts().map(|host| host.view(self)).collect()
    }

    #[cfg(test)]
    pub(crate) fn gpus(&self) -> Vec<GpuView> {
        self.each_gpu().map(|(host, gpu)| host.gpu_view(gpu)).collect()
    }

    pub fn gpus_of(&self, node: &NodeName) -> Vec<GpuView> {
        let Some(host) = self.host(node) else { return Vec::new() };
        host.inventory().gpus.iter().map(|gpu| host.gpu_view(gpu)).collect()
    }

    fn each_gpu(&self) -> impl Iterator<Item = (Host<'_>, &Gpu)> {
        self.hosts().flat_map(|host| host.inventory().gpus.iter().map(move |gpu| (host, gpu)))
    }

    /// Among the jobs that have never run, and wait for room and not for a person, a time or another job.
    pub fn longest_wait(&self, now: Timestamp) -> Duration {
        let jobs = self
            .state
            .jobs_after(JobId::NONE)
            .filter(|job| job.started_at.is_none() && job.gate().is_none() && job.is_waiting());
        jobs.map(|job| now.since(job.eligible_at)).max().unwrap_or_default()
    }

    pub(crate) fn is_queued(&self, job: JobId) -> bool {
        self.queue.entry(job).is_some()
    }

    pub fn totals(&self) -> Totals {
        let records = self.state.records();
        let unfinished =
            records.jobs.values().map(|job| job.state()).filter(|state| !state.is_final());
        let mut jobs = tally(JobState::ALL, unfinished);
        jobs.extend(&records.finished);
        Totals {
            jobs,
            classes: self.class_shares(),
            nodes: tally(NodeState::ALL, self.hosts().map(Host::state)),
            gpus: tally(GpuState::ALL, self.each_gpu().map(|(host, gpu)| host.gpu_state(gpu))),
        }
    }

    /// Everything that should be on a node.
    pub fn assignments(&self, node: &NodeName) -> Vec<Assignment> {
        self.state
            .attempts_on(node)
            .map(|(job, attempt)| Assignment {
                id: attempt.id,
                gpus: attempt.grant.gpus.clone(),
                gpu_share: attempt.grant.gpu_share,
                gpu_memory_limit: Some(attempt.grant.gpu_memory)
                    .filter(|part| part.0 > 0 && attempt.grant.gpu_share < Gpus::whole(1)),
                has_guessed_memory: job
                    .accepted
                    .spec
                    .roles
                    .get(attempt.grant.role)
                    .is_some_and(|role| role.auto_memory && role.memory.is_some()),
                is_colocated: job.colocated_with(attempt).is_some(),
                user: Some(job.accepted.user.name.clone()),
                may_start: self.flights.may_start(node, attempt.id),
                follows: attempt.grant.follows,
                started: attempt.started_at.is_some(),
                warn: attempt.is_warned,
                stop: attempt.stop.as_ref().map(|stop| {
                    let signal = job.accepted.spec.signal;
                    match stop {
                        _ if job.is_killed => StopOrder::KILL,
                        Stop::Superseded => StopOrder::KILL,
                        Stop::Preempt(_) => StopOrder { signal, cause: HaltCause::Preempted },
                        Stop::End(Ending::Idle { .. }) => {
                            StopOrder { signal, cause: HaltCause::Stopped }
                        }
                        Stop::End(Ending::TimeLimit { .. } | Ending::BookingEnded { .. }) => {
                            StopOrder { signal, cause: HaltCause::TimeLimit }
                        }
                        _ => StopOrder::PLAIN,
                    }
                }),
                grace: job.accepted.spec.grace,
                incarnation: 0,
            })
            .collect()
    }
}
