//! The bounds of single values, which flags, files and REST share.

use std::fmt;

use crate::{
    limits,
    mistake::{Mistake, excerpt, quoted},
    units::{Bytes, Cpus, Gpus, Span},
};

pub(crate) fn within<T>(value: T, least: T, most: T, what: &str) -> Result<T, Mistake>
where
    T: PartialOrd + fmt::Display,
{
    if value >= least && value <= most {
        return Ok(value);
    }
    let fault = if value < least { "too small" } else { "too large" };
    Err(Mistake::new(format!("{value} is {fault} for {what}"))
        .hint(format!("give an amount from {least} to {most}")))
}

pub(crate) fn check_gpus(gpus: Gpus) -> Result<Gpus, Mistake> {
    if gpus > Gpus::whole(1) && !gpus.is_whole() {
        return Err(Mistake::new(format!(
            "{gpus} is neither a whole number of GPUs nor a part of one"
        ))
        .hint("write a count such as `2`, or a fraction such as `0.25`"));
    }
    within(gpus, Gpus(0), limits::GPUS, "a task's GPUs")
}

pub(crate) fn check_gpu_memory(memory: Bytes) -> Result<Bytes, Mistake> {
    within(memory, Bytes::mib(1), limits::MEMORY, "a task's GPU memory")
}

pub(crate) fn check_priority(priority: i64) -> Result<i32, Mistake> {
    let most = i64::from(limits::PRIORITY);
    within(priority, -most, most, "a priority").map(|priority| priority as i32)
}

pub(crate) fn check_cpus(cpus: Cpus) -> Result<Cpus, Mistake> {
    within(cpus, limits::LEAST_CPUS, limits::CPUS, "a task's CPUs")
}

pub(crate) fn check_memory(memory: Bytes) -> Result<Bytes, Mistake> {
    within(memory, limits::LEAST_MEMORY, limits::MEMORY, "a task's memory")
}

pub(crate) fn check_time(limit: Span) -> Result<Span, Mistake> {
    within(limit, Span(1), limits::TIME, "a time limit")
}

pub(crate) fn check_grace(grace: Span) -> Result<Span, Mistake> {
    within(grace, Span(0), limits::GRACE, "a grace period")
}

pub(crate) fn check_mount_count(count: usize) -> Result<(), Mistake> {
    within(count, 0, limits::MOUNTS, "the number of mounts").map(drop)
}

pub(crate) fn check_task_count(count: u64) -> Result<(), Mistake> {
    within(count, 1, limits::TASKS, "the number of tasks").map(drop)
}

pub(crate) fn check_role_count(count: usize) -> Result<(), Mistake> {
    within(count, 1, limits::ROLES, "the number of roles").map(drop)
}

pub(crate) fn check_name(name: &str) -> Result<(), Mistake> {
    if !name.is_empty() && excerpt(name, limits::JOB_NAME_CHARACTERS) == name {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not a valid job name", quoted(name)))
        .hint(format!("use 1 to {} characters on one line", limits::JOB_NAME_CHARACTERS)))
}

pub(crate) fn check_gpu_model(model: &str) -> Result<(), Mistake> {
    let is_name = |name: &str| name.contains(|c: char| c.is_ascii_alphanumeric());
    if model.split('|').all(is_name) && excerpt(model, 256) == model {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not a GPU model", quoted(model)))
        .hint("`remuda gpus` lists the models"))
}

/// An image's name becomes part of a URL path on Docker's API, so it must stay a name.
pub(crate) fn check_image(image: &str) -> Result<(), Mistake> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let starts_well = |part: &str| part.starts_with(|c: char| c.is_ascii_alphanumeric());
    if image.len() <= 512 && image.chars().all(allowed) && image.split('/').all(starts_well) {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not an image name", quoted(image)))
        .hint("write `[REGISTRY/]NAME[:TAG]`, as for `docker run`"))
}

pub(crate) fn check_argument(text: &str) -> Result<(), Mistake> {
    if text.contains('\0') {
        return Err(Mistake::new(format!("{} holds a NUL character", quoted(text))));
    }
    if Bytes::of(text.len()) > limits::ARGUMENT {
        return Err(Mistake::new(format!("{} is 128 KiB or longer", quoted(text)))
            .hint("Linux cannot pass so long a text to a program; put it in a file"));
    }
    Ok(())
}

pub(crate) fn check_feature(feature: &str) -> Result<(), Mistake> {
    let is_word = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_.:+".contains(c))
    };
    if feature.len() <= 256 && feature.split('|').all(is_word) {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not a feature", quoted(feature)))
        .hint("write `a&b` for both and `a|b` for either, with no brackets or counts"))
}
