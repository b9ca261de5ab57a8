//! The container that an attempt runs in, as Docker is asked for it.

use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountBindOptions,
    MountBindOptionsPropagationEnum, MountType, ResourcesUlimits, SystemInfo,
};
use nix::sys::{
    resource::{RLIM_INFINITY, Resource},
    signal::Signal,
};
use remuda_common::{
    base::{
        ids::GpuUuid,
        text::joined,
        units::{Bytes, Cpus},
    },
    job::{
        directories::PRIVATE,
        files::WORKSPACE,
        process::{InputKind, ProcessSettings, ResourceLimit},
    },
    protocol::agent::{Assignment, Launch, Main},
};
use remuda_wire::setup::{Input, Limits, Mode, RUN, Setup};

use super::{Owner, images::Image, security::Security};
use crate::{
    Config,
    attempt::{mounts::View, shared_memory, slurm},
    failure::Failure,
    gpu::nvidia::devices::Devices,
    state_dir::AttemptDirectory,
};

/// For a job that comes from no shell. It is what CUDA libraries expect.
const DEFAULT_STACK: Bytes = Bytes::mib(64);

pub(crate) fn private(name: &str) -> PathBuf {
    Path::new(PRIVATE).join(name)
}

pub(crate) fn comma_separated(gpus: &[GpuUuid]) -> String {
    gpus.iter().map(GpuUuid::as_str).collect::<Vec<_>>().join(",")
}

