//! The container that an attempt runs in, as Docker is asked for it.

use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, HealthConfig, HostConfig,
    HostConfigLogConfig, Mount, MountBindOptions, MountBindOptionsPropagationEnum, MountType,
    ResourcesUlimits,
};
use nix::sys::signal::Signal;
use remuda_common::{
    control::{Assignment, Launch, Main},
    environment::{DEVICE_GRANTS, Environment},
    files::WORKSPACE,
    folders::PRIVATE,
    ids::GpuUuid,
    units::{Bytes, Cpus},
};

use remuda_init::setup::{Mode, RUN, Setup};

use super::{Owner, images::Image};
use crate::{
    devices::{GpuAccess, cdi_name},
    failure::Failure,
    mounts::View,
    slurm,
    store::{AttemptFolder, REMAINING, WARNING},
};

/// What CUDA libraries expect.
const STACK: Bytes = Bytes::mib(64);
const LEAST_SHARED_MEMORY: Bytes = Bytes::mib(64);

pub(crate) fn private(name: &str) -> PathBuf {
    Path::new(PRIVATE).join(name)
}

pub(crate) fn comma_separated(gpus: &[GpuUuid]) -> String {
    gpus.iter().map(GpuUuid::as_str).collect::<Vec<_>>().join(",")
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn signed(amount: u64) -> Option<i64> {
    Some(amount.try_into().unwrap_or(i64::MAX))
}

pub(crate) fn bind(source: &Path, target: &Path, read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(text(source)),
        target: Some(text(target)),
        read_only: Some(read_only),
        ..Default::default()
    }
}

fn device(on_host: &str, inside: &str) -> DeviceMapping {
    DeviceMapping {
        path_on_host: Some(on_host.to_owned()),
        path_in_container: Some(inside.to_owned()),
        cgroup_permissions: Some("rw".to_owned()),
    }
}

pub(crate) struct Container<'a> {
    pub owner: &'a Owner,
    pub assignment: &'a Assignment,
    pub launch: &'a Launch,
    pub image: &'a Image,
    pub gpu_access: GpuAccess,
    pub near_cpus: Option<String>,
    pub view: View,
    pub home: PathBuf,
    pub groups: Vec<String>,
    pub folder: &'a AttemptFolder,
    pub init: &'a Path,
    pub node_env: &'a Environment,
    /// Each with its path in the container.
    pub infiniband: Vec<(PathBuf, PathBuf)>,
    pub log_limit: Bytes,
    /// Docker refuses a limit above this, which a fake node would ask for.
    pub engine_cpus: Cpus,
    /// Whether the engine is thought to allow unlimited locked memory.
    pub lock_memory: bool,
}

