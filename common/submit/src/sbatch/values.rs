//! Slurm's own ways of writing times, sizes, GPUs, signals, dependencies and images.

use remuda_common::{
    base::{
        error::{UserError, quoted},
        signal::Signal,
        units::{Bytes, Seconds},
    },
    job::{
        dependencies::{Condition, Dependencies, Dependency},
        slurm::{MAX_COUNT, TimeLimitSignal},
        spec::{check_gpu_model, check_time, within},
    },
};

fn digits(text: &str) -> Option<u64> {
    // A number that overflows becomes the largest one, so that it is refused as too large.
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| text.parse().unwrap_or(u64::MAX))
}

fn number(text: &str, min: u32) -> Result<u32, UserError> {
    let number = digits(text)
        .ok_or_else(|| UserError::new(format!("{} is not a whole number", quoted(text))))?;
    within(number, min.into(), MAX_COUNT.into(), "a count").map(|number| number as u32)
}

pub(super) fn count(text: &str) -> Result<u32, UserError> {
    number(text, 1)
}

/// Reads a time limit. `None` is unlimited.
pub fn time(text: &str) -> Result<Option<Seconds>, UserError> {
    if ["unlimited", "infinite", "-1"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    let read = || {
        let (days, clock) =
            text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
        let fields: Vec<u64> =
            days.into_iter().chain(clock.split(':')).map(digits).collect::<Option<_>>()?;
        let sizes: &[u64] = match (days, fields.len()) {
            (None, 1 | 2) => &[60, 1],
            (None, 3) => &[3600, 60, 1],
            (Some(_), 2..=4) => &[86_400, 3600, 60, 1],
            _ => return None,
        };
        Some(
            fields
                .iter()
                .zip(sizes)
                .map(|(count, size)| Seconds(count.saturating_mul(*size)))
                .sum(),
        )
    };
    match read() {
        Some(Seconds(0)) => Ok(None),
        Some(limit) => check_time(limit).map(Some),
        None => Err(UserError::new(format!("{} is not one of Slurm's times", quoted(text)))
            .hint("write `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`")),
    }
}

/// Reads a size, which is in mebibytes unless it has a unit.
pub(super) fn size(text: &str) -> Result<Bytes, UserError> {
    digits(text).map_or_else(|| text.parse(), |count| Ok(Bytes(count.saturating_mul(1 << 20))))
}

/// Reads `[TYPE:]N`.
pub(super) fn gpus(text: &str) -> Result<(Option<String>, u32), UserError> {
    if text.contains(',') {
        return Err(UserError::new("a job has one type of GPU"));
    }
    let (model, count) = match text.rsplit_once(':') {
        Some((model, count)) => (Some(model), count),
        None if digits(text).is_some() => (None, text),
        None => (Some(text), "1"),
    };
    model.map(check_gpu_model).transpose()?;
    Ok((model.map(str::to_lowercase), number(count, 0)?))
}

/// Reads `gpu[:TYPE][:N]`.
pub(super) fn gres(text: &str) -> Result<(Option<String>, u32), UserError> {
    let of_one = |text: &str| {
        let text = text.trim_start_matches("gres/");
        match text.split_once(':').unwrap_or((text, "1")) {
            (name, rest) if name.eq_ignore_ascii_case("gpu") => gpus(rest),
            (name, _) if name.eq_ignore_ascii_case("none") => Ok((None, 0)),
            (name, _) => {
                Err(UserError::new(format!("remuda has no resource {}, only `gpu`", quoted(name))))
            }
        }
    };
    match &text.split(',').map(of_one).collect::<Result<Vec<_>, _>>()?[..] {
        [only] => Ok(only.clone()),
        _ => Err(UserError::new("a job has one type of GPU")),
    }
}

/// Reads `[B:]SIGNAL[@SECONDS]`.
pub(super) fn warning(text: &str) -> Result<TimeLimitSignal, UserError> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    if !flags.is_empty() && !flags.eq_ignore_ascii_case("B") {
        return Err(UserError::new(format!(
            "remuda does not support {} before a signal, only `B:`",
            quoted(flags)
        )));
    }
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let signal = match name {
        "1" => Signal::Hup,
        "2" => Signal::Int,
        "3" => Signal::Quit,
        "10" => Signal::Usr1,
        "12" => Signal::Usr2,
        "15" => Signal::Term,
        name => name.to_uppercase().trim_start_matches("SIG").parse()?,
    };
    let before = Seconds(within(number(seconds, 0)?, 0, 65_535, "the seconds of a signal")?.into());
    Ok(TimeLimitSignal { signal, before, to_shell: !flags.is_empty() })
}

pub(super) fn dependencies(text: &str) -> Result<Dependencies, UserError> {
    if text.contains(',') && text.contains('?') {
        return Err(UserError::new("`,` and `?` cannot be mixed"));
    }
    let mut all = Dependencies { any_one: text.contains('?'), ..Dependencies::default() };
    for term in text.split([',', '?']) {
        let (kind, jobs) = term.split_once(':').unwrap_or((term, ""));
        let condition = match kind.to_lowercase().as_str() {
            "singleton" => {
                all.singleton = true;
                continue;
            }
            "afterok" => Condition::Ok,
            "afterany" => Condition::Any,
            "afternotok" => Condition::Failed,
            "aftercorr" => Condition::SameIndexOk,
            _ if digits(term).is_some() => {
                all.jobs.push(Dependency { job: term.parse()?, condition: Condition::Any });
                continue;
            }
            _ => {
                return Err(UserError::new(format!(
                    "remuda does not support the dependency {}",
                    quoted(kind)
                ))
                .hint("it has afterok, afterany, afternotok, aftercorr and singleton"));
            }
        };
        if all.any_one && jobs.contains(':') {
            return Err(UserError::new("with `?`, give each job a term of its own"));
        }
        for job in jobs.split(':') {
            all.jobs.push(Dependency { job: job.parse()?, condition });
        }
    }
    Ok(all)
}

/// Reads pyxis's `[USER@][REGISTRY#]IMAGE[:TAG]`. The login is the user's secret for that registry.
pub(super) fn image(text: &str) -> Result<String, UserError> {
    let text = text.trim_start_matches("docker://");
    if text.starts_with(['/', '.']) || text.ends_with(".sqsh") {
        return Err(UserError::new("remuda runs Docker images, and no squashfs files"));
    }
    let without_user = text.split_once('@').filter(|(_, rest)| !rest.starts_with("sha256:"));
    Ok(without_user.map_or(text, |(_, rest)| rest).replacen('#', "/", 1))
}
