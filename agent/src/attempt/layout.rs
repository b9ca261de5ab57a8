//! Makes an attempt's files and mounts, and describes the container that uses them. Everything here blocks.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use bollard::models::ContainerCreateBody;
use remuda_bundles::make_directories;
use remuda_common::{
    base::ids::GpuUuid,
    job::files::WORKSPACE,
    protocol::agent::{Assignment, Launch, Main},
};
use remuda_wire::setup::STEP_KEY;

use crate::{
    Node,
    attempt::{cpusets::Pinning, mounts::View, network},
    failure::Failure,
    files,
    gpu::{
        Probe, memory_limit,
        nvidia::{devices::Devices, toolkit::Injector},
    },
    runtime::docker::{
        Owner,
        images::Image,
        request::{Container, EngineFacts, private},
    },
    state_dir::AttemptDirectory,
    user::account::Account,
};

pub(crate) struct Layout {
    pub node: Arc<Node>,
    pub owner: Owner,
    pub assignment: Assignment,
    pub launch: Arc<Launch>,
    pub image: Image,
    pub probe: Probe,
    pub engine: EngineFacts,
    /// The real GPUs that the container may open.
    pub gpus: Vec<GpuUuid>,
    pub injector: Option<Injector>,
    pub pinning: Option<Pinning>,
    pub lock_memory: bool,
}

impl Layout {
    pub fn make(
        &self,
        borrowed: files::Borrowed,
    ) -> Result<(ContainerCreateBody, Devices), Failure> {
        let Self { node, launch, assignment, .. } = self;
        let account = Account::look_up(&launch.user)?;
        let directory = node.store.attempt(assignment.id);
        let mut devices = Devices::of_node(&node.config)?;
        if !self.gpus.is_empty() {
            devices = devices.with_gpus(&self.gpus, self.injector, &self.probe)?;
        }
        let mut view = View::build(launch, &account, &node.hidden(), &directory.pins)?;
        if node.config.user_namespaces && launch.role.image.is_none() {
            view.add_apptainer_directories();
        }
        files::plan_saving(&directory, launch, &view, borrowed)?;
        self.make_mount_points(&directory, &view, &account)?;

        let home = self.home(&view, &account);
        self.write_files(&directory, &account, &home)?;
        if let Some(pinning) = &self.pinning {
            pinning.save(&directory)?;
        }
        if memory_limit::applies(node, assignment, launch, &self.probe) {
            directory.hold_command()?;
        }
        let colocated = launch.network.as_ref().and_then(|network| network.colocated.as_ref());
        let shared_memory =
            colocated.map(|gang| node.shared_memory.prepare(assignment.id.job, gang));

        let container = Container {
            owner: &self.owner,
            assignment,
            launch,
            image: &self.image,
            config: &node.config,
            engine: self.engine,
            devices: &devices,
            cpuset: self.pinning.as_ref().map(Pinning::cpus),
            shared_memory: shared_memory.transpose()?,
            interface: self.nccl_interface()?,
            view,
            home,
            groups: account.groups.iter().map(ToString::to_string).collect(),
            folder: &directory,
            init: &node.store.init,
            lock_memory: self.lock_memory,
        };
        Ok((container.request()?, devices))
    }

    /// Docker would make these as root, and an agent that is not root could never remove them.
    fn make_mount_points(
        &self,
        directory: &AttemptDirectory,
        view: &View,
        account: &Account<'_>,
    ) -> Result<(), Failure> {
        for parent in view.binds.iter().filter_map(|bind| bind.target.parent()) {
            if let Ok(inside) = parent.strip_prefix("/tmp") {
                fs::create_dir_all(directory.scratch("tmp").join(inside))
                    .map_err(|error| Failure::Job(format!("cannot mount in /tmp: {error}")))?;
            }
            if let Ok(inside) = parent.strip_prefix(WORKSPACE)
                && self.launch.has_workspace()
            {
                let workspace = File::open(directory.workspace())?;
                let made = account.act_in(&workspace, || make_directories(".".as_ref(), inside))?;
                made.map_err(|error| {
                    Failure::Job(format!("cannot mount in {WORKSPACE}: {error}"))
                })?;
            }
        }
        Ok(())
    }

    /// An image gets a spare home, or packages in the real one would override the image's.
    fn home(&self, view: &View, account: &Account<'_>) -> PathBuf {
        let launch = &self.launch;
        let is_mounted = |home: &Path| {
            view.on_host(home).is_some_and(|real| account.act(|| real.is_dir()).unwrap_or(false))
        };
        match &launch.user.home {
            Some(home)
                if launch.role.image.is_none()
                    && launch.allowed.allows(home)
                    && is_mounted(home) =>
            {
                home.clone()
            }
            _ => private("home"),
        }
    }

    fn write_files(
        &self,
        directory: &AttemptDirectory,
        account: &Account<'_>,
        home: &Path,
    ) -> Result<(), Failure> {
        let launch = &self.launch;
        let (passwd, group) = account.files(home, launch.role.image.is_some())?;
        directory.write_scratch("passwd", &passwd, 0o644)?;
        directory.write_scratch("group", &group, 0o644)?;
        if let Some(network) = &launch.network {
            network::require_free(network.ports)?;
            directory.write_scratch(
                "hosts",
                &network::hosts_file(network, &self.owner.node)?,
                0o644,
            )?;
        }
        let mut secrets: Vec<_> =
            launch.secrets.iter().map(|(name, value)| (name.as_str(), value)).collect();
        if let Main::Slurm { script, step_key, .. } = &launch.main {
            secrets.push((STEP_KEY, step_key));
            directory.write_scratch(
                "script",
                script.as_ref().map_or("", |(text, _)| text),
                0o755,
            )?;
        }
        let pairs = secrets.iter().map(|(name, value)| format!("{name}={}\0", value.0));
        Ok(directory.write_secrets(&launch.user, &String::from_iter(pairs))?)
    }

    fn nccl_interface(&self) -> Result<Option<String>, Failure> {
        let sees_the_nodes_settings = self.launch.role.image.is_none();
        if self.launch.network.is_none()
            || (sees_the_nodes_settings && network::is_nccl_interface_configured())
        {
            return Ok(None);
        }
        let address = self.node.inventory.borrow().as_ref().and_then(|inventory| inventory.address);
        Ok(Some(network::nccl_interface(address)?))
    }
}
