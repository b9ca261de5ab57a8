//! Gives a prepared attempt its devices, CPUs, mounts and files, and describes the container that
//! uses them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use remuda_bundles::make_directories;
use remuda_common::{
    base::ids::GpuUuid,
    job::{ending::NextTry, files::WORKSPACE},
    protocol::agent::{Assignment, InitMode, Launch},
};
use tokio::{sync::watch, time::timeout};

use super::{
    container_spec::ContainerPlan,
    cpusets::{self, CpuSets, Pinning},
    mounts::MountPlan,
    network,
    prepare::Prepared,
    shared_memory::SharedMemory,
};
use crate::{
    base::off_thread,
    config::Config,
    failure::Failure,
    files,
    gpu::{
        DeviceError, GpuBackend, Probe, memory_limit::MemoryLimiter, monitor::Probes,
        testing::GpuTests,
    },
    node::{inventory::InventoryWatch, process_limit::ProcessLimits},
    runtime::{Capabilities, ContainerEngine, ContainerSpec, Devices, Owner, private_path},
    state_dir::{AttemptDirectory, StateDir},
    user::Account,
};

/// Lays out the containers of this node.
pub struct Layouts {
    pub config: Arc<Config>,
    pub state_dir: Arc<StateDir>,
    pub engine: Arc<dyn ContainerEngine>,
    pub gpu_backend: Arc<dyn GpuBackend>,
    pub probes: Probes,
    pub gpu_tests: Arc<GpuTests>,
    pub memory_limiter: Arc<MemoryLimiter>,
    pub cpusets: Arc<CpuSets>,
    pub shared_memory: Arc<SharedMemory>,
    pub process_limits: ProcessLimits,
    pub inventory: InventoryWatch,
    pub is_cpuset_refused: watch::Receiver<bool>,
    pub is_memlock_refused: watch::Receiver<bool>,
}

/// One attempt, with what has been chosen for it before the blocking part of its layout.
struct AttemptResources {
    owner: Owner,
    assignment: Assignment,
    directory: AttemptDirectory,
    prepared: Arc<Prepared>,
    capabilities: Capabilities,
    probe: Probe,
    /// The GPUs, as yet without their device files.
    devices: Devices,
    pinning: Option<Pinning>,
}

impl Layouts {
    pub async fn lay_out(
        self: &Arc<Self>,
        owner: &Owner,
        assignment: &Assignment,
        directory: &AttemptDirectory,
        prepared: &Arc<Prepared>,
    ) -> Result<ContainerSpec, Failure> {
        let launch = &prepared.launch;
        prepared.trace.record("making its container".to_owned()).await;
        let capabilities = self.engine.capabilities().await?;
        let devices = self.choose_devices(assignment, launch).await?;
        self.gpu_tests.wait_until_free(&assignment.gpus).await;

        let probe = self.probes.latest();
        let mut pinning = None;
        if capabilities.has_cpusets && !*self.is_cpuset_refused.borrow() {
            let near_cpus = cpusets::near(&assignment.gpus, &probe);
            pinning = self.cpusets.assign(assignment.id, launch.cpus, &near_cpus);
        }
        let allocation = AttemptResources {
            owner: owner.clone(),
            assignment: assignment.clone(),
            directory: directory.clone(),
            prepared: prepared.clone(),
            capabilities,
            probe,
            devices,
            pinning,
        };
        let layouts = self.clone();
        let work = off_thread(move || layouts.set_up(allocation));
        let time_limit = self.config.limits.mount_deadline;
        timeout(time_limit.duration(), work).await.unwrap_or_else(|_elapsed| {
            // The shared directories and the home have answered, so this is a directory of the job's.
            let detail = format!("a directory of the task's has not answered for {time_limit}");
            Err(Failure::Retry(detail, NextTry::Later))
        })
    }

    async fn choose_devices(
        &self,
        assignment: &Assignment,
        launch: &Launch,
    ) -> Result<Devices, Failure> {
        let gpus = gpus_to_open(assignment, launch);
        let has_image = launch.role.image.is_some();
        match self.gpu_backend.choose_devices(&*self.engine, gpus, has_image).await {
            Ok(devices) => Ok(devices),
            Err(DeviceError::Runtime(error)) => Err(error.into()),
            Err(DeviceError::NoToolkit(detail)) => {
                let shown =
                    self.inventory.wait_until_shown(|shown| shown.has_toolkit == Some(false));
                Err(Failure::Retry(detail, shown.await))
            }
        }
    }

