//! The version of CUDA that an image needs of the driver. No I/O.

use remuda_common::{job::ending::NextTry, node::cuda::CudaVersion};

use crate::failure::Failure;

/// NVIDIA's images state their needs in this variable: alternatives with spaces between them, each a
/// list of conditions with commas.
pub(crate) const REQUIREMENT: &str = "NVIDIA_REQUIRE_CUDA";
pub(crate) const WAIVER: &str = "NVIDIA_DISABLE_REQUIRE";

pub(crate) fn failure(needed: CudaVersion) -> Failure {
    let detail =
        format!("its image needs CUDA {needed}, which is newer than the node's driver supports");
    Failure::Retry(detail, NextTry::WithCuda(needed))
}

/// From the words with which the toolkit's hook refuses a container.
pub(crate) fn in_refusal(text: &str) -> Option<CudaVersion> {
    let (_, rest) = text.split_once("unsatisfied condition: cuda>=")?;
    let number = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    number.trim_end_matches('.').parse().ok()
}

/// Whether an alternative is for this driver's branch, on which data-centre GPUs run a newer CUDA.
fn is_for_branch(alternative: &str, branch: u32) -> bool {
    let bound = |prefix: &str| {
        let mut conditions = alternative.split(',');
        conditions.find_map(|it| it.strip_prefix(prefix)?.split('.').next()?.parse::<u32>().ok())
    };
    bound("driver>=").is_some_and(|least| least <= branch)
        && bound("driver<").is_none_or(|limit| branch < limit)
}

/// The version that an image asks for, if it surely cannot run on this driver. CDI checks no
/// requirement, so the job would start and then fail. Within one major version, most programs run.
pub(crate) fn beyond_the_driver(
    requirement: &str,
    supported: CudaVersion,
    driver_version: &str,
) -> Option<CudaVersion> {
    let mut conditions = requirement.split([' ', ',']);
    let needed: CudaVersion = conditions.find_map(|it| it.strip_prefix("cuda>=")?.parse().ok())?;
    let branch = driver_version.split('.').next()?.parse().ok()?;
    let is_excused = requirement.split(' ').any(|alternative| is_for_branch(alternative, branch));
    (needed.major > supported.major && !is_excused).then_some(needed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hooks_refusal_names_the_version() {
        let said = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8, please update";
        assert_eq!(in_refusal(said), "12.8".parse().ok());
        assert_eq!(in_refusal("unsatisfied condition: brand=tesla"), None);
    }

    #[test]
    fn only_a_newer_major_version_on_another_branch_is_surely_too_new() {
        let requirement =
            "cuda>=13.0 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=570,driver<571";
        let needs = |requirement, cuda: &str, driver| {
            beyond_the_driver(requirement, cuda.parse().unwrap(), driver).map(|it| it.to_string())
        };
        assert_eq!(needs(requirement, "12.4", "550.54.15").as_deref(), Some("13.0"));
        assert_eq!(needs(requirement, "12.8", "570.86.15"), None);
        assert_eq!(needs(requirement, "13.0", "580.65.06"), None);
        assert_eq!(needs("cuda>=12.8", "12.4", "550.54.15"), None);
    }
}
