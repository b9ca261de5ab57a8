//! Refuses a job that the cluster could never hold, and suggests the nearest one that would fit.

use std::{borrow::Cow, collections::BTreeSet};

use remuda_common::{
    api::fit_error::FitError,
    base::{
        error::{UserError, closest},
        text::counted,
        units::{Bytes, Gpus},
    },
    job::spec::{Demand, JobSpec, RoleSpec},
};

use crate::{
    admission::AdmissionView,
    nodes::{ClusterView, index::IndexedNode},
    placement::{fit::ResolvedRequest, gang::Gang, shape::Shape},
};

const WAIT_ANYWAY: &str = "`--wait-for-nodes` queues it anyway";

/// Checks that the known nodes could hold each stage of the job, if they were idle and healthy.
pub(super) fn check_fit(view: AdmissionView<'_>, spec: &JobSpec) -> Result<(), UserError> {
    (0..=spec.last_stage()).try_for_each(|stage| check_stage(view, spec, stage))
}

/// Whether a spec that the scheduler has changed by itself is still valid and could still run.
pub(crate) fn is_admissible(view: AdmissionView<'_>, spec: &JobSpec) -> bool {
    spec.check().is_ok() && check_fit(view, spec).is_ok()
}

/// Whether the nodes could hold the whole shape at once, if they were idle and healthy.
pub(crate) fn could_ever_hold(view: AdmissionView<'_>, shape: &Shape) -> bool {
    let gang = Gang::new(shape, &view.cluster.index.kinds);
    let rooms = view.cluster.index.nodes.iter().map(|node| Cow::Owned(node.as_built())).enumerate();
    gang.fits(&view.placer.first_fit(view.cluster.index), rooms)
}

fn check_stage(view: AdmissionView<'_>, spec: &JobSpec, stage: u32) -> Result<(), UserError> {
    let shape = Shape::of_stage(spec, stage, view.cluster.rules);
    if could_ever_hold(view, &shape) {
        return Ok(());
    }
    let gang = Gang::new(&shape, &view.cluster.index.kinds);
    let mut error = first_role_error(view.cluster, spec, &shape, &gang).unwrap_or_else(|| {
        UserError::new("the cluster could hold each role of this job, but not all at once")
            .hint("ask for fewer tasks, or for less `cpus` and `memory`")
    });
    error.hint = Some(match error.hint {
        Some(hint) => format!("{hint}; {WAIT_ANYWAY}"),
        None => WAIT_ANYWAY.to_owned(),
    });
    Err(error)
}

fn first_role_error(
    cluster: ClusterView<'_>,
    spec: &JobSpec,
    shape: &Shape,
    gang: &Gang,
) -> Option<UserError> {
    let mut roles = shape.pick(&spec.roles).zip(&gang.requests);
    roles.find_map(|(role, request)| {
        let error = why_never_fits(cluster, role, request)?;
        Some(if spec.roles.len() > 1 {
            error.at(format_args!("role {}", role.name))
        } else {
            error
        })
    })
}

/// Why no idle and healthy nodes could hold the role's tasks. `None` if some could.
pub(crate) fn why_never_fits(
    cluster: ClusterView<'_>,
    role: &RoleSpec,
    request: &ResolvedRequest,
) -> Option<UserError> {
    let demand = &request.demand;
    let nodes = &cluster.index.nodes;
    let room_for: u32 = nodes.iter().filter_map(|node| request.could_hold(node).ok()).sum();
    if room_for >= demand.replicas {
        return None;
    }
    if let Some(unknown) = role.hosts.iter().find(|node| cluster.index.position(node).is_none()) {
        let likely = closest(unknown.as_str(), nodes.iter().map(|node| node.name.as_str()));
        let hint = likely
            .map_or("`remuda nodes` lists them".to_owned(), |name| format!("did you mean {name}?"));
        return Some(UserError::new(format!("there is no node {unknown}")).hint(hint));
    }
    if room_for > 0 {
        return Some(too_many_tasks(demand, room_for));
    }
    Some(no_node_suits(cluster, request))
}

fn too_many_tasks(demand: &Demand, room_for: u32) -> UserError {
    let tasks = demand.replicas;
    if demand.one_per_node {
        let nodes = counted(room_for, "node");
        UserError::new(format!("only {nodes} could hold one of its {tasks} tasks"))
            .hint(format!("the nearest that fits is `--nodes {room_for}`"))
    } else {
        UserError::new(format!("the cluster could hold only {room_for} of its {tasks} tasks"))
            .hint(format!("the nearest that fits is `--replicas {room_for}`"))
    }
}

