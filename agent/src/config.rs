//! The agent's configuration file. docs/reference/configuration.md explains each key.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    path::{Path, PathBuf},
    sync::Arc,
};

use remuda_common::{
    base::{
        error::UserError,
        ids::NodeName,
        units::{Bytes, Cpus, Seconds, typed},
    },
    job::{
        directories::check_path,
        environment::{self, Environment},
        process::ResourceLimit,
    },
    node::{
        inventory::{Labels, check_labels},
        maintenance::SetLogLevel,
        score::{NodeScoring, Points},
    },
    protocol::enrollment::ProtocolVersion,
};
use serde::Deserialize;

use crate::{
    gpu::{
        FakeGpus, GpuBackend,
        fake::FakeBackend,
        nvidia::{self, Nvidia},
    },
    runtime::{
        ContainerEngine,
        docker::{Allowances, Docker},
        node_devices::NodeDevices,
    },
};

const FUSE_DEVICE: &str = "/dev/fuse";

/// The contents of `agent.toml`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The directory in which `remuda join` has left the credential.
    pub state_dir: PathBuf,
    pub docker_socket: Option<PathBuf>,
    pub nvml_library: Option<PathBuf>,
    /// The address at which tasks on other nodes reach this node's tasks.
    pub address: Option<IpAddr>,
    /// The directory of the InfiniBand devices.
    pub infiniband: Option<PathBuf>,
    /// Further device files, or directories of them, for every task here.
    #[serde(default)]
    pub devices: Vec<PathBuf>,
    /// Tasks may make user namespaces and mount FUSE in them, as Apptainer does.
    #[serde(default)]
    pub user_namespaces: bool,
    #[serde(default)]
    pub io_uring: bool,
    /// Soft limits that tasks do not take from their submitters' shells.
    #[serde(default)]
    pub limits_not_inherited: Vec<ResourceLimit>,
    /// Variables for every task here, such as `NCCL_SOCKET_IFNAME`.
    #[serde(default)]
    pub env: Environment,
    #[serde(default)]
    pub labels: Labels,
    /// Files and directories that no job may see, besides `state_dir`.
    #[serde(default)]
    pub hidden: Vec<PathBuf>,
    /// Where Prometheus scrapes the agent. Without this, the agent listens on no port.
    pub metrics: Option<SocketAddr>,
    pub check: Option<Check>,
    #[serde(default)]
    pub scripts: Scripts,
    /// Shared directories that this node is meant to lack.
    #[serde(default)]
    pub not_mounted: Vec<PathBuf>,
    /// Programs that, like display servers, withhold no GPU.
    #[serde(default)]
    pub gpu_services: Vec<String>,
    #[serde(default)]
    pub score: NodeScoring,
    #[serde(default)]
    pub limits: Limits,
    #[serde(skip)]
    pub fake_gpus: Option<FakeGpus>,
    #[serde(skip)]
    pub protocol: ProtocolVersion,
    #[serde(skip)]
    pub set_log_level: Option<SetLogLevel>,
}

/// The admin's commands for /bin/sh that run before and after each attempt.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Scripts {
    pub before: Option<String>,
    pub after: Option<String>,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub deadline: Seconds,
}

impl Default for Scripts {
    fn default() -> Self {
        Self { before: None, after: None, deadline: Seconds::minutes(5) }
    }
}

/// The admin's own test of the node.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    /// A command for /bin/sh.
    pub command: String,
    #[serde(default = "default_check_every", deserialize_with = "typed::<_, Seconds, _>")]
    pub every: Seconds,
    #[serde(default = "default_check_deadline", deserialize_with = "typed::<_, Seconds, _>")]
    pub deadline: Seconds,
}

fn default_check_every() -> Seconds {
    Seconds::minutes(1)
}

fn default_check_deadline() -> Seconds {
    Seconds(30)
}

/// The `[limits]` table: sizes, intervals and timeouts.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub subtract_outside_use: bool,
    /// The processes and threads that all tasks together may have.
    pub processes: Option<NonZeroU32>,
    /// The free space that a pull needs on the disk that holds images.
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub least_free_for_pulls: Bytes,
    #[serde(deserialize_with = "typed::<_, Cpus, _>")]
    pub reserve_cpus: Option<Cpus>,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub reserve_memory: Option<Bytes>,
    /// The space that tasks must leave free on each disk that they write to.
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub reserve_disk: Option<Bytes>,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub log_size: Bytes,
    /// How much of one attempt's log the node holds until the coordinator has stored it.
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub log_buffer: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub cache_size: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub least_free_disk: Bytes,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub heartbeat_every: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub usage_every: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub probe_deadline: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub pull_stall: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub mount_deadline: Seconds,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub clean_below: Bytes,
    /// How long the node keeps a workspace whose results the store has not taken.
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub workspace_retention: Seconds,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            subtract_outside_use: true,
            processes: None,
            least_free_for_pulls: Bytes::gib(1),
            reserve_cpus: None,
            reserve_memory: None,
            reserve_disk: None,
            log_size: Bytes::gib(8),
            log_buffer: Bytes::mib(256),
            cache_size: Bytes::gib(20),
            least_free_disk: Bytes::mib(64),
            heartbeat_every: Seconds(5),
            usage_every: Seconds(15),
            probe_deadline: Seconds(30),
            pull_stall: Seconds::minutes(5),
            mount_deadline: Seconds(30),
            clean_below: Bytes::gib(10),
            workspace_retention: Seconds::days(30),
        }
    }
}

