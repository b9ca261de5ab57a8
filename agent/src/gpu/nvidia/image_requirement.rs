//! The version of CUDA that an image requires of the driver. No I/O.

use remuda_common::{
    base::units::yes_or_no,
    job::{ending::NextTry, environment::Environment},
    node::cuda::CudaVersion,
};

use crate::{failure::Failure, gpu::Probe, runtime::Image};

/// NVIDIA's images state their requirement in this variable. Spaces separate alternatives, and commas
/// separate the conditions of each.
const REQUIREMENT: &str = "NVIDIA_REQUIRE_CUDA";
/// A true value in this variable turns the requirement off.
const WAIVER: &str = "NVIDIA_DISABLE_REQUIRE";

fn failure(needed: CudaVersion) -> Failure {
    let detail =
        format!("its image needs CUDA {needed}, which is newer than the node's driver supports");
    Failure::Retry(detail, NextTry::WithCuda(needed))
}

/// Fails if the image surely cannot run on this driver. CDI checks no requirement, so without this the
/// job would start and then fail.
pub fn check(image: &Image, job_env: &Environment, probe: &Probe) -> Result<(), Failure> {
    let variable = |name: &str| job_env.get(name).map(String::as_str).or(image.variable(name));
    let is_waived = variable(WAIVER).is_some_and(|value| yes_or_no(value) == Ok(true));
    if !is_waived
        && let Some(requirement) = variable(REQUIREMENT)
        && let Some(supported) = probe.cuda_version
        && let Some(driver_version) = &probe.driver_version
        && let Some(needed) = unsupported_version(requirement, supported, driver_version)
    {
        return Err(failure(needed));
    }
    Ok(())
}

/// The failure for a condition that the toolkit's hook has found unmet, if it is a version of CUDA.
pub fn explain_unmet(condition: &str) -> Option<Failure> {
    version_in(condition).map(failure)
}

/// The version in a condition such as `cuda>=12.8`. Punctuation may follow it.
fn version_in(condition: &str) -> Option<CudaVersion> {
    let rest = condition.strip_prefix("cuda>=")?;
    let number = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    number.trim_end_matches('.').parse().ok()
}

/// Whether an alternative is for this driver's branch, on which data-centre GPUs run a newer CUDA.
fn is_for_branch(alternative: &str, branch: u32) -> bool {
    let bound = |prefix: &str| {
        alternative.split(',').find_map(|condition| major_version(condition.strip_prefix(prefix)?))
    };
    bound("driver>=").is_some_and(|min| min <= branch)
        && bound("driver<").is_none_or(|limit| branch < limit)
}

fn major_version(version: &str) -> Option<u32> {
    version.split('.').next()?.parse().ok()
}

/// The version that a requirement asks for, if the driver surely cannot run it. Within one major
/// version, most programs run.
fn unsupported_version(
    requirement: &str,
    supported: CudaVersion,
    driver_version: &str,
) -> Option<CudaVersion> {
    let needed = requirement.split([' ', ',']).find_map(version_in)?;
    let branch = major_version(driver_version)?;
    let is_excused = requirement.split(' ').any(|alternative| is_for_branch(alternative, branch));
    (needed.major > supported.major && !is_excused).then_some(needed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmet_condition_names_the_version() {
        assert_eq!(version_in("cuda>=12.8"), Some("12.8".parse().unwrap()));
        assert_eq!(version_in("cuda>=12.8.\\n"), Some("12.8".parse().unwrap()));
        assert_eq!(version_in("brand=tesla"), None);
    }

    #[test]
    fn only_a_newer_major_version_on_another_branch_is_surely_too_new() {
        let requirement =
            "cuda>=13.0 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=570,driver<571";
        let needs = |requirement, cuda: &str, driver| {
            unsupported_version(requirement, cuda.parse().unwrap(), driver)
                .map(|needed| needed.to_string())
        };
        assert_eq!(needs(requirement, "12.4", "550.54.15").as_deref(), Some("13.0"));
        assert_eq!(needs(requirement, "12.8", "570.86.15"), None);
        assert_eq!(needs(requirement, "13.0", "580.65.06"), None);
        assert_eq!(needs("cuda>=12.8", "12.4", "550.54.15"), None);
    }
}