/// Names the node that comes nearest to holding one task, and what that node lacks.
fn no_node_suits(cluster: ClusterView<'_>, request: &ResolvedRequest) -> UserError {
    let demand = &request.demand;
    let refusals = cluster.index.nodes.iter().filter_map(|node| {
        let refusal = request.could_hold(node).err()?;
        let lacks_software =
            matches!(refusal, FitError::LacksToolkit | FitError::CudaTooOld { .. });
        let allowed = lacks_software || !refusal.rules_out_node();
        Some((node, refusal, allowed.then(|| trimmed(demand, node))))
    });
    // Of equally near nodes, the first wins.
    let nearest = refusals.rev().max_by_key(|(node, _, fitting)| {
        let size = fitting
            .as_ref()
            .map(|fit| (fit.gpu_model.is_some(), fit.gpus, fit.gpu_memory, fit.memory, fit.cpus));
        (request.is_in_scope(node), size)
    });
    let Some((node, refusal, fitting)) = nearest else {
        return UserError::new("no node has joined the cluster yet");
    };
    let cause = match (&refusal, &node.inventory.gpu_fault) {
        (FitError::TooFewGpus { .. } | FitError::NoSuchModel { .. }, Some(fault)) => {
            format!(" ({fault})")
        }
        (FitError::NoSuchModel { .. }, None) => known_models(cluster),
        _ => String::new(),
    };
    let error =
        UserError::new(format!("no node could ever hold this job: {} {refusal}{cause}", node.name));
    match fitting {
        _ if refusal == FitError::LacksToolkit => {
            error.hint("run it without an image, or have an admin run `remuda doctor` on that node")
        }
        _ if matches!(refusal, FitError::CudaTooOld { .. }) => {
            error.hint("`remuda nodes --json` has each node's `cuda_version`")
        }
        Some(fitting) => error.hint(format!(
            "the nearest that fits is `{}`{}",
            as_flags(&fitting),
            spread_out(demand, &fitting)
        )),
        None => error.hint("`remuda nodes` lists the nodes and their labels"),
    }
}

fn known_models(cluster: ClusterView<'_>) -> String {
    let gpus = cluster.index.nodes.iter().flat_map(|node| &node.inventory.gpus);
    let models: BTreeSet<&str> = gpus.filter_map(|gpu| gpu.model.as_deref()).collect();
    if models.is_empty() {
        String::new()
    } else {
        format!(" (the cluster has {})", models.into_iter().collect::<Vec<_>>().join(", "))
    }
}

/// The demand, cut down to what a node has.
fn trimmed(demand: &Demand, node: &IndexedNode) -> Demand {
    let mut fitting = demand.clone();
    let gpus = &node.inventory.gpus;
    fitting.gpu_model.take_if(|model| !gpus.iter().any(|gpu| gpu.is_model(Some(model))));
    let of_model = || gpus.iter().filter(|gpu| gpu.is_model(fitting.gpu_model.as_deref()));
    let largest = of_model().filter_map(|gpu| gpu.memory).max();
    let gpu_memory = demand.gpu_memory.zip(largest).map(|(wanted, largest)| wanted.min(largest));
    let large_enough = || of_model().filter(|gpu| gpu.memory >= gpu_memory);
    // A task has one MIG slice at most.
    let cards = large_enough().filter(|gpu| gpu.slice_of.is_none()).count();
    let count = cards.max(large_enough().take(1).count()) as u64;
    fitting.gpus = demand.gpus.min(Gpus::whole(count));
    fitting.gpu_memory = gpu_memory;
    fitting.cpus = demand.cpus.map(|cpus| cpus.min(node.idle.cpus));
    fitting.memory = demand.memory.map(|memory| memory.min(node.idle.memory));
    fitting.scratch = demand.scratch.min(node.idle.scratch);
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
        (demand.gpus.0 > 0 || demand.gpu_memory.is_none()).then(|| gpus_flag(demand)),
        demand.gpu_memory.map(|memory| size_flag("gpu-memory", memory)),
        demand.cpus.map(|cpus| format!("--cpus {cpus}")),
        demand.memory.map(|memory| size_flag("memory", memory)),
        (!demand.scratch.is_zero()).then(|| size_flag("scratch", demand.scratch)),
    ];
    flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// Suggests `--nodes`. Resources are per task, which people who come from Slurm's `--gpus` do not
/// expect.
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