impl Config {
    /// A configuration with every default.
    pub fn new(state_dir: PathBuf) -> Self {
        Self {
            state_dir,
            docker_socket: None,
            nvml_library: None,
            address: None,
            infiniband: None,
            devices: Vec::new(),
            user_namespaces: false,
            io_uring: false,
            limits_not_inherited: Vec::new(),
            env: Environment::new(),
            labels: Labels::new(),
            hidden: Vec::new(),
            metrics: None,
            check: None,
            scripts: Scripts::default(),
            not_mounted: Vec::new(),
            gpu_services: Vec::new(),
            score: NodeScoring::default(),
            limits: Limits::default(),
            fake_gpus: None,
            protocol: ProtocolVersion::CURRENT,
            set_log_level: None,
        }
    }

    /// The node's container engine. Another engine would be chosen here.
    pub(crate) fn container_engine(&self) -> Result<Arc<dyn ContainerEngine>, UserError> {
        let allowances =
            Allowances { user_namespaces: self.user_namespaces, io_uring: self.io_uring };
        Ok(Arc::new(Docker::new(self.docker_socket()?, allowances)))
    }

    pub(crate) fn gpu_backend(&self, node: &NodeName) -> Arc<dyn GpuBackend> {
        match &self.fake_gpus {
            Some(gpus) => Arc::new(FakeBackend { node: node.clone(), gpus: gpus.clone() }),
            None => self.real_gpu_backend(),
        }
    }

    /// The backend for the machine's real GPUs. Another vendor would be chosen here.
    pub(crate) fn real_gpu_backend(&self) -> Arc<dyn GpuBackend> {
        Arc::new(Nvidia::new(nvidia::Settings {
            nvml_library: self.nvml_library.clone(),
            nvml_timeout: self.limits.probe_deadline,
            toolkit_poll_interval: self.limits.heartbeat_every,
        }))
    }

    /// The devices that the admin has asked for, whether or not the node has them.
    pub(crate) fn node_devices(&self) -> NodeDevices {
        let mut extra = self.devices.clone();
        if self.user_namespaces {
            extra.push(FUSE_DEVICE.into());
        }
        NodeDevices { infiniband: self.infiniband.clone(), extra }
    }

    /// Everything that no job may see, given the real path of the state directory.
    pub(crate) fn hidden_with(&self, state_dir: &Path) -> Vec<PathBuf> {
        let mut hidden = self.hidden.clone();
        hidden.push(state_dir.to_owned());
        hidden
    }

    fn check_devices(&self) -> Result<(), UserError> {
        for device in &self.devices {
            check_path(device).map_err(|error| error.at("devices"))?;
            if !device.parent().is_some_and(|directory| directory.starts_with("/dev")) {
                return Err(UserError::new(format!(
                    "devices: {} is not inside /dev",
                    device.display()
                )));
            }
        }
        Ok(())
    }

    /// Checks the values that parsing alone does not.
    pub fn check(&self) -> Result<(), UserError> {
        self.check_devices()?;
        check_labels(&self.labels)?;
        for (name, value) in &self.env {
            environment::check_stated(name, value)?;
        }
        let limits = self.limits;
        let of_check = self
            .check
            .iter()
            .flat_map(|check| [("check.every", check.every), ("check.deadline", check.deadline)]);
        let of_limits = [
            ("limits.heartbeat_every", limits.heartbeat_every),
            ("limits.usage_every", limits.usage_every),
            ("limits.probe_deadline", limits.probe_deadline),
            ("limits.pull_stall", limits.pull_stall),
            ("limits.mount_deadline", limits.mount_deadline),
            ("scripts.deadline", self.scripts.deadline),
        ];
        for (key, duration) in of_check.chain(of_limits) {
            if !(Seconds(1)..=Seconds::days(1)).contains(&duration) {
                return Err(UserError::new(format!("{key} must be from 1s to 1d")));
            }
        }
        if !(Points::MIN..=Points::MAX).contains(&self.score.initial) {
            return Err(UserError::new("score.initial must be from -10 to 10"));
        }
        if self
            .score
            .throttle
            .is_some_and(|throttle| !(Points(0)..=Points::MAX_THROTTLE).contains(&throttle))
        {
            return Err(UserError::new("score.throttle must be from 0 to 1000"));
        }
        if limits.log_size < Bytes::kib(8) {
            return Err(UserError::new("limits.log_size must be at least 8K"));
        }
        if limits.log_buffer < Bytes::mib(1) {
            return Err(UserError::new("limits.log_buffer must be at least 1M"));
        }
        Ok(())
    }

    /// Docker's socket, from this file, or `DOCKER_HOST`, or else the usual place.
    pub fn docker_socket(&self) -> Result<PathBuf, UserError> {
        match (&self.docker_socket, std::env::var("DOCKER_HOST").unwrap_or_default().as_str()) {
            (Some(socket), _) => Ok(socket.clone()),
            (None, "") => Ok("/var/run/docker.sock".into()),
            (None, host) => host.strip_prefix("unix://").map(PathBuf::from).ok_or_else(|| {
                UserError::new(format!("DOCKER_HOST is {host}, which is not a local socket"))
                    .hint("remuda needs this machine's own Docker; unset DOCKER_HOST")
            }),
        }
    }
}
