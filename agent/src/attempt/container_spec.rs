//! Describes an attempt's container: its command, its limits and its mounts.

use std::path::{Path, PathBuf};

use nix::sys::{
    resource::{RLIM_INFINITY, Resource},
    signal::Signal,
};
use remuda_common::{
    base::units::{Bytes, Cpus},
    job::{
        environment::Environment,
        files::WORKSPACE,
        process::{InputKind, ProcessSettings, ResourceLimit},
    },
    protocol::agent::{Assignment, InitMode, Launch},
};
use remuda_wire::setup::{COMMAND, Input, Limits, Mode, RUN, SECRETS, STEP_KEY, Setup, Warning};

use super::{environment, mounts::MountPlan, shared_memory, slurm};
use crate::{
    config::Config,
    failure::Failure,
    gpu::GpuBackend,
    runtime::{ContainerSpec, Devices, Image, Mount, Owner, Process, Resources, private_path},
    state_dir::AttemptDirectory,
};

/// The stack limit of a job that was not submitted from a shell. GPU libraries expect this much.
const DEFAULT_STACK: Bytes = Bytes::mib(64);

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

/// The limits of the submitter's shell, except those that the admin does not let jobs inherit.
fn limits(process: &ProcessSettings, not_inherited: &[ResourceLimit]) -> Limits {
    let mut inherited = process.soft_limits.clone();
    inherited.retain(|limit, _| !not_inherited.contains(limit));
    inherited.entry(ResourceLimit::StackSize).or_insert(Some(DEFAULT_STACK.0));
    let soft = inherited
        .into_iter()
        .map(|(limit, value)| (resource(limit) as i32, value.unwrap_or(RLIM_INFINITY)));
    Limits { umask: process.umask, soft: soft.collect() }
}

pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn signal_number(name: impl std::fmt::Display) -> Result<i32, Failure> {
    match format!("SIG{name}").parse::<Signal>() {
        Ok(signal) => Ok(signal as i32),
        Err(error) => Err(Failure::Job(format!("unknown signal: {error}"))),
    }
}

/// Everything that has been decided about an attempt's container.
pub(super) struct ContainerPlan<'a> {
    pub owner: &'a Owner,
    pub assignment: &'a Assignment,
    pub launch: &'a Launch,
    pub image: &'a Image,
    pub config: &'a Config,
    pub gpu_backend: &'a dyn GpuBackend,
    /// All the CPUs that the container engine has.
    pub engine_cpus: Cpus,
    pub devices: Devices,
    /// The CPUs that the container is pinned to, unless it may use them all.
    pub cpuset: Option<Vec<u32>>,
    /// The /dev/shm that the task shares with the other tasks of its gang.
    pub shared_memory: Option<PathBuf>,
    /// The value for `NCCL_SOCKET_IFNAME`, if the task is on the node's network.
    pub nccl_interface: Option<String>,
    pub mounts: MountPlan,
    pub home: PathBuf,
    pub groups: Vec<u32>,
    pub directory: &'a AttemptDirectory,
    pub init: &'a Path,
    pub process_limit: u64,
    pub has_unlimited_memlock: bool,
}