pub(super) fn text(path: &Path) -> String {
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

/// The submitter's, less those that the admin keeps from jobs.
fn limits(process: &ProcessSettings, not_inherited: &[ResourceLimit]) -> Limits {
    let mut inherited = process.soft_limits.clone();
    inherited.retain(|limit, _| !not_inherited.contains(limit));
    inherited.entry(ResourceLimit::StackSize).or_insert(Some(DEFAULT_STACK.0));
    let soft = inherited
        .into_iter()
        .map(|(limit, value)| (resource(limit) as i32, value.unwrap_or(RLIM_INFINITY)));
    Limits { umask: process.umask, soft: soft.collect() }
}

/// The kernel's name for a limit.
pub fn resource(limit: ResourceLimit) -> Resource {
    match limit {
        ResourceLimit::AddressSpace => Resource::RLIMIT_AS,
        ResourceLimit::CoreSize => Resource::RLIMIT_CORE,
        ResourceLimit::CpuTime => Resource::RLIMIT_CPU,
        ResourceLimit::DataSize => Resource::RLIMIT_DATA,
        ResourceLimit::FileSize => Resource::RLIMIT_FSIZE,
        ResourceLimit::OpenFiles => Resource::RLIMIT_NOFILE,
        ResourceLimit::Processes => Resource::RLIMIT_NPROC,
        ResourceLimit::StackSize => Resource::RLIMIT_STACK,
    }
}

/// What the engine offers. It does not change while an agent runs.
#[derive(Clone, Copy)]
pub(crate) struct EngineFacts {
    pub cpus: Cpus,
    pub has_cpusets: bool,
    pub security: Security,
}

impl EngineFacts {
    pub fn new(config: &Config, info: &SystemInfo) -> Self {
        Self {
            cpus: Cpus::whole(info.ncpu.unwrap_or(1).unsigned_abs()),
            has_cpusets: info.cpu_set != Some(false),
            security: Security::new(config, info),
        }
    }
}

pub(crate) struct Container<'a> {
    pub owner: &'a Owner,
    pub assignment: &'a Assignment,
    pub launch: &'a Launch,
    pub image: &'a Image,
    pub config: &'a Config,
    pub engine: EngineFacts,
    pub devices: &'a Devices,
    /// The CPUs that it is kept on, unless it may use them all.
    pub cpuset: Option<Vec<u32>>,
    /// The /dev/shm that it shares with the other tasks of its gang.
    pub shared_memory: Option<PathBuf>,
    /// The value for `NCCL_SOCKET_IFNAME`, if it is on the node's network.
    pub interface: Option<String>,
    pub view: View,
    pub home: PathBuf,
    pub groups: Vec<String>,
    pub folder: &'a AttemptDirectory,
    pub init: &'a Path,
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
            // Docker would make this directory as root. The init enters the real one as the user.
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
        let role = &self.launch.role;
        let image = &self.image.config;
        let mut command = match role.entrypoint.as_deref() {
            None => image.entrypoint.clone().unwrap_or_default(),
            Some("") => Vec::new(),
            Some(program) => vec![program.to_owned()],
        };
        if role.runs_images_command() {
            command.extend(image.cmd.iter().flatten().cloned())
        } else {
            command.extend(role.command.iter().cloned())
        }
        Ok(match &self.launch.main {
            Main::Slurm { script, .. } => (
                Mode::Slurm,
                script
                    .iter()
                    .flat_map(|(_, arguments)| slurm::command(arguments, role.image.is_some()))
                    .collect(),
            ),
            Main::Terminal => {
                (Mode::Terminal, if role.runs_images_command() { Vec::new() } else { command })
            }
            Main::Command if command.first().is_none_or(String::is_empty) => {
                return Err(Failure::Job("neither the job nor its image has a command".to_owned()));
            }
            Main::Command => (Mode::Command, command),
        })
    }

    fn setup(&self) -> Result<Setup, Failure> {
        let launch = self.launch;
        let (mode, command) = self.command()?;
        let of_image =
            self.image.config.working_dir.as_deref().filter(|dir| !dir.is_empty()).map(Path::new);
        // An image's own command expects the image's own working directory.
        let is_images_own =
            mode == Mode::Command && launch.role.runs_images_command() && of_image.is_some();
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
            log_limit: self.config.limits.log_size.0,
            stop_signal: number(launch.signal)?,
            grace: launch.grace.0,
            limits: limits(&launch.process, &self.config.limits_not_inherited),
            stdin: match launch.process.stdin {
                None => Input::Empty,
                Some(InputKind::Terminal) => Input::Terminal,
                Some(InputKind::Stream) => Input::Stream,
            },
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

    fn host_config(&self) -> HostConfig {
        let memory = self.launch.memory;
        let memory_limit = if self.launch.enforce_memory { signed(memory.0) } else { None };
        // Every other hard limit stays as the host gives it. The init sets the soft ones.
        let unlimited_memlock =
            ResourcesUlimits { name: Some("memlock".to_owned()), soft: Some(-1), hard: Some(-1) };
        let cpuset = self.cpuset.as_ref().map(|cpus| joined(cpus, ","));
        let config = HostConfig {
            network_mode: self.launch.network.as_ref().map(|_| "host".to_owned()),
            group_add: Some(self.groups.clone()),
            init: Some(false),
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            nano_cpus: signed(self.cpus().0 * 1_000_000),
            cpuset_cpus: cpuset,
            memory: memory_limit,
            memory_swap: memory_limit,
            shm_size: signed(shared_memory::size_for(memory).0),
            ulimits: Some(Vec::from_iter(self.lock_memory.then_some(unlimited_memlock))),
            mounts: Some(self.mounts()),
            ..self.engine.security.host_config()
        };
        self.devices.add_to(config)
    }

    /// Docker refuses a limit above the machine's CPUs, which a fake node would ask for.
    pub(super) fn cpus(&self) -> Cpus {
        self.launch.cpus.min(self.engine.cpus)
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
        own.extend(
            self.shared_memory.clone().map(|directory| (directory, "/dev/shm".into(), false)),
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
        let of_node = self.view.binds.iter().map(|directory| Mount {
            bind_options: directory.follows_host.then(|| MountBindOptions {
                propagation: Some(MountBindOptionsPropagationEnum::RSLAVE),
                ..Default::default()
            }),
            ..bind(&directory.source, &directory.target, directory.read_only)
        });
        let masks = self.view.masks.iter().map(|mask| {
            let file = bind(Path::new("/dev/null"), &mask.target, true);
            if mask.is_directory {
                Mount { typ: Some(MountType::TMPFS), source: None, ..file }
            } else {
                file
            }
        });
        own.chain(of_node).chain(masks).collect()
    }
}