    /// This blocks, perhaps for ever.
    fn set_up(&self, allocation: AttemptResources) -> Result<ContainerSpec, Failure> {
        let AttemptResources {
            owner,
            assignment,
            directory,
            prepared,
            capabilities,
            probe,
            mut devices,
            pinning,
        } = allocation;
        let launch = &*prepared.launch;
        let account = Account::look_up(&launch.user)?;
        devices.files = self.config.node_devices().files()?;
        self.gpu_backend.add_device_files(&mut devices, &probe)?;

        let hidden = self.config.hidden_with(&self.state_dir.root);
        let init = &self.state_dir.init;
        let mut mounts = MountPlan::build(launch, &account, &hidden, &prepared.pins, init)?;
        if self.config.user_namespaces && launch.role.image.is_none() {
            mounts.add_apptainer_directories();
        }
        files::plan_upload(&directory, launch, |path| mounts.on_node(path), &prepared.peer_files)?;
        make_mount_points(launch, &directory, &mounts, &account)?;

        let home = home(launch, &mounts, &account);
        write_files(launch, &owner, &directory, &account, &home)?;
        if let Some(pinning) = &pinning {
            pinning.save(&directory)?;
        }
        if self.memory_limiter.applies(&assignment, launch, &probe) {
            directory.hold_command()?;
        }
        if launch.network.is_none() {
            directory.require_firewall()?;
        }
        let gang = launch.network.as_ref().and_then(|network| network.colocated.as_ref());
        let shared_memory = gang.map(|gang| self.shared_memory.prepare(assignment.id.job, gang));

        let plan = ContainerPlan {
            owner: &owner,
            assignment: &assignment,
            launch,
            image: &prepared.image,
            config: &self.config,
            gpu_backend: &*self.gpu_backend,
            engine_cpus: capabilities.cpus,
            devices,
            cpuset: pinning.as_ref().map(Pinning::cpus),
            shared_memory: shared_memory.transpose()?,
            nccl_interface: self.nccl_interface(launch)?,
            mounts,
            home,
            groups: account.groups.iter().map(|gid| gid.as_raw()).collect(),
            directory: &directory,
            init,
            process_limit: self.process_limits.of_task(launch.cpus, launch.memory)?,
            has_unlimited_memlock: !*self.is_memlock_refused.borrow(),
        };
        plan.to_spec()
    }

    fn nccl_interface(&self, launch: &Launch) -> Result<Option<String>, Failure> {
        let sees_node_files = launch.role.image.is_none();
        if launch.network.is_none() || (sees_node_files && network::is_nccl_interface_configured())
        {
            return Ok(None);
        }
        let address =
            self.inventory.latest.borrow().as_ref().and_then(|inventory| inventory.address);
        Ok(Some(network::nccl_interface(address)?))
    }
}

/// The task's own GPUs and, if it has them whole, those of its gang's other tasks on this node.
fn gpus_to_open(assignment: &Assignment, launch: &Launch) -> Vec<GpuUuid> {
    let mut gpus = assignment.gpus.clone();
    let colocated = launch.network.as_ref().and_then(|network| network.colocated.as_ref());
    if let Some(gang) = colocated
        && !gpus.is_empty()
        && assignment.gpu_share.is_whole()
    {
        gpus.extend(gang.gpus.iter().filter(|gpu| !assignment.gpus.contains(gpu)).cloned());
    }
    gpus
}

/// The runtime would make these as root, and an agent that is not root could never remove them.
fn make_mount_points(
    launch: &Launch,
    directory: &AttemptDirectory,
    mounts: &MountPlan,
    account: &Account<'_>,
) -> Result<(), Failure> {
    for parent in mounts.binds.iter().filter_map(|bind| bind.target.parent()) {
        if let Ok(inside) = parent.strip_prefix("/tmp")
            && mounts.on_node(parent).is_none()
        {
            fs::create_dir_all(directory.scratch("tmp").join(inside))
                .map_err(|error| Failure::Job(format!("cannot mount in /tmp: {error}")))?;
        }
        if let Ok(inside) = parent.strip_prefix(WORKSPACE)
            && launch.has_workspace()
        {
            let workspace = File::open(directory.workspace())?;
            let made = account.run_in(&workspace, || make_directories(".".as_ref(), inside))?;
            made.map_err(|error| Failure::Job(format!("cannot mount in {WORKSPACE}: {error}")))?;
        }
    }
    Ok(())
}

/// The task's home directory. A job with an image gets an empty one, or packages in the user's real
/// home would override the image's.
fn home(launch: &Launch, mounts: &MountPlan, account: &Account<'_>) -> PathBuf {
    if let Some(home) = &launch.user.home
        && launch.role.image.is_none()
        && launch.allowed.allows(home)
        && let Some(real) = mounts.on_node(home)
        && account.run(|| real.is_dir()).unwrap_or(false)
    {
        return home.clone();
    }
    private_path("home")
}

/// Writes the files that the container mounts.
fn write_files(
    launch: &Launch,
    owner: &Owner,
    directory: &AttemptDirectory,
    account: &Account<'_>,
    home: &Path,
) -> Result<(), Failure> {
    let account_files = account.files(home, launch.role.image.is_some())?;
    directory.write_scratch("passwd", &account_files.passwd, 0o644)?;
    directory.write_scratch("group", &account_files.group, 0o644)?;
    if let Some(network) = &launch.network {
        network::require_free(network.ports)?;
        directory.write_scratch("hosts", &network::hosts_file(network, &owner.node)?, 0o644)?;
    }
    if let InitMode::Slurm { script, .. } = &launch.main {
        let text = script.as_ref().map_or("", |(text, _arguments)| text);
        directory.write_scratch("script", text, 0o755)?;
    }
    Ok(())
}
