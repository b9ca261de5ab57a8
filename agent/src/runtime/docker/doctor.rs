//! Checks Docker's version and settings, for `remuda doctor` and `remuda join`.

use bollard::models::SystemInfo;
use remuda_common::node::doctor::Finding;

use super::error::Error;

/// The name of the check of Docker's `live-restore`, which `join` reports separately.
pub const LIVE_RESTORE: &str = "live-restore";
const MIN_VERSION: [u32; 2] = [20, 10];

pub fn unreachable(error: &Error) -> Finding {
    let remedy =
        "run `apt install docker.io` and `systemctl enable --now docker`, and run this as root";
    Finding::fault("docker", error.to_string(), remedy)
}

pub fn check(info: &SystemInfo) -> Vec<Finding> {
    let mut findings = vec![check_daemon(info), check_live_restore(info)];
    if info.pids_limit == Some(false) {
        findings.push(Finding::fault(
            "docker",
            "it cannot limit a container's processes, so one job could stop the node",
            "turn on the kernel's `pids` cgroup controller",
        ));
    }
    findings
}

fn check_daemon(info: &SystemInfo) -> Finding {
    let version = info.server_version.clone().unwrap_or_default();
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    if numbers[..] < MIN_VERSION[..] {
        let detail = format!("{version} is too old");
        return Finding::fault("docker", detail, "install Docker 20.10 or later");
    }
    let mut options = info.security_options.iter().flatten();
    if options.any(|option| option.contains("rootless") || option.contains("userns")) {
        return Finding::fault(
            "docker",
            "it remaps uids, so jobs could not use their users' files",
            "run Docker as root, without `userns-remap`",
        );
    }
    Finding::ok("docker", version)
}

fn check_live_restore(info: &SystemInfo) -> Finding {
    if info.live_restore_enabled == Some(true) {
        return Finding::ok(LIVE_RESTORE, "jobs outlast a restart of Docker");
    }
    Finding::warning(
        LIVE_RESTORE,
        "it is off, so restarting or upgrading Docker stops every job",
        r#"add `"live-restore": true` to /etc/docker/daemon.json, then run `systemctl reload docker`"#,
    )
}
