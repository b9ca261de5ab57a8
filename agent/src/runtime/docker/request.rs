//! Turns neutral descriptions of containers into the requests that Docker takes.

use std::path::Path;

use bollard::models::{
    self, ContainerCreateBody, DeviceMapping, HealthConfig, HostConfig, HostConfigLogConfig,
    MountBindOptions, MountBindOptionsPropagationEnum, MountType, ResourcesUlimits,
};
use remuda_common::{base::text::joined, job::environment::Environment};

use super::{labels, security::Security};
use crate::runtime::{
    ContainerSpec, DeviceRequest, Devices, Mount,
    trial::{Trial, TrialNetwork},
};

/// The label that marks a trial's container.
pub const TRIAL_LABEL: &str = "remuda.trial";
const NOBODY: &str = "65534:65534";
const ROOT: &str = "0:0";

pub fn for_attempt(spec: &ContainerSpec, security: Security) -> ContainerCreateBody {
    let ContainerSpec { process, resources, .. } = spec;
    let memory_limit = resources.memory_limit.map(|limit| signed(limit.0));
    // Every other hard limit stays as the node gives it. The init sets the soft limits.
    let mut ulimits = Vec::new();
    if resources.has_unlimited_memlock {
        let name = Some("memlock".to_owned());
        ulimits.push(ResourcesUlimits { name, soft: Some(-1), hard: Some(-1) });
    }
    let host_config = HostConfig {
        network_mode: spec.uses_node_network.then(|| "host".to_owned()),
        group_add: Some(process.groups.iter().map(ToString::to_string).collect()),
        init: Some(false),
        log_config: Some(log_driver("none")),
        nano_cpus: Some(signed(resources.cpus.0 * 1_000_000)),
        cpuset_cpus: resources.cpuset.as_ref().map(|cpus| joined(cpus, ",")),
        memory: memory_limit,
        memory_swap: memory_limit,
        pids_limit: resources.process_limit.map(signed),
        shm_size: Some(signed(resources.shm_size.0)),
        ulimits: Some(ulimits),
        ..confined(security, &spec.mounts, &spec.devices)
    };
    ContainerCreateBody {
        image: Some(spec.image.clone()),
        hostname: Some(spec.owner.node.to_string()),
        labels: Some(labels::from_assignment(&spec.owner, &spec.assignment)),
        user: Some(format!("{}:{}", process.uid, process.gid)),
        entrypoint: Some(vec![text(&process.program)]),
        cmd: Some(process.arguments.clone()),
        env: Some(variables(&process.env)),
        // Docker would make a missing working directory as root. The init enters the real one as the user.
        working_dir: Some("/".to_owned()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        // `docker stop`, and Docker's own shutdown, then give the same grace period as a cancel.
        stop_signal: Some("SIGTERM".to_owned()),
        stop_timeout: Some(signed(process.stop_timeout.0)),
        host_config: Some(host_config),
        ..Default::default()
    }
}

pub fn for_trial(trial: &Trial, image: String, security: Security) -> ContainerCreateBody {
    let network_mode = match &trial.network {
        TrialNetwork::Private => None,
        TrialNetwork::None | TrialNetwork::ToConfigure { of: None } => Some("none".to_owned()),
        TrialNetwork::ToConfigure { of: Some(name) } => Some(format!("container:{name}")),
    };
    let is_network_admin = matches!(trial.network, TrialNetwork::ToConfigure { .. });
    let user = if is_network_admin { ROOT } else { NOBODY };
    let host_config = HostConfig {
        log_config: Some(log_driver("json-file")),
        memory: trial.memory_limit.map(|limit| signed(limit.0)),
        network_mode,
        cap_add: is_network_admin.then(|| vec!["NET_ADMIN".to_owned()]),
        group_add: trial.extra_group.map(|gid| vec![gid.to_string()]),
        ..confined(security, &trial.mounts, &trial.devices)
    };
    ContainerCreateBody {
        image: Some(image),
        user: Some(user.to_owned()),
        labels: Some([(TRIAL_LABEL.to_owned(), String::new())].into()),
        entrypoint: Some(trial.command.clone()),
        env: Some(variables(&trial.env)),
        host_config: Some(host_config),
        ..Default::default()
    }
}

/// The settings for a container that can reach only these mounts and devices.
fn confined(security: Security, mounts: &[Mount], devices: &Devices) -> HostConfig {
    let mut config = security.host_config();
    config.mounts = Some(mounts.iter().map(mount).collect());
    if !devices.files.is_empty() {
        let mappings = devices.files.iter().map(|file| DeviceMapping {
            path_on_host: Some(text(&file.on_node)),
            path_in_container: Some(text(&file.in_container)),
            cgroup_permissions: Some("rw".to_owned()),
        });
        config.devices = Some(mappings.collect());
    }
    config.device_requests = devices.request.as_ref().map(|request| vec![device_request(request)]);
    config
}

fn mount(mount: &Mount) -> models::Mount {
    match mount {
        Mount::Bind { source, target, read_only, propagates } => models::Mount {
            typ: Some(MountType::BIND),
            source: Some(text(source)),
            target: Some(text(target)),
            read_only: Some(*read_only),
            bind_options: propagates.then(|| MountBindOptions {
                propagation: Some(MountBindOptionsPropagationEnum::RSLAVE),
                ..Default::default()
            }),
            ..Default::default()
        },
        Mount::EmptyDirectory { target } => models::Mount {
            typ: Some(MountType::TMPFS),
            target: Some(text(target)),
            read_only: Some(true),
            ..Default::default()
        },
    }
}

fn device_request(request: &DeviceRequest) -> models::DeviceRequest {
    match request {
        DeviceRequest::Cdi { names } => models::DeviceRequest {
            driver: Some("cdi".to_owned()),
            device_ids: Some(names.clone()),
            ..Default::default()
        },
        DeviceRequest::Hook { driver, ids } => models::DeviceRequest {
            driver: Some(driver.clone()),
            device_ids: Some(ids.clone()),
            capabilities: Some(vec![vec!["gpu".to_owned()]]),
            ..Default::default()
        },
    }
}

fn log_driver(name: &str) -> HostConfigLogConfig {
    HostConfigLogConfig { typ: Some(name.to_owned()), config: None }
}

fn variables(env: &Environment) -> Vec<String> {
    env.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn signed(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}
