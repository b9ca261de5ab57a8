//! Whether this machine can be a node: for `remuda doctor` and `remuda join`.

use std::path::{Path, PathBuf};

use bollard::models::SystemInfo;
use remuda_common::{
    base::{ids::NodeName, text::counted, units::Bytes},
    node::{
        cuda::{GpuTest, TestOutcome},
        doctor::Finding,
    },
};

use crate::{
    Config,
    failure::Failure,
    gpu::{
        Probe, Prober, describe_outsiders,
        nvidia::{
            devices::Devices,
            toolkit::{self, Injector},
        },
        test::Tester,
    },
    node::disks::{Disks, describe},
    off_thread,
    runtime::docker::{Engine, security::Security},
    state_dir::{free_space, install_init},
};

/// The name of the check of Docker's `live-restore`, which `join` reports on by itself.
pub const LIVE_RESTORE: &str = "live-restore";
const MIN_DOCKER: [u32; 2] = [20, 10];

async fn probe(config: &Config) -> Probe {
    Prober::default().probe(config.nvml_library.as_deref(), config.limits.probe_deadline).await
}

fn driver(probe: &Probe) -> Finding {
    let faults = probe
        .gpus
        .iter()
        .filter_map(|it| Some(format!("GPU {}: {}", it.gpu.index, it.gpu.fault.as_ref()?)));
    let remedy =
        "install NVIDIA's driver, or reboot if it was upgraded, until `nvidia-smi` lists every GPU";
    match probe.fault.clone().into_iter().chain(faults).next() {
        Some(fault) => Finding::warning("driver", fault, remedy),
        None if probe.gpus.is_empty() => Finding::warning("driver", "it finds no GPU", remedy),
        None => {
            let version = probe.driver_version.as_deref().unwrap_or_default();
            let cuda = probe.cuda_version.map(|newest| format!(", for CUDA up to {newest}"));
            let gpus = counted(probe.gpus.len(), "GPU");
            Finding::ok("driver", format!("{version}{}, with {gpus}", cuda.unwrap_or_default()))
        }
    }
}

fn docker(info: &SystemInfo) -> [Finding; 2] {
    let version = info.server_version.clone().unwrap_or_default();
    let numbers: Vec<_> =
        version.split('.').map_while(|number| number.parse::<u32>().ok()).collect();
    let is_rootless = info
        .security_options
        .iter()
        .flatten()
        .any(|it| it.contains("rootless") || it.contains("userns"));
    let engine = match () {
        () if numbers[..] < MIN_DOCKER[..] => Finding::fault(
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
        Some(true) => Finding::ok(LIVE_RESTORE, "jobs outlast a restart of Docker"),
        _ => Finding::warning(
            LIVE_RESTORE,
            "it is off, so restarting or upgrading Docker stops every job",
            r#"add `"live-restore": true` to /etc/docker/daemon.json, then run `systemctl reload docker`"#,
        ),
    };
    [engine, live_restore]
}

/// Runs containers that are known to be good.
struct Trials<'a> {
    engine: &'a Engine,
    init: &'a Path,
    security: Security,
}

impl Trials<'_> {
    async fn run(&self, devices: &Devices) -> Result<(), Failure> {
        self.engine.run_known_good(self.init, self.security, devices).await
    }

    /// Tries each way of giving a GPU to an image, until one works.
    async fn toolkit(&self, info: &SystemInfo, probe: &Probe) -> Vec<Finding> {
        let sound = probe.gpus.iter().find(|reading| reading.gpu.fault.is_none());
        let Some(gpus) = sound.map(|reading| [reading.gpu.uuid.clone()]) else { return Vec::new() };
        let mut findings = Vec::new();
        for injector in toolkit::injectors(info, &gpus) {
            let outcome = match Devices::default().with_gpus(&gpus, Some(injector), probe) {
                Ok(devices) => self.run(&devices).await,
                Err(failure) => Err(failure),
            };
            findings.push(match (injector, &outcome) {
                (Injector::Cdi, Ok(())) => {
                    Finding::ok("toolkit", "a container has got a GPU through CDI")
                }
                (Injector::Hook, Ok(())) => {
                    Finding::ok("toolkit", "a container has got a GPU through its hook")
                }
                (Injector::Cdi, Err(failure)) => Finding::warning(
                    "toolkit",
                    format!("CDI gives no GPU: {failure}"),
                    toolkit::RENEW_CDI,
                ),
                (Injector::Hook, Err(failure)) => {
                    let detail =
                        format!("jobs with an image and a GPU will not run here: {failure}");
                    Finding::warning("toolkit", detail, toolkit::INSTALL)
                }
            });
            if outcome.is_ok() {
                break;
            }
        }
        findings
    }
}

