//! Refuses a job that the cluster could never hold, and finds the nearest one that would fit.

use std::{borrow::Cow, collections::BTreeSet};

use remuda_common::{
    api::fit_error::FitError,
    base::{
        error::{UserError, closest},
        ids::NodeName,
        text::counted,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    job::spec::{Demand, JobSpec, RoleSpec},
};

use crate::{
    Scheduler,
    access::Leave,
    fleet::Machine,
    gang::{Gang, Shape},
    scoring::Scorer,
    want::Want,
};

const WAIT_ANYWAY: &str = "`--wait-for-nodes` queues it anyway";

/// The demand cut down to what a node has.
fn trimmed(demand: &Demand, machine: &Machine) -> Demand {
    let mut fitting = demand.clone();
    let gpus = &machine.inventory.gpus;
    fitting.gpu_model.take_if(|model| !gpus.iter().any(|gpu| gpu.is_model(Some(model))));
    let of_model = || gpus.iter().filter(|gpu| gpu.is_model(fitting.gpu_model.as_deref()));
    let largest = of_model().filter_map(|gpu| gpu.memory).max();
    let gpu_memory = demand.gpu_memory.zip(largest).map(|(wanted, largest)| wanted.min(largest));
    let large_enough = || of_model().filter(|gpu| gpu.memory >= gpu_memory);
    // A task has one MIG slice at most.
    let count = large_enough()
        .filter(|gpu| gpu.slice_of.is_none())
        .count()
        .max(large_enough().take(1).count()) as u64;
    fitting.gpus = demand.gpus.min(Gpus::whole(count));
    fitting.gpu_memory = gpu_memory;
    fitting.cpus = demand.cpus.map(|cpus| cpus.min(machine.idle.cpus));
    fitting.memory = demand.memory.map(|memory| memory.min(machine.idle.memory));
    fitting
}

pub(crate) fn size_flag(flag: &str, size: Bytes) -> String {
    format!("--{flag} {}", size.to_string().replace(' ', ""))
}

pub(crate) fn gpus_flag(demand: &Demand) -> String {
    let model = demand.gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
    format!("--gpus {model}{}", demand.gpus)
}

fn as_flags(demand: &Demand) -> String {
    let flags = [
        Some(gpus_flag(demand)).filter(|_| demand.gpus.0 > 0 || demand.gpu_memory.is_none()),
        demand.gpu_memory.map(|memory| size_flag("gpu-memory", memory)),
        demand.cpus.map(|cpus| format!("--cpus {cpus}")),
        demand.memory.map(|memory| size_flag("memory", memory)),
    ];
    flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

impl Scheduler {
    pub(crate) fn admit(&self, spec: &JobSpec, wait_for_nodes: bool) -> Result<(), UserError> {
        spec.check()?;
        if wait_for_nodes {
            return Ok(());
        }
        (0..=spec.last_stage()).try_for_each(|stage| self.admit_stage(spec, stage))
    }

    /// Whether the nodes could hold all of it at once, were they idle and sound.
    pub(crate) fn could_ever_hold(&self, shape: &Shape) -> bool {
        let gang = Gang::new(shape, &self.fleet.kinds);
        let rooms =
            self.fleet.machines.iter().map(|machine| Cow::Owned(machine.as_built())).enumerate();
        gang.fits(&Scorer::new(None, &self.fleet, &self.mix.lessons), rooms)
    }

    fn admit_stage(&self, spec: &JobSpec, stage: u32) -> Result<(), UserError> {
        let shape = Shape::of_stage(spec, stage, &self.rules);
        if self.could_ever_hold(&shape) {
            return Ok(());
        }
        let gang = Gang::new(&shape, &self.fleet.kinds);
        let mut of_roles = shape.pick(&spec.roles).zip(&gang.wants).filter_map(|(role, want)| {
            let error = self.impossibility(role, want)?;
            Some(if spec.roles.len() > 1 {
                error.at(format_args!("role {}", role.name))
            } else {
                error
            })
        });
        let mut error = of_roles.next().unwrap_or_else(|| {
            UserError::new("the cluster could hold each role of this job, but not all at once")
                .hint("ask for fewer tasks, or state `cpus` and `memory`: a task with all of a node's GPUs otherwise takes the rest too")
        });
        error.hint = Some(
            error.hint.map_or(WAIT_ANYWAY.to_owned(), |hint| format!("{hint}; {WAIT_ANYWAY}")),
        );
        Err(error)
    }

    pub(crate) fn impossibility(&self, role: &RoleSpec, want: &Want) -> Option<UserError> {
        let demand = &want.demand;
        let machines = &self.fleet.machines;
        let room_for: u32 =
            machines.iter().filter_map(|machine| want.could_hold(machine).ok()).sum();
        if room_for >= demand.replicas {
            return None;
        }
        if let Some(unknown) = role.hosts.iter().find(|host| self.fleet.position(host).is_none()) {
            let likely =
                closest(unknown.as_str(), machines.iter().map(|machine| machine.name.as_str()));
            let hint = likely.map_or("`remuda nodes` lists them".to_owned(), |name| {
                format!("did you mean {name}?")
            });
            return Some(UserError::new(format!("there is no node {unknown}")).hint(hint));
        }
        if room_for > 0 {
            let (fault, flag) = if demand.one_per_node {
                (
                    format!(
                        "only {} could hold one of its {} tasks",
                        counted(room_for, "node"),
                        demand.replicas
                    ),
                    "nodes",
                )
            } else {
                (
                    format!(
                        "the cluster could hold only {room_for} of its {} tasks",
                        demand.replicas
                    ),
                    "replicas",
                )
            };
            return Some(
                UserError::new(fault)
                    .hint(format!("the nearest that fits is `--{flag} {room_for}`")),
            );
        }
        let refusals = machines.iter().filter_map(|machine| {
            let refusal = want.could_hold(machine).err()?;
            let lacks_software =
                matches!(refusal, FitError::LacksToolkit | FitError::CudaTooOld { .. });
            let allowed = lacks_software || !refusal.rules_it_out();
            Some((machine, refusal, Some(trimmed(demand, machine)).filter(|_| allowed)))
        });
        let nearest = refusals.rev().max_by_key(|(machine, _, fitting)| {
            (
                want.is_in_scope(machine),
                fitting.as_ref().map(|fit| {
                    (fit.gpu_model.is_some(), fit.gpus, fit.gpu_memory, fit.memory, fit.cpus)
                }),
            )
        });
        let Some((machine, refusal, fitting)) = nearest else {
            return Some(UserError::new("no node has joined the cluster yet"));
        };
        let cause = match (&refusal, &machine.inventory.gpu_fault) {
            (FitError::TooFewGpus { .. } | FitError::NoSuchModel { .. }, Some(fault)) => {
                format!(" ({fault})")
            }
            (FitError::NoSuchModel { .. }, None) => self.known_models(),
            _ => String::new(),
        };
        let error = UserError::new(format!(
            "no node could ever hold this job: {} {refusal}{cause}",
            machine.name
        ));
        Some(match fitting {
            _ if refusal == FitError::LacksToolkit => error
                .hint("run it without an image, or have an admin run `remuda doctor` on that node"),
            _ if matches!(refusal, FitError::CudaTooOld { .. }) => {
                error.hint("`remuda nodes --json` has each node's `cuda_version`")
            }
            Some(fitting) => error.hint(format!(
                "the nearest that fits is `{}`{}",
                as_flags(&fitting),
                spread_out(demand, &fitting)
            )),
            None => error.hint("`remuda nodes` lists the nodes and their labels"),
        })
    }

    fn known_models(&self) -> String {
        let gpus = self.fleet.machines.iter().flat_map(|machine| &machine.inventory.gpus);
        let models: BTreeSet<&str> = gpus.filter_map(|gpu| gpu.model.as_deref()).collect();
        if models.is_empty() {
            String::new()
        } else {
            format!(" (the cluster has {})", Vec::from_iter(models).join(", "))
        }
    }

    /// The CPUs and memory that a role's task would get on the node where it would most likely start.
    pub fn likely_size(
        &self,
        now: Timestamp,
        spec: &JobSpec,
        role: usize,
    ) -> Option<(NodeName, Cpus, Bytes)> {
        let stage =
            (0..=spec.last_stage()).find(|stage| spec.roles_of_stage(*stage).contains(&role))?;
        let shape = Shape::of_stage(spec, stage, &self.rules);
        let machines = &self.fleet.machines;
        let role = shape.positions.iter().position(|position| *position == role)?;
        let gang = Gang::new(&shape, &self.fleet.kinds);
        let rooms = self.access(now, &shape, Leave::default()).rooms(0..machines.len());
        let seats = gang.seat(&mut self.scorer(), &rooms);
        let want = gang.wants.get(role)?;
        let machine = match seats.into_iter().flatten().find(|seat| seat.role == role) {
            Some(seat) => &machines[seat.node],
            None => machines.iter().find(|machine| want.could_hold(machine).is_ok())?,
        };
        let (cpus, memory) = want.size(machine);
        Some((machine.name.clone(), cpus, memory))
    }
}

/// Resources are per task, which people who come from Slurm's `--gpus` do not expect.
fn spread_out(demand: &Demand, fitting: &Demand) -> String {
    match fitting.gpus.0 {
        each if each > 0 && each < demand.gpus.0 && demand.replicas == 1 => {
            format!(
                ", and `--nodes {}` would run one such task on each",
                demand.gpus.0.div_ceil(each)
            )
        }
        _ => String::new(),
    }
}
