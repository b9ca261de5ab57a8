//! Whether this machine can be a node: for `remuda doctor` and `remuda join`.

use std::path::{Path, PathBuf};

use bollard::models::{ContainerCreateBody, HostConfig, SystemInfo};
use remuda_common::{checkup::Finding, ending::Exit, folders::SYSTEM, ids::GpuUuid, units::Bytes};

use crate::{
    Config,
    devices::cdi_name,
    disks::{Disks, describe},
    docker::{Engine, request::bind},
    gpus::Prober,
    off_thread, shell,
    store::free_space,
};

const LEAST_DOCKER: [u32; 2] = [20, 10];

async fn driver(config: &Config) -> (Finding, Vec<GpuUuid>) {
    let probe =
        Prober::default().probe(config.nvml_library.as_deref(), config.limits.probe_deadline).await;
    let faults = probe
        .gpus
        .iter()
        .filter_map(|it| Some(format!("GPU {}: {}", it.gpu.index, it.gpu.fault.as_ref()?)));
    let remedy =
        "install NVIDIA's driver, or reboot if it was upgraded, until `nvidia-smi` lists every GPU";
    let finding = match probe.fault.clone().into_iter().chain(faults).next() {
        Some(fault) => Finding::warning("driver", fault, remedy),
        None if probe.gpus.is_empty() => Finding::warning("driver", "it finds no GPU", remedy),
        None => {
            let (version, count) = (probe.driver_version.unwrap_or_default(), probe.gpus.len());
            Finding::ok(
                "driver",
                format!("{version}, with {}", remuda_common::text::counted(count, "GPU")),
            )
        }
    };
    (finding, probe.gpus.into_iter().map(|reading| reading.gpu.uuid).collect())
}

fn docker(info: &SystemInfo) -> [Finding; 2] {
    let version = info.server_version.clone().unwrap_or_default();
    let numbers = Vec::from_iter(version.split('.').map_while(|number| number.parse::<u32>().ok()));
    let is_rootless = info
        .security_options
        .iter()
        .flatten()
        .any(|it| it.contains("rootless") || it.contains("userns"));
    let engine = match () {
        () if numbers[..] < LEAST_DOCKER[..] => Finding::fault(
            "docker",
            format!("{version} is too old"),
            "install Docker 20.10 or later",
        ),
        () if is_rootless => Finding::fault(
            "docker",
            "it remaps uids, so jobs could not use their users' files",
            "run Docker as root, without `userns-remap`",
        ),
        () => Finding::ok("docker", version),
    };
    let live_restore = match info.live_restore_enabled {
        Some(true) => Finding::ok("live-restore", "jobs outlast a restart of Docker"),
        _ => Finding::warning(
            "live-restore",
            "it is off, so restarting or upgrading Docker stops every job",
            r#"add `"live-restore": true` to /etc/docker/daemon.json, then run `systemctl reload docker`"#,
        ),
    };
    [engine, live_restore]
}

/// A real container, as nobody, under the node's own software.
async fn try_container(engine: &Engine) -> anyhow::Result<()> {
    let image = engine.node_image().await.map_err(|failure| match failure.into() {
        Exit::NodeFault { detail, .. } => anyhow::anyhow!(detail),
        other => anyhow::anyhow!("{other:?}"),
    })?;
    let system =
        SYSTEM.iter().map(Path::new).filter(|folder| folder.is_dir() && !folder.is_symlink());
    let mounts = Vec::from_iter(system.map(|folder| bind(folder, folder, true)));
    let request = ContainerCreateBody {
        image: Some(image.name),
        user: Some("65534:65534".to_owned()),
        entrypoint: Some(["/bin/sh", "-c", "true"].map(str::to_owned).into()),
        host_config: Some(HostConfig {
            mounts: Some(mounts),
            cap_drop: Some(vec!["ALL".to_owned()]),
            memory: Some(64 << 20),

            ..HostConfig::default()
        }),
        ..ContainerCreateBody::default()
    };
    let name = format!("remuda-doctor-{}", uuid::Uuid::new_v4().simple());
    engine.create(&name, request).await?;
    let run = async {
        engine.start(&name).await?;
        engine.wait(&name).await?;
        engine.inspect(&name).await
    };
    let (state, removed) = (run.await, engine.remove(&name).await);
    let code = state?.and_then(|state| state.exit_code);
    anyhow::ensure!(code == Some(0), "it exited with {}", code.unwrap_or(-1));
    Ok(removed?)
}

