//! Which variables a job may set, and which it inherits from its submitter's shell.

use std::collections::BTreeMap;

use crate::{
    base::{
        error::{UserError, quoted},
        ids::SecretName,
        limits,
        units::Bytes,
    },
    job::spec::check_argument,
};

pub type Environment = BTreeMap<String, String>;

/// The NVIDIA runtime reads these as root, to decide what a container may reach.
pub const DEVICE_GRANTS: [&str; 4] = [
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_MIG_CONFIG_DEVICES",
    "NVIDIA_MIG_MONITOR_DEVICES",
    "NVIDIA_IMEX_CHANNELS",
];

const SET_FOR_EVERY_TASK: [&str; 15] = [
    "REMUDA_ADDRESS",
    "REMUDA_PORT",
    "REMUDA_SCRATCH",
    "REMUDA_WORKSPACE",
    "REMUDA_CHECKPOINT",
    "REMUDA_JOB_ID",
    "REMUDA_ROLE",
    "REMUDA_TASK_INDEX",
    "REMUDA_ATTEMPT",
    "REMUDA_NODE",
    "REMUDA_GPUS",
    "REMUDA_GPU_SHARE",
    "REMUDA_REPLICAS",
    "REMUDA_WARNING_FILE",
    "REMUDA_REMAINING_FILE",
];

/// Variables that describe the submitter's devices, login session or shell, none of which a task has.
const NOT_INHERITED: [&str; 18] = [
    "_",
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPU_DEVICE_ORDINAL",
    "HIP_VISIBLE_DEVICES",
    "HOME",
    "HOSTNAME",
    "LOGNAME",
    "OLDPWD",
    "PWD",
    "ROCR_VISIBLE_DEVICES",
    "SHLVL",
    "TMPDIR",
    "USER",
    "WAYLAND_DISPLAY",
    "XDG_RUNTIME_DIR",
];
const NOT_INHERITED_PREFIXES: [&str; 5] = ["NVIDIA_", "REMUDA_", "SLURM_", "SSH_", "XDG_SESSION_"];

/// Whether a job gets this variable from its submitter's shell.
pub fn is_inherited(name: &str) -> bool {
    !NOT_INHERITED.contains(&name)
        && !NOT_INHERITED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Checks that Linux can pass a variable to a program.
pub fn check_variable(name: &str, value: &str) -> Result<(), UserError> {
    if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control()) {
        return Err(UserError::new(format!("{} is not a variable name", quoted(name))));
    }
    // The value stays out of the message, since it may be a secret.
    check_argument(&format!("{name}={value}")).map_err(|_| {
        UserError::new(format!(
            "the variable {} is 128 KiB or longer, or holds a NUL",
            quoted(name)
        ))
        .hint("Linux cannot pass it to a program; put its value in a file")
    })
}

/// Checks a variable that a job sets itself.
pub fn check_stated(name: &str, value: &str) -> Result<(), UserError> {
    if DEVICE_GRANTS.contains(&name) {
        return Err(UserError::new(format!("a job cannot set {name}"))
            .hint("ask for GPUs with `--gpus`; the job then sees those and no others"));
    }
    if SET_FOR_EVERY_TASK.contains(&name) {
        return Err(UserError::new(format!("remuda sets {name} itself")).hint("use another name"));
    }
    check_variable(name, value)
}

/// A secret that a job asks for becomes the variable of its name.
pub fn check_secret_name(name: &SecretName) -> Result<(), UserError> {
    if name.as_str().contains(['-', '.', ':']) {
        return Err(UserError::new(format!("the secret {name} cannot be a variable"))
            .hint("use letters, digits and `_`"));
    }
    check_stated(name.as_str(), "")
}

/// Checks the total size of a job's variables.
pub fn check_size<'a>(parts: impl IntoIterator<Item = &'a Environment>) -> Result<(), UserError> {
    let lengths = parts.into_iter().flatten().map(|(name, value)| name.len() + value.len() + 2);
    let size = Bytes::of(lengths.sum());
    if size <= limits::ENVIRONMENT {
        return Ok(());
    }
    Err(UserError::new(format!("the environment is {size}; the limit is {}", limits::ENVIRONMENT))
        .hint("unset the large variables, or inherit none with `--clean-env`"))
}