/// Of the directory, or of the nearest one above it that exists yet.
pub async fn disk(directory: &Path, least: Bytes, enough: Bytes) -> Finding {
    let own = directory.to_owned();
    let free = off_thread(move || own.ancestors().find_map(|directory| free_space(directory).ok()))
        .await
        .unwrap_or_default();
    let detail = format!("{} has {free} free", directory.display());
    let remedy = "free some space, or put it on a larger disk";
    match () {
        () if free < least => Finding::fault("disk", detail, remedy),
        () if free < enough => Finding::warning("disk", detail, remedy),
        () => Finding::ok("disk", detail),
    }
}

pub async fn machine(config: &Config) -> anyhow::Result<Vec<Finding>> {
    let probe = probe(config).await;
    let engine = Engine::new(config.docker_socket()?);
    let limits = config.limits;
    let mut findings = vec![
        driver(&probe),
        disk(&config.state_dir, limits.least_free_disk, limits.clean_below).await,
    ];
    let info = match engine.info().await {
        Ok(info) => info,
        Err(error) => {
            let remedy = "run `apt install docker.io` and `systemctl enable --now docker`, and run this as root";
            findings.push(Finding::fault("docker", error.to_string(), remedy));
            return Ok(findings);
        }
    };
    findings.extend(docker(&info));
    for directory in crate::runtime::docker::image_directories(&info) {
        findings.push(disk(directory.as_ref(), limits.least_free_disk, limits.clean_below).await);
    }
    let directory = tempfile::tempdir()?;
    let init = install_init(directory.path())?;
    let trials = Trials { engine: &engine, init: &init, security: Security::new(config, &info) };
    findings.push(match trials.run(&Devices::of_node(config)?).await {
        Ok(()) => Finding::ok("container", "one has started, run and been removed"),
        Err(error) => Finding::fault(
            "container",
            format!("none can be run: {error}"),
            "`journalctl -u docker` has the cause",
        ),
    });
    findings.extend(trials.toolkit(&info, &probe).await);
    Ok(findings)
}

fn of_test(GpuTest { gpu, outcome, detail, remedy, .. }: GpuTest) -> Finding {
    let remedy = remedy.unwrap_or_else(|| "run `remuda node test` when it is idle".to_owned());
    match outcome {
        TestOutcome::Passed => Finding::ok("cuda", format!("GPU {gpu}: {detail}")),
        TestOutcome::Failed => {
            Finding::fault("cuda", format!("GPU {gpu} takes no job: {detail}"), remedy)
        }
        TestOutcome::NotRun => {
            Finding::warning("cuda", format!("GPU {gpu} was not tested: {detail}"), remedy)
        }
    }
}

/// Runs CUDA on each idle GPU. On a node, one that fails takes no job until it passes.
pub async fn cuda(config: &Config, node: NodeName) -> anyhow::Result<Vec<Finding>> {
    let mut probe = probe(config).await;
    if probe.gpus.is_empty() {
        return Ok(Vec::new());
    }
    let services = config.gpu_services.clone();
    let probe = off_thread(move || {
        describe_outsiders(&mut probe, &services);
        probe
    })
    .await;
    let engine = Engine::new(config.docker_socket()?);
    let gpus = probe.gpus.iter().map(|reading| reading.gpu.uuid.clone()).collect();
    Ok(match (Tester { config, engine: &engine, node, probe: &probe }).run(&gpus).await {
        Ok(results) => results.into_iter().map(of_test).collect(),
        Err(error) => {
            let detail = format!("no GPU was tested: {error:#}");
            vec![Finding::warning("cuda", detail, "mend that, and run `remuda doctor` as root")]
        }
    })
}

pub async fn mounts(config: &Config, shared: &[PathBuf]) -> Vec<Finding> {
    let disks = Disks::default();
    let remedy = "mount it, or list it under `not_mounted` in agent.toml, or take it from `shared` in the head's coordinator.toml";
    let expected = shared.iter().filter(|directory| !config.not_mounted.contains(directory));
    let look =
        async |directory: &PathBuf| match disks.look(directory, config.limits.mount_deadline).await
        {
            None => Finding::ok("mount", format!("{} answers", directory.display())),
            Some(trouble) => Finding::fault("mount", describe(directory, &trouble), remedy),
        };
    futures_util::future::join_all(expected.map(look)).await
}