async fn toolkit(config: &Config, info: &SystemInfo, gpu: &GpuUuid) -> Finding {
    if info.discovered_devices.iter().flatten().any(|device| device.id == Some(cdi_name(gpu))) {
        return Finding::ok("toolkit", "Docker knows the GPUs through CDI");
    }
    let command = "command -v nvidia-container-runtime-hook || { echo it is not installed; exit 1; }; nvidia-container-cli info";
    match shell::run(command, &Default::default(), config.limits.probe_deadline).await {
        Ok(()) => Finding::ok("toolkit", "it is installed, and finds the driver"),
        Err(error) => Finding::warning(
            "toolkit",
            format!("jobs with an image get no GPU: {error:#}"),
            "install nvidia-container-toolkit, then run `systemctl restart docker`",
        ),
    }
}

/// Of the folder, or of the nearest one above it that exists yet.
pub async fn disk(folder: &Path, least: Bytes, enough: Bytes) -> Finding {
    let own = folder.to_owned();
    let free = off_thread(move || own.ancestors().find_map(|folder| free_space(folder).ok()))
        .await
        .unwrap_or_default();
    let (detail, remedy) = (
        format!("{} has {free} free", folder.display()),
        "free some space, or put it on a larger disk",
    );
    match () {
        () if free < least => Finding::fault("disk", detail, remedy),
        () if free < enough => Finding::warning("disk", detail, remedy),
        () => Finding::ok("disk", detail),
    }
}

pub async fn machine(config: &Config) -> anyhow::Result<Vec<Finding>> {
    let ((driver, gpus), engine, limits) =
        (driver(config).await, Engine::new(config.docker_socket()?), config.limits);
    let mut findings =
        vec![driver, disk(&config.state_dir, limits.least_free_disk, limits.clean_below).await];
    let info = match engine.info().await {
        Ok(info) => info,
        Err(error) => {
            let remedy = "run `apt install docker.io` and `systemctl enable --now docker`, and run this as root";
            findings.push(Finding::fault("docker", error.to_string(), remedy));
            return Ok(findings);
        }
    };
    findings.extend(docker(&info));
    for folder in crate::docker::image_folders(&info) {
        findings.push(disk(folder.as_ref(), limits.least_free_disk, limits.clean_below).await);
    }
    findings.push(match try_container(&engine).await {
        Ok(()) => Finding::ok("container", "one has started, run and been removed"),
        Err(error) => Finding::fault(
            "container",
            format!("none can be run: {error:#}"),
            "`journalctl -u docker` has the cause",
        ),
    });
    if let Some(gpu) = gpus.first() {
        findings.push(toolkit(config, &info, gpu).await);
    }
    Ok(findings)
}

pub async fn mounts(config: &Config, shared: &[PathBuf]) -> Vec<Finding> {
    let (disks, remedy) = (
        Disks::default(),
        "mount it, or list it under `not_mounted` in agent.toml, or take it from `shared` in the head's coordinator.toml",
    );
    let expected = shared.iter().filter(|folder| !config.not_mounted.contains(folder));
    let look = async |folder: &PathBuf| match disks.look(folder, config.limits.mount_deadline).await
    {
        None => Finding::ok("mount", format!("{} answers", folder.display())),
        Some(trouble) => Finding::fault("mount", describe(folder, &trouble), remedy),
    };
    futures_util::future::join_all(expected.map(look)).await
}