impl Container<'_> {
    pub fn request(&self) -> Result<ContainerCreateBody, Failure> {
        let user = &self.launch.user;
        let environment = self.environment().into_iter();
        Ok(ContainerCreateBody {
            image: Some(self.image.name.clone()),
            hostname: Some(self.owner.node.to_string()),
            labels: Some(self.owner.labels(self.assignment)),
            user: Some(format!("{}:{}", user.uid, user.gid)),
            entrypoint: Some(vec![text(&private("init"))]),
            cmd: Some(self.setup()?.to_arguments()),
            env: Some(environment.map(|(name, value)| format!("{name}={value}")).collect()),
            // Docker would make this folder as root. The init enters the real one as the user.
            working_dir: Some("/".to_owned()),
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            // So that a `docker stop`, or Docker's own shutdown, is as patient as a cancel.
            stop_signal: Some("SIGTERM".to_owned()),
            stop_timeout: signed(self.launch.grace.0),
            host_config: Some(self.host_config()),
            ..Default::default()
        })
    }

    /// The image's entry point runs first, as it does under `docker run`. A bare shell and a Slurm
    /// script, as under pyxis, go without it.
    fn command(&self) -> Result<(Mode, Vec<String>), Failure> {
        let (role, image) = (&self.launch.role, &self.image.config);
        let own =
            if role.command.is_empty() { image.cmd.clone() } else { Some(role.command.clone()) };
        let command = [image.entrypoint.clone(), own].map(Option::unwrap_or_default).concat();
        Ok(match &self.launch.main {
            Main::Slurm { script, .. } => (
                Mode::Slurm,
                script
                    .iter()
                    .flat_map(|(_, arguments)| slurm::command(arguments, role.image.is_some()))
                    .collect(),
            ),
            Main::Terminal => {
                (Mode::Terminal, if role.command.is_empty() { Vec::new() } else { command })
            }
            Main::Command if command.first().is_none_or(String::is_empty) => {
                return Err(Failure::Job("neither the job nor its image has a command".to_owned()));
            }
            Main::Command => (Mode::Command, command),
        })
    }

    fn setup(&self) -> Result<Setup, Failure> {
        let (launch, (mode, command)) = (self.launch, self.command()?);
        let of_image =
            self.image.config.working_dir.as_deref().filter(|dir| !dir.is_empty()).map(Path::new);
        // An image's own command expects the image's own working folder.
        let is_images_own =
            mode == Mode::Command && launch.role.command.is_empty() && of_image.is_some();
        let workspace = (launch.has_workspace() && !is_images_own).then_some(Path::new(WORKSPACE));
        let number = |signal| {
            let known = format!("SIG{signal}").parse::<Signal>();
            known
                .map(|signal| signal as i32)
                .map_err(|error| Failure::Job(format!("unknown signal: {error}")))
        };
        let warning = match &launch.main {
            Main::Slurm { warning: Some(warning), .. } => {
                Some((number(warning.signal)?, warning.to_shell))
            }
            _ => None,
        };
        Ok(Setup {
            mode,
            log: text(&private("log")),
            log_limit: self.log_limit.0,
            stop_signal: number(launch.signal)?,
            workdir: text(
                launch.role.workdir.as_deref().or(workspace).or(of_image).unwrap_or(&self.home),
            ),
            checkpoint: launch.checkpoint().as_deref().map(text),
            output: launch.output.as_ref().map(|output| text(&output.path)),
            errors: launch.output.as_ref().and_then(|output| output.errors.as_deref()).map(text),
            appends: launch.output.as_ref().is_some_and(|output| output.appends),
            warning,
            command,
        })
    }

    fn environment(&self) -> Environment {
        let (launch, id) = (self.launch, self.assignment.id);
        let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
        let image_sets = |name: &str| {
            self.image.config.env.iter().flatten().any(|set| set.split('=').next() == Some(name))
        };
        let defaults = [
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
            // Python holds output back when it goes to a pipe, and the log would not be live.
            ("PYTHONUNBUFFERED", "1"),
            // torchrun would kill workers that are still saving after 30 seconds.
            ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", &launch.grace.0.to_string()),
        ];
        let mut all: Environment =
            defaults.into_iter().filter(|(name, _)| !image_sets(name)).map(owned).collect();
        let share = self.assignment.gpu_share;
        if !share.is_whole() {
            // Left alone, these two take most of a GPU's memory at once, whoever shares it.
            all.insert("XLA_PYTHON_CLIENT_MEM_FRACTION".to_owned(), share.share(9, 10).to_string());
            all.insert("TF_FORCE_GPU_ALLOW_GROWTH".to_owned(), "true".to_owned());
        }
        all.extend(launch.inherited_env.clone());
        let (user, home) = (launch.user.name.as_str(), text(&self.home));
        all.extend([("USER", user), ("LOGNAME", user), ("HOME", &home)].map(owned));
        all.extend(self.node_env.clone());
        all.extend(launch.gang_env.clone());
        all.extend(matches!(launch.main, Main::Slurm { .. }).then(slurm::fallback_variable));
        all.extend(launch.role.env.clone());
        all.extend(launch.has_workspace().then(|| owned(("REMUDA_WORKSPACE", WORKSPACE))));
        all.extend(launch.checkpoint().map(|folder| owned(("REMUDA_CHECKPOINT", &text(&folder)))));

        // Last, so that neither the job nor its image can widen what it is given.
        all.extend(DEVICE_GRANTS.iter().filter(|n| image_sets(n)).map(|name| owned((name, ""))));
        let gpus = comma_separated(&self.assignment.gpus);
        let visible =
            if matches!(self.gpu_access, GpuAccess::NvidiaRuntime(_)) { &gpus } else { "void" };
        all.extend(
            [
                ("NVIDIA_VISIBLE_DEVICES", visible),
                ("REMUDA_JOB_ID", &id.job.to_string()),
                ("REMUDA_ROLE", launch.role.name.as_str()),
                ("REMUDA_TASK_INDEX", &launch.index.to_string()),
                ("REMUDA_REPLICAS", &launch.replicas.to_string()),
                ("REMUDA_GPU_SHARE", &share.to_string()),
                ("REMUDA_ATTEMPT", &id.number.to_string()),
                ("REMUDA_NODE", self.owner.node.as_str()),
                ("REMUDA_GPUS", &gpus),
                ("REMUDA_SCRATCH", &text(&private("scratch"))),
                ("REMUDA_WARNING_FILE", &text(&private("log").join(WARNING))),
                ("REMUDA_REMAINING_FILE", &text(&private("log").join(REMAINING))),
            ]
            .map(owned),
        );
        all
    }

    fn host_config(&self) -> HostConfig {
        let memory = self.launch.memory;
        let limit = signed(memory.0).filter(|_| self.launch.enforce_memory);
        let ulimit = |name: &str, limit| ResourcesUlimits {
            name: Some(name.to_owned()),
            soft: limit,
            hard: limit,
        };
        let memlock = self.lock_memory.then(|| ulimit("memlock", Some(-1)));
        let mut devices = self.devices();
        let infiniband =
            self.infiniband.iter().map(|(on_host, inside)| device(&text(on_host), &text(inside)));
        devices.devices =
            Some(Vec::from_iter(devices.devices.into_iter().flatten().chain(infiniband)))
                .filter(|all| !all.is_empty());
        HostConfig {
            cap_add: (!self.infiniband.is_empty()).then(|| vec!["IPC_LOCK".to_owned()]),
            network_mode: self.launch.network.as_ref().map(|_| "host".to_owned()),
            cap_drop: Some(vec!["ALL".to_owned()]),
            security_opt: Some(vec!["no-new-privileges".to_owned()]),
            group_add: Some(self.groups.clone()),
            init: Some(false),
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            nano_cpus: signed(self.launch.cpus.min(self.engine_cpus).0 * 1_000_000),
            cpuset_cpus: self.near_cpus.clone(),
            memory: limit,
            memory_swap: limit,
            shm_size: signed(memory.share(1, 2).max(LEAST_SHARED_MEMORY).0),
            ulimits: Some(memlock.into_iter().chain([ulimit("stack", signed(STACK.0))]).collect()),
            mounts: Some(self.mounts()),
            ..devices
        }
    }

    fn devices(&self) -> HostConfig {
        let gpus = self.assignment.gpus.iter();
        let by_request = |driver: &str, ids: Vec<String>, capabilities| {
            let (driver, device_ids) = (Some(driver.to_owned()), Some(ids));
            let request = DeviceRequest { driver, device_ids, capabilities, ..Default::default() };
            HostConfig { device_requests: Some(vec![request]), ..Default::default() }
        };
        let mapped = |files: &[String]| Some(files.iter().map(|file| device(file, file)).collect());
        match &self.gpu_access {
            GpuAccess::None => HostConfig::default(),
            GpuAccess::Cdi => by_request("cdi", gpus.map(cdi_name).collect(), None),
            GpuAccess::NvidiaRuntime(files) => {
                let capabilities = Some(vec![vec!["gpu".to_owned()]]);
                HostConfig {
                    devices: mapped(files),
                    ..by_request("nvidia", gpus.map(ToString::to_string).collect(), capabilities)
                }
            }
            GpuAccess::DeviceFiles(files) => {
                HostConfig { devices: mapped(files), ..Default::default() }
            }
        }
    }

    fn mounts(&self) -> Vec<Mount> {
        let scratch = |name| self.folder.scratch(name);
        let mut own = vec![
            (scratch("run"), RUN.into(), false),
            (scratch("space"), private("scratch"), false),
            (self.init.to_owned(), private("init"), true),
            (self.folder.log(), private("log"), false),
            (scratch("home"), private("home"), false),
            (scratch("tmp"), "/tmp".into(), false),
            (scratch("passwd"), "/etc/passwd".into(), true),
            (scratch("group"), "/etc/group".into(), true),
        ];
        own.extend(
            self.launch.has_workspace().then(|| (self.folder.workspace(), WORKSPACE.into(), false)),
        );
        own.extend(
            self.launch.network.as_ref().map(|_| (scratch("hosts"), "/etc/hosts".into(), true)),
        );
        if let Main::Slurm { .. } = self.launch.main {
            own.push((scratch("script"), private("script"), true));
            own.extend(
                slurm::command_paths(self.launch.role.image.is_some())
                    .into_iter()
                    .map(|path| (self.init.to_owned(), path, true)),
            );
        }
        let own = own
            .iter()
            .filter(|(_, target, _)| self.view.binds.iter().all(|bind| bind.target != *target))
            .filter(|(_, target, _)| *target != private("home") || *target == self.home)
            .map(|(source, target, read_only)| bind(source, target, *read_only));
        let of_node = self.view.binds.iter().map(|folder| Mount {
            bind_options: folder.follows_host.then(|| MountBindOptions {
                propagation: Some(MountBindOptionsPropagationEnum::RSLAVE),
                ..Default::default()
            }),
            ..bind(&folder.source, &folder.target, folder.read_only)
        });
        let masks = self.view.masks.iter().map(|mask| {
            let file = bind(Path::new("/dev/null"), &mask.target, true);
            match mask.is_folder {
                true => Mount { typ: Some(MountType::TMPFS), source: None, ..file },
                false => file,
            }
        });
        own.chain(of_node).chain(masks).collect()
    }
}
