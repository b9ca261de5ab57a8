//! Sizes that come from history: `auto`, packing by measured use, and more after running out.

use std::sync::Arc;

use remuda_common::{
    api::prediction::{Estimate, RolePrediction},
    base::{
        ids::AttemptId,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    job::{
        ending::{Ending, Exit},
        spec::{Accepted, Demand, JobSpec, RoleSpec},
    },
    node::resources::Resource,
};

use crate::{
    Scheduler,
    event::Event,
    job::{Attempt, Job},
    want::Want,
};

const ROUNDED_TO: Bytes = Bytes::mib(64);
/// So no more than seven jobs are packed on one GPU.
const MIN_SHARE: Gpus = Gpus(140);

/// Samples miss the very peak, and no run is quite like the last.
fn with_headroom(peak: Bytes) -> Bytes {
    Bytes(peak.share(5, 4).0.checked_next_multiple_of(ROUNDED_TO.0).unwrap_or(u64::MAX))
        .max(ROUNDED_TO)
}

pub(crate) fn without_headroom(size: Bytes) -> Bytes {
    size.share(4, 5)
}

pub(crate) fn enough(estimate: Option<&Estimate>) -> Option<Bytes> {
    estimate.map(|it| with_headroom(Bytes(it.high as u64)))
}

/// The attempt ran out of a predicted size, and its role has since been given more.
pub(crate) fn outgrown(job: &Job, attempt: &Attempt, exit: &Exit) -> Option<Ending> {
    let role = job.accepted.spec.roles.get(attempt.grant.role)?;
    let (resource, had_bytes, asks_bytes) = match *exit {
        Exit::OutOfMemory { .. } if role.auto_memory => {
            (Resource::Memory, attempt.grant.memory, role.memory?)
        }
        Exit::OverGpuMemory { limit, .. } if role.auto_gpu_memory => {
            (Resource::GpuMemory, limit, role.gpu_memory?)
        }
        _ => return None,
    };
    (asks_bytes > had_bytes).then_some(Ending::Outgrew { resource, had_bytes, asks_bytes })
}

impl Scheduler {
    /// The most memory and GPU memory that any of the role's nodes has.
    fn largest_for(&self, spec: &JobSpec, role: &RoleSpec) -> [Bytes; 2] {
        let demand = Demand { memory: None, gpu_memory: None, ..role.demand() };
        let want =
            Want { scope: self.rules.scope_of(spec), ..Want::new(demand, &self.fleet.kinds) };
        let nodes = self.fleet.machines.iter().filter(|machine| want.could_hold(machine).is_ok());
        let gpus = nodes
            .clone()
            .flat_map(|machine| &machine.inventory.gpus)
            .filter(|gpu| gpu.is_model(role.gpu_model.as_deref()));
        [
            nodes.map(|machine| machine.inventory.memory).max(),
            gpus.filter_map(|gpu| gpu.memory).max(),
        ]
        .map(Option::unwrap_or_default)
    }

    /// As a part of a GPU, chosen so that parts fit together just when their utilisations do.
    fn pack(&self, spec: &JobSpec, role: &mut RoleSpec, predicted: &RolePrediction) {
        let packing = self.rules.class_of(spec).1.packing;
        let is_plain = spec.most_tasks() == 1
            && !spec.shell
            && spec.slurm.is_none()
            && !self.rules.scope_of(spec).whole_machines;
        if let Some((busy, _)) =
            predicted.gpu_percent.as_ref().zip(predicted.gpu_memory_bytes.as_ref())
            && packing.by_use
            && is_plain
            && role.gpus == Gpus::whole(1)
            && role.gpu_memory.is_none()
            && let share =
                Gpus::whole(1).share(busy.likely.round() as u64, (packing.under_percent - 1).into())
            && share < Gpus::whole(1)
        {
            role.gpus = share.max(MIN_SHARE);
            role.auto_gpu_memory = true;
            role.prefers_empty_gpu = true;
        }
        // Its part of the node would otherwise shrink with its part of the GPU.
        if role.auto_gpu_memory
            && role.gpu_memory.is_none()
            && role.gpus < Gpus::whole(1)
            && predicted.gpu_memory_bytes.is_some()
        {
            role.auto_memory |= role.memory.is_none();
            let cpus = predicted.cpus.as_ref().map_or(1.0, |it| it.high.ceil().max(1.0));
            role.cpus.get_or_insert(Cpus::whole(cpus as u64));
        }
    }

    /// For a new job whose terms have been applied. Gives what its submitter should know.
    pub(crate) fn size_by_history(&self, job: &mut Accepted) -> Vec<String> {
        let is_open = |role: &RoleSpec| {
            (role.auto_memory && role.memory.is_none())
                || (role.auto_gpu_memory && role.gpu_memory.is_none())
        };
        if !job.spec.roles.iter().any(is_open) && !self.rules.class_of(&job.spec).1.packing.by_use {
            return Vec::new();
        }
        let mut sized = job.spec.clone();
        let mut notes = Vec::new();
        for (role, predicted) in sized.roles.iter_mut().zip(self.prediction(job).roles) {
            let whose = if job.spec.roles.len() > 1 {
                format!("role {}", role.name)
            } else {
                "it".to_owned()
            };
            let [most, most_on_gpu] = self.largest_for(&job.spec, role);
            let gpus = role.gpus;
            self.pack(&job.spec, role, &predicted);
            if role.gpus != gpus {
                notes.push(format!(
                    "by its measured use, {whose} counts as {} of a GPU, and may share one",
                    role.gpus
                ));
            }
            for (is_auto, size, estimate, most, what, fallback) in [
                (
                    role.auto_memory,
                    &mut role.memory,
                    &predicted.memory_bytes,
                    most,
                    "memory",
                    "its part of the node",
                ),
                (
                    role.auto_gpu_memory,
                    &mut role.gpu_memory,
                    &predicted.gpu_memory_bytes,
                    most_on_gpu,
                    "GPU memory",
                    "a whole GPU",
                ),
            ] {
                if is_auto && size.is_none() {
                    *size = enough(estimate.as_ref())
                        .map(|size| size.min(most))
                        .filter(|size| size.0 > 0);
                    notes.push(match size {
                        Some(size) => format!("by earlier runs, {whose} gets {size} of {what}"),
                        None => format!("no earlier run tells how much {what} {whose} needs, so it gets {fallback}"),
                    });
                }
            }
        }
        // A guess must never be why a job is refused.
        if self.admit(&sized, false).is_err() && sized != job.spec {
            notes = vec!["the predicted sizes fit no node, so it gets the usual ones".to_owned()];
        } else {
            job.spec = sized;
        }
        for role in job
            .spec
            .roles
            .iter_mut()
            .filter(|role| role.auto_gpu_memory && role.demand().devices() == 0)
        {
            role.gpus = Gpus::whole(1);
        }
        notes
    }

    /// Doubles a predicted size that an attempt has run out of, as far as any node has room.
    pub(crate) fn size_up(&mut self, now: Timestamp, id: AttemptId, exit: &Exit) {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return };
        let spec = &job.accepted.spec;
        let position = attempt.grant.role;
        let mut role = match *exit {
            Exit::OutOfMemory { .. } | Exit::OverGpuMemory { .. }
                if !job.is_ending() && outgrown(job, attempt, exit).is_none() =>
            {
                spec.roles[position].clone()
            }
            _ => return,
        };
        let [most, most_on_gpu] = self.largest_for(spec, &role);
        let larger = |had: Bytes, needs: Bytes, most: Bytes| {
            Some(had.share(2, 1).max(needs).min(most)).filter(|size| *size > had)
        };
        match *exit {
            Exit::OutOfMemory { .. } if role.auto_memory => {
                role.memory = larger(attempt.grant.memory, Bytes(0), most).or(role.memory)
            }
            Exit::OverGpuMemory { used, limit } if role.auto_gpu_memory => {
                role.gpu_memory =
                    larger(limit, with_headroom(used), most_on_gpu).or(role.gpu_memory);
            }
            _ => return,
        }
        let mut accepted = Accepted::clone(&job.accepted);
        accepted.spec.roles[position] = role;
        if accepted.spec != *spec && self.admit(&accepted.spec, false).is_ok() {
            self.decide(
                now,
                Event::JobAmended {
                    job: id.job,
                    accepted: Arc::new(accepted),
                    predicted: job.predicted,
                },
            );
        }
    }
}
