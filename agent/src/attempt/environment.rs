//! The variables of a task's container.

use remuda_common::{
    base::units::Seconds,
    job::{environment::Environment, files::WORKSPACE},
    protocol::agent::{InitMode, Launch},
};

use super::{
    container_spec::{ContainerPlan, text},
    slurm,
};
use crate::{
    base::now,
    runtime::{comma_separated, private_path},
    state_dir::{REMAINING_FILE, WARNING_FILE},
};

/// Variables that name one of the node's interfaces, which a task with a network of its own does not have.
const INTERFACE_VARIABLES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];
/// Slurm gives a job with no time limit an end this far off.
const NO_TIME_LIMIT: Seconds = Seconds::days(365);

fn environment<const N: usize>(pairs: [(&str, String); N]) -> Environment {
    pairs.map(|(name, value)| (name.to_owned(), value)).into()
}

/// A task's variables, divided by the way in which they reach it.
pub struct Variables {
    /// These are part of the container, where anyone who may inspect it sees them.
    pub public: Environment,
    /// The job's own variables, which often hold secrets. They reach the init in a file.
    pub private: Environment,
}

pub fn build(plan: &ContainerPlan<'_>) -> Variables {
    let launch = plan.launch;
    let is_private = |name: &String| {
        let is_jobs_own =
            launch.inherited_env.contains_key(name) || launch.role.env.contains_key(name);
        // The runtime and the init read these from the container itself.
        let configures_container = plan.gpu_backend.is_read_by_runtime(name)
            || launch.gang_env.contains_key(name)
            || INTERFACE_VARIABLES.contains(&name.as_str());
        is_jobs_own && !configures_container
    };
    let (private, public) = all_variables(plan).into_iter().partition(|(name, _)| is_private(name));
    Variables { public, private }
}

/// Each group of variables overrides those before it.
fn all_variables(plan: &ContainerPlan<'_>) -> Environment {
    let launch = plan.launch;
    let mut env = defaults(plan);
    env.retain(|name, _| plan.image.variable(name).is_none());
    env.extend(defaults_for_a_fraction(plan));
    env.extend(launch.inherited_env.clone());
    env.extend(environment([
        ("USER", launch.user.name.to_string()),
        ("LOGNAME", launch.user.name.to_string()),
        ("HOME", text(&plan.home)),
    ]));
    env.extend(plan.config.env.clone());
    if launch.network.is_none() {
        env.retain(|name, _| !INTERFACE_VARIABLES.contains(&name.as_str()));
    }
    env.extend(launch.gang_env.clone());
    env.extend(slurm_variables(launch));
    env.extend(launch.role.env.clone());

    // These come last, so that neither the job nor its image can widen what it is given.
    plan.gpu_backend.confine_variables(&mut env, &plan.devices, &plan.assignment.gpus, plan.image);
    env.extend(remuda_variables(plan));
    env
}

/// The variables for which an image's own values take precedence.
fn defaults(plan: &ContainerPlan<'_>) -> Environment {
    let cpu_count = plan.cpus().0.div_ceil(1000);
    let mut env = plan.gpu_backend.default_variables();
    env.extend(environment([
        // Python buffers output that goes to a pipe, so the log would not be live.
        ("PYTHONUNBUFFERED", "1".to_owned()),
        ("TMPDIR", text(&plan.temporary_directory())),
        // torchrun would kill workers that are still saving after 30 seconds.
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", plan.launch.grace.0.to_string()),
    ]));
    if plan.cpus().0.next_multiple_of(1000) < plan.engine_cpus.0 {
        // Python sizes its pools by the machine's CPUs, and not by the cpuset.
        env.insert("PYTHON_CPU_COUNT".to_owned(), cpu_count.to_string());
        // This variable is a last resort, since each of a launcher's workers would take that many threads.
        if plan.cpuset.as_ref().is_none_or(|cpus| cpus.len() as u64 > cpu_count) {
            env.insert("OMP_NUM_THREADS".to_owned(), cpu_count.to_string());
        }
    }
    if let Some(interface) = &plan.nccl_interface {
        env.insert("NCCL_SOCKET_IFNAME".to_owned(), interface.clone());
    }
    env
}

/// By default, JAX and TensorFlow take most of a GPU's memory at once, even if others share the GPU.
fn defaults_for_a_fraction(plan: &ContainerPlan<'_>) -> Environment {
    let share = plan.assignment.gpu_share;
    if share.is_whole() {
        return Environment::new();
    }
    environment([
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", share.share(9, 10).to_string()),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true".to_owned()),
    ])
}

/// Slurm's variables that only the node knows, since a time limit counts from the container's start.
fn slurm_variables(launch: &Launch) -> Environment {
    if !matches!(launch.main, InitMode::Slurm { .. }) {
        return Environment::new();
    }
    let start = now();
    let end = start + launch.time_limit.unwrap_or(NO_TIME_LIMIT);
    environment([
        ("SLURM_JOB_START_TIME", (start.millis() / 1000).to_string()),
        ("SLURM_JOB_END_TIME", (end.millis() / 1000).to_string()),
        (slurm::NOT_FOUND_HANDLER_VARIABLE, slurm::not_found_handler()),
    ])
}

fn remuda_variables(plan: &ContainerPlan<'_>) -> Environment {
    let launch = plan.launch;
    let id = plan.assignment.id;
    let mut env = environment([
        ("REMUDA_JOB_ID", id.job.to_string()),
        ("REMUDA_ROLE", launch.role.name.to_string()),
        ("REMUDA_TASK_INDEX", launch.index.to_string()),
        ("REMUDA_REPLICAS", launch.replicas.to_string()),
        ("REMUDA_GPU_SHARE", plan.assignment.gpu_share.to_string()),
        ("REMUDA_ATTEMPT", id.number.to_string()),
        ("REMUDA_NODE", plan.owner.node.to_string()),
        ("REMUDA_GPUS", comma_separated(&plan.assignment.gpus)),
        ("REMUDA_SCRATCH", text(&private_path("scratch"))),
        ("REMUDA_WARNING_FILE", text(&private_path("log").join(WARNING_FILE))),
        ("REMUDA_REMAINING_FILE", text(&private_path("log").join(REMAINING_FILE))),
    ]);
    if launch.has_workspace() {
        env.insert("REMUDA_WORKSPACE".to_owned(), WORKSPACE.to_owned());
    }
    if let Some(directory) = launch.checkpoint() {
        env.insert("REMUDA_CHECKPOINT".to_owned(), text(&directory));
    }
    env
}
