//! The bounds of single values, which flags, files and REST share.

use std::fmt;

use crate::{
    base::{
        error::{UserError, excerpt, quoted},
        limits,
        units::{Bytes, Cpus, Gpus, Seconds, whole_number},
    },
    job::spec,
};

/// Checks that a value is from `min` to `max`. `what` names the value in the error.
pub fn within<T>(value: T, min: T, max: T, what: &str) -> Result<T, UserError>
where
    T: PartialOrd + fmt::Display,
{
    if value >= min && value <= max {
        return Ok(value);
    }
    let problem = if value < min { "too small" } else { "too large" };
    Err(UserError::new(format!("{value} is {problem} for {what}"))
        .hint(format!("give an amount from {min} to {max}")))
}

pub fn check_gpus(gpus: Gpus) -> Result<Gpus, UserError> {
    if gpus > Gpus::whole(1) && !gpus.is_whole() {
        return Err(UserError::new(format!(
            "{gpus} is neither a whole number of GPUs nor a part of one"
        ))
        .hint("write a count such as `2`, or a fraction such as `0.25`"));
    }
    within(gpus, Gpus(0), limits::GPUS, "a task's GPUs")
}

pub fn check_gpu_memory(memory: Bytes) -> Result<Bytes, UserError> {
    within(memory, Bytes::mib(1), limits::MEMORY, "a task's GPU memory")
}

pub fn check_priority(priority: i64) -> Result<i32, UserError> {
    let max = i64::from(limits::PRIORITY);
    within(priority, -max, max, "a priority").map(|priority| priority as i32)
}

pub fn check_cpus(cpus: Cpus) -> Result<Cpus, UserError> {
    within(cpus, limits::MIN_CPUS, limits::CPUS, "a task's CPUs")
}

pub fn check_memory(memory: Bytes) -> Result<Bytes, UserError> {
    within(memory, limits::MIN_MEMORY, limits::MEMORY, "a task's memory")
}

pub fn check_scratch(scratch: Bytes) -> Result<Bytes, UserError> {
    within(scratch, limits::MIN_SCRATCH, limits::SCRATCH, "a task's scratch space")
}

pub fn check_time(limit: Seconds) -> Result<Seconds, UserError> {
    within(limit, Seconds(1), limits::TIME, "a time limit")
}

pub fn check_grace(grace: Seconds) -> Result<Seconds, UserError> {
    within(grace, Seconds(0), limits::GRACE, "a grace period")
}

pub fn check_mount_count(count: usize) -> Result<(), UserError> {
    within(count, 0, limits::MOUNTS, "the number of mounts").map(drop)
}

pub fn check_task_count(count: u64) -> Result<(), UserError> {
    within(count, 1, limits::TASKS, "the number of tasks").map(drop)
}

pub fn check_role_count(count: usize) -> Result<(), UserError> {
    within(count, 1, limits::ROLES, "the number of roles").map(drop)
}

pub fn check_name(name: &str) -> Result<(), UserError> {
    if !name.is_empty() && excerpt(name, limits::JOB_NAME_CHARACTERS) == name {
        return Ok(());
    }
    Err(UserError::new(format!("{} is not a valid job name", quoted(name)))
        .hint(format!("use 1 to {} characters on one line", limits::JOB_NAME_CHARACTERS)))
}

pub fn check_gpu_model(model: &str) -> Result<(), UserError> {
    let is_name = |name: &str| name.contains(|c: char| c.is_ascii_alphanumeric());
    if model.split('|').all(is_name) && excerpt(model, 256) == model {
        return Ok(());
    }
    Err(UserError::new(format!("{} is not a GPU model", quoted(model)))
        .hint("`remuda gpus` lists the models"))
}

/// An image's name becomes part of a URL path on Docker's API, so it must stay a name.
pub fn check_image(image: &str) -> Result<(), UserError> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let starts_well = |part: &str| part.starts_with(|c: char| c.is_ascii_alphanumeric());
    if image.len() <= 512 && image.chars().all(allowed) && image.split('/').all(starts_well) {
        return Ok(());
    }
    Err(UserError::new(format!("{} is not an image name", quoted(image)))
        .hint("write `[REGISTRY/]NAME[:TAG]`, as for `docker run`"))
}

/// Checks that Linux can pass a text to a program.
pub fn check_argument(text: &str) -> Result<(), UserError> {
    if text.contains('\0') {
        return Err(UserError::new(format!("{} holds a NUL character", quoted(text))));
    }
    if Bytes::of(text.len()) > limits::ARGUMENT {
        return Err(UserError::new(format!("{} is 128 KiB or longer", quoted(text)))
            .hint("Linux cannot pass so long a text to a program; put it in a file"));
    }
    Ok(())
}

pub fn check_feature(feature: &str) -> Result<(), UserError> {
    let is_word = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_.:+".contains(c))
    };
    if feature.len() <= 256 && feature.split('|').all(is_word) {
        return Ok(());
    }
    Err(UserError::new(format!("{} is not a feature", quoted(feature)))
        .hint("write `a&b` for both and `a|b` for either, with no brackets or counts"))
}

/// Reads a priority as people type it, with or without a sign.
pub fn priority(text: &str) -> Result<i32, UserError> {
    let number = match text.strip_prefix(['-', '−']) {
        Some(size) => whole_number(size).map(|size| -size),
        None => whole_number(text.trim_start_matches('+')),
    };
    spec::check_priority(
        number.map_err(|error| error.hint("write a number; higher goes first, and 0 is usual"))?,
    )
}