impl ContainerPlan<'_> {
    /// Describes the container, and writes what must stay out of that description into files for the
    /// init. This blocks.
    pub fn to_spec(&self) -> Result<ContainerSpec, Failure> {
        let launch = self.launch;
        let variables = environment::build(self);
        self.write_private_files(&variables.private)?;
        Ok(ContainerSpec {
            owner: self.owner.clone(),
            assignment: self.assignment.clone(),
            image: self.image.name.clone(),
            process: Process {
                program: private_path("init"),
                arguments: self.init_setup()?.to_arguments(),
                env: variables.public,
                uid: launch.user.uid,
                gid: launch.user.gid,
                groups: self.groups.clone(),
                stop_timeout: launch.grace,
            },
            resources: Resources {
                cpus: self.cpus(),
                cpuset: self.cpuset.clone(),
                memory_limit: launch.enforce_memory.then_some(launch.memory),
                process_limit: Some(self.process_limit),
                shm_size: shared_memory::size_for(launch.memory),
                has_unlimited_memlock: self.has_unlimited_memlock,
            },
            uses_node_network: launch.network.is_some(),
            mounts: self.all_mounts(),
            devices: self.devices.clone(),
        })
    }

    /// Gives the init the job's variables, its secrets and its command, none of which Docker may see.
    fn write_private_files(&self, variables: &Environment) -> Result<(), Failure> {
        let launch = self.launch;
        let mut pairs: Vec<_> =
            variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        for (name, value) in &launch.secrets {
            pairs.push(format!("{name}={}", value.0));
        }
        if let InitMode::Slurm { step_key, .. } = &launch.main {
            pairs.push(format!("{STEP_KEY}={}", step_key.0));
        }
        self.directory.write_for_init(&launch.user, SECRETS, &pairs)?;
        Ok(self.directory.write_for_init(&launch.user, COMMAND, &self.command()?)?)
    }

    /// A runtime refuses a limit above the machine's CPUs, which a fake node would ask for.
    pub fn cpus(&self) -> Cpus {
        self.launch.cpus.min(self.engine_cpus)
    }

    /// What the init runs. The image's entry point comes first, as under `docker run`. A bare shell runs
    /// without it, and so does a Slurm script, as under pyxis.
    fn command(&self) -> Result<Vec<String>, Failure> {
        let role = &self.launch.role;
        let mut command = match role.entrypoint.as_deref() {
            None => self.image.entrypoint.clone(),
            Some("") => Vec::new(),
            Some(program) => vec![program.to_owned()],
        };
        let arguments = if role.uses_image_command() { &self.image.command } else { &role.command };
        command.extend_from_slice(arguments);
        match &self.launch.main {
            InitMode::Slurm { script: None, .. } => Ok(Vec::new()),
            InitMode::Slurm { script: Some((_, arguments)), .. } => {
                Ok(slurm::command(arguments, role.image.is_some()))
            }
            InitMode::Terminal if role.uses_image_command() => Ok(Vec::new()),
            InitMode::Command if command.first().is_none_or(String::is_empty) => {
                Err(Failure::Job("neither the job nor its image has a command".to_owned()))
            }
            InitMode::Terminal | InitMode::Command => Ok(command),
        }
    }

    fn working_directory(&self) -> &Path {
        let launch = self.launch;
        if let Some(stated) = &launch.role.workdir {
            return stated;
        }
        let of_image = self.image.working_dir.as_deref();
        // An image's own command expects the image's own working directory.
        let needs_that_of_image = launch.main == InitMode::Command
            && launch.role.uses_image_command()
            && of_image.is_some();
        if launch.has_workspace() && !needs_that_of_image {
            return Path::new(WORKSPACE);
        }
        of_image.unwrap_or(&self.home)
    }

    fn init_setup(&self) -> Result<Setup, Failure> {
        let launch = self.launch;
        let warning = match &launch.main {
            InitMode::Slurm { warning: Some(warning), .. } => Some(Warning {
                signal: signal_number(warning.signal)?,
                is_for_script: warning.to_shell,
            }),
            _ => None,
        };
        Ok(Setup {
            mode: match launch.main {
                InitMode::Command => Mode::Command,
                InitMode::Terminal => Mode::Terminal,
                InitMode::Slurm { .. } => Mode::Slurm,
            },
            log: text(&private_path("log")),
            log_limit: self.config.limits.log_buffer.0,
            stop_signal: signal_number(launch.signal)?,
            grace: launch.grace.0,
            limits: limits(&launch.process, &self.config.limits_not_inherited),
            stdin: match launch.process.stdin {
                None => Input::Empty,
                Some(InputKind::Terminal) => Input::Terminal,
                Some(InputKind::Stream) => Input::Stream,
            },
            workdir: text(self.working_directory()),
            checkpoint: launch.checkpoint().as_deref().map(text),
            output: launch.output.as_ref().map(|output| text(&output.path)),
            errors: launch.output.as_ref().and_then(|output| output.errors.as_deref()).map(text),
            appends: launch.output.as_ref().is_some_and(|output| output.appends),
            warning,
        })
    }

    /// Where the task's own temporary directory is mounted. If the node's /tmp is shared with the task,
    /// files there would count towards no share of the disk, and would outlast the task.
    pub fn temporary_directory(&self) -> PathBuf {
        let tmp = Path::new("/tmp");
        if self.mounts.on_node(tmp).as_deref() == Some(tmp) {
            return private_path("tmp");
        }
        tmp.to_owned()
    }

    /// remuda's own files, then the node's directories, and last the masks over hidden paths.
    fn all_mounts(&self) -> Vec<Mount> {
        let mut mounts = self.private_mounts();
        // A directory of the node takes the place of a private one with the same target.
        mounts.retain(|mount| self.mounts.binds.iter().all(|bind| bind.target != mount.target()));
        mounts.extend(self.mounts.to_mounts());
        mounts
    }

    fn private_mounts(&self) -> Vec<Mount> {
        let launch = self.launch;
        let scratch = |name| self.directory.scratch(name);
        let mut mounts = vec![
            Mount::writable(scratch("run"), RUN),
            Mount::writable(scratch("space"), private_path("scratch")),
            Mount::read_only(self.init, private_path("init")),
            Mount::writable(self.directory.log(), private_path("log")),
        ];
        if self.home == private_path("home") {
            mounts.push(Mount::writable(scratch("home"), &self.home));
        }
        mounts.push(Mount::writable(scratch("tmp"), self.temporary_directory()));
        mounts.push(Mount::read_only(scratch("passwd"), "/etc/passwd"));
        mounts.push(Mount::read_only(scratch("group"), "/etc/group"));
        if launch.has_workspace() {
            mounts.push(Mount::writable(self.directory.workspace(), WORKSPACE));
        }
        if launch.network.is_some() {
            mounts.push(Mount::read_only(scratch("hosts"), "/etc/hosts"));
        }
        if let Some(directory) = &self.shared_memory {
            mounts.push(Mount::writable(directory, "/dev/shm"));
        }
        if let InitMode::Slurm { .. } = launch.main {
            mounts.push(Mount::read_only(scratch("script"), private_path("script")));
            for path in slurm::command_paths(launch.role.image.is_some()) {
                mounts.push(Mount::read_only(self.init, path));
            }
        }
        mounts
    }
}
