//! Checks whether this machine can be a node, for `remuda doctor`, `remuda join` and `remuda probe`.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use remuda_common::{
    base::{ids::NodeName, units::Bytes},
    job::environment::Environment,
    node::{
        doctor::Finding,
        gpu_test::{GpuTest, TestOutcome},
    },
};

use super::disks::MountChecker;
pub use crate::runtime::docker::LIVE_RESTORE;
use crate::{
    base::off_thread,
    config::Config,
    gpu::{GpuBackend, Probe, describe_processes, testing::Tester},
    runtime::{Devices, Image, firewall::Firewall, pins::Pins, trial::KnownGoodContainer},
    state_dir::{free_space, install_init},
};

/// The name under which `doctor` shows the tests of the GPUs.
const GPU_TEST_CHECK: &str = "cuda";

/// Reads the machine's real GPUs once, with the user and the command of each process on them.
pub async fn probe(config: &Config) -> Probe {
    probe_with_processes(&*config.real_gpu_backend(), config).await
}

async fn probe_with_processes(backend: &dyn GpuBackend, config: &Config) -> Probe {
    let mut probe = backend.probe(&[]).await;
    let services = config.gpu_services.clone();
    off_thread(move || {
        describe_processes(&mut probe, &services);
        probe
    })
    .await
}

/// Checks the free space for a directory, or for its nearest ancestor if it does not exist yet.
pub async fn disk(directory: &Path, fault_below: Bytes, warn_below: Bytes) -> Finding {
    let path = directory.to_owned();
    let measure = move || path.ancestors().find_map(|ancestor| free_space(ancestor).ok());
    let free = off_thread(measure).await.unwrap_or_default();
    let detail = format!("{} has {free} free", directory.display());
    let remedy = "free some space, or put it on a larger disk";
    if free < fault_below {
        Finding::fault("disk", detail, remedy)
    } else if free < warn_below {
        Finding::warning("disk", detail, remedy)
    } else {
        Finding::ok("disk", detail)
    }
}

/// Checks the driver, the disks and the container engine, and runs a container with and without a GPU.
pub async fn machine(config: &Config) -> anyhow::Result<Vec<Finding>> {
    let backend = config.real_gpu_backend();
    let probe = backend.probe(&[]).await;
    let engine = config.container_engine()?;
    let limits = config.limits;
    let mut findings = vec![
        backend.check_driver(&probe),
        disk(&config.state_dir, limits.least_free_disk, limits.clean_below).await,
    ];
    match engine.check_installation().await {
        Ok(of_engine) => findings.extend(of_engine),
        Err(unreachable) => {
            findings.push(unreachable);
            return Ok(findings);
        }
    }
    for directory in engine.image_directories().await? {
        findings.push(disk(&directory, limits.least_free_disk, limits.clean_below).await);
    }

    let directory = tempfile::tempdir()?;
    let known_good = KnownGoodContainer { engine, init: install_init(directory.path())? };
    let devices = Devices { files: config.node_devices().files()?, ..Devices::default() };
    let mut env = Environment::new();
    backend.confine_variables(&mut env, &devices, &[], &Image::default());
    findings.push(match known_good.run(devices, env).await {
        Ok(()) => Finding::ok("container", "one has started, run and been removed"),
        Err(error) => Finding::fault(
            "container",
            format!("none can be run: {error}"),
            "`journalctl -u docker` has the cause",
        ),
    });
    findings.push(check_firewall(&known_good).await);
    findings.extend(check_pins(known_good.init.clone()).await);
    findings.extend(backend.check_toolkit(&known_good, &probe).await?);
    Ok(findings)
}

async fn check_firewall(known_good: &KnownGoodContainer) -> Finding {
    let firewall = Firewall { engine: known_good.engine.clone(), init: known_good.init.clone() };
    match firewall.check().await {
        Ok(()) => Finding::ok("firewall", "a task's private network can be closed to other jobs"),
        Err(error) => Finding::fault(
            "firewall",
            format!("no task with a private network can start: {error}"),
            "use a kernel that has nf_tables, and run `modprobe -a nf_tables nft_ct`",
        ),
    }
}

/// Tries to pin a file, and finds nothing if that works. Only an agent that is root makes pins.
async fn check_pins(file: PathBuf) -> Option<Finding> {
    if !nix::unistd::geteuid().is_root() {
        return None;
    }
    let error = off_thread(move || Pins::default().add(&File::open(file)?)).await.err()?;
    Some(Finding::fault(
        "mount",
        format!("no job can mount a directory: {error}"),
        "let the agent make mounts under /run, and give it no mount namespace of its own",
    ))
}

fn test_finding(test: GpuTest) -> Finding {
    let GpuTest { gpu, outcome, detail, remedy, .. } = test;
    let remedy = remedy.unwrap_or_else(|| "run `remuda node test` when it is idle".to_owned());
    match outcome {
        TestOutcome::Passed => Finding::ok(GPU_TEST_CHECK, format!("GPU {gpu}: {detail}")),
        TestOutcome::Failed => {
            Finding::fault(GPU_TEST_CHECK, format!("GPU {gpu} takes no job: {detail}"), remedy)
        }
        TestOutcome::NotRun => {
            Finding::warning(GPU_TEST_CHECK, format!("GPU {gpu} was not tested: {detail}"), remedy)
        }
    }
}

/// Runs real work on each idle GPU. On a node, a GPU that fails takes no job until it passes.
pub async fn test_gpus(config: &Config, node: NodeName) -> anyhow::Result<Vec<Finding>> {
    let backend = config.real_gpu_backend();
    let probe = probe_with_processes(&*backend, config).await;
    if probe.gpus.is_empty() {
        return Ok(Vec::new());
    }
    let tester = Tester {
        node,
        state_dir: config.state_dir.clone(),
        backend,
        engine: config.container_engine()?,
        node_devices: config.node_devices(),
    };
    let gpus = probe.gpus.iter().map(|reading| reading.gpu.uuid.clone()).collect();
    Ok(match tester.run(&probe, &gpus).await {
        Ok(results) => results.into_iter().map(test_finding).collect(),
        Err(error) => {
            let detail = format!("no GPU was tested: {error:#}");
            vec![Finding::warning(
                GPU_TEST_CHECK,
                detail,
                "mend that, and run `remuda doctor` as root",
            )]
        }
    })
}

/// Checks that the shared directories answer.
pub async fn mounts(config: &Config, shared: &[PathBuf]) -> Vec<Finding> {
    let checker = MountChecker::new(config.limits.mount_deadline);
    let remedy = "mount it, or list it under `not_mounted` in agent.toml, or take it from `shared` in \
                  the head's coordinator.toml";
    let expected = shared.iter().filter(|directory| !config.not_mounted.contains(directory));
    let check = async |directory: &PathBuf| match checker.check(directory).await {
        Ok(()) => Finding::ok("mount", format!("{} answers", directory.display())),
        Err(problem) => Finding::fault("mount", problem.describe_shared(directory), remedy),
    };
    futures_util::future::join_all(expected.map(check)).await
}
