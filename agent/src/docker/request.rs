//! The container that an attempt runs in, as Docker is asked for it.

use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, HealthConfig, HostConfig,
    HostConfigLogConfig, Mount, MountBindOptions, MountBindOptionsPropagationEnum, MountType,
    ResourcesUlimits,
};
use nix::sys::signal::Signal;
use remuda_common::{
    control::{Assignment, Launch},
    environment::{DEVICE_GRANTS, Environment},
    folders::PRIVATE,
    ids::GpuUuid,
    units::{Bytes, Cpus},
};

use super::{Owner, images::Image};
use crate::{
    devices::{GpuAccess, cdi_name},
    failure::Failure,
    mounts::View,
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

fn bind(source: &Path, target: &Path, read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(text(source)),
        target: Some(text(target)),
        read_only: Some(read_only),
        ..Default::default()
    }
}

pub(crate) struct Container<'a> {
    pub owner: &'a Owner,
    pub assignment: &'a Assignment,
    pub launch: &'a Launch,
    pub image: &'a Image,
    pub gpu_access: GpuAccess,
    pub view: View,
    pub home: PathBuf,
    pub groups: Vec<String>,
    pub folder: &'a AttemptFolder,
    pub init: &'a Path,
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
            cmd: Some(self.init_arguments()?),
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

    /// The image's entry point runs first, as it does under `docker run`.
    fn init_arguments(&self) -> Result<Vec<String>, Failure> {
        let (role, image) = (&self.launch.role, &self.image.config);
        let own =
            if role.command.is_empty() { image.cmd.clone() } else { Some(role.command.clone()) };
        let command = [image.entrypoint.clone(), own].map(Option::unwrap_or_default).concat();
        if command.is_empty() {
            return Err(Failure::Job("neither the job nor its image has a command".to_owned()));
        }
        let of_image = image.working_dir.as_deref().filter(|dir| !dir.is_empty()).map(Path::new);
        let workdir = role.workdir.as_deref().or(of_image).unwrap_or(&self.home);
        let output = self.launch.output.as_deref().map(text).unwrap_or_default();
        let mode = if self.assignment.id.number > 1 { "append" } else { "replace" }.to_owned();
        let signal: Signal = format!("SIG{}", self.launch.signal)
            .parse()
            .map_err(|error| Failure::Job(format!("unknown signal: {error}")))?;
        let settings = vec![
            text(&private("log")),
            self.log_limit.0.to_string(),
            (signal as i32).to_string(),
            text(workdir),
            output,
            mode,
        ];
        Ok([settings, command].concat())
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
        all.extend(launch.role.env.clone());

        // Last, so that neither the job nor its image can widen what it is given.
        all.extend(DEVICE_GRANTS.iter().filter(|n| image_sets(n)).map(|name| owned((name, ""))));
        let gpus = comma_separated(&self.assignment.gpus);
        let visible =
            if matches!(self.gpu_access, GpuAccess::NvidiaRuntime) { &gpus } else { "void" };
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
        HostConfig {
            cap_drop: Some(vec!["ALL".to_owned()]),
            security_opt: Some(vec!["no-new-privileges".to_owned()]),
            group_add: Some(self.groups.clone()),
            init: Some(false),
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            nano_cpus: signed(self.launch.cpus.min(self.engine_cpus).0 * 1_000_000),
            memory: limit,
            memory_swap: limit,
            shm_size: signed(memory.share(1, 2).max(LEAST_SHARED_MEMORY).0),
            ulimits: Some(memlock.into_iter().chain([ulimit("stack", signed(STACK.0))]).collect()),
            mounts: Some(self.mounts()),
            ..self.devices()
        }
    }

    fn devices(&self) -> HostConfig {
        let gpus = self.assignment.gpus.iter();
        let by_request = |driver: &str, ids: Vec<String>, capabilities| {
            let (driver, device_ids) = (Some(driver.to_owned()), Some(ids));
            let request = DeviceRequest { driver, device_ids, capabilities, ..Default::default() };
            HostConfig { device_requests: Some(vec![request]), ..Default::default() }
        };
        match &self.gpu_access {
            GpuAccess::None => HostConfig::default(),
            GpuAccess::Cdi => by_request("cdi", gpus.map(cdi_name).collect(), None),
            GpuAccess::NvidiaRuntime => {
                let capabilities = Some(vec![vec!["gpu".to_owned()]]);
                by_request("nvidia", gpus.map(ToString::to_string).collect(), capabilities)
            }
            GpuAccess::DeviceFiles(files) => {
                let devices = files.iter().map(|file| DeviceMapping {
                    path_on_host: Some(file.clone()),
                    path_in_container: Some(file.clone()),
                    cgroup_permissions: Some("rw".to_owned()),
                });
                HostConfig { devices: Some(devices.collect()), ..Default::default() }
            }
        }
    }

    fn mounts(&self) -> Vec<Mount> {
        let scratch = |name| self.folder.scratch(name);
        let own = [
            (self.init.to_owned(), private("init"), true),
            (self.folder.log(), private("log"), false),
            (scratch("home"), private("home"), false),
            (scratch("tmp"), "/tmp".into(), false),
            (scratch("passwd"), "/etc/passwd".into(), true),
            (scratch("group"), "/etc/group".into(), true),
        ];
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
