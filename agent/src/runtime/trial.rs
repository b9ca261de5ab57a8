//! Trials: short containers of remuda's own, which show what a node can do.

use std::{path::PathBuf, sync::Arc};

use remuda_common::{
    base::units::{Bytes, Seconds},
    job::environment::Environment,
};
use remuda_wire::setup::CHECK;

use super::{ContainerEngine, ContainerName, Devices, Mount, private_path};
use crate::failure::Failure;

const KNOWN_GOOD_TIMEOUT: Seconds = Seconds(60);
const KNOWN_GOOD_MEMORY: Bytes = Bytes::mib(64);

/// A container that runs in the node image as the user `nobody`, confined as a job is.
pub struct Trial {
    pub command: Vec<String>,
    pub env: Environment,
    pub mounts: Vec<Mount>,
    pub devices: Devices,
    pub memory_limit: Option<Bytes>,
    pub network: TrialNetwork,
    pub extra_group: Option<u32>,
    pub timeout: Seconds,
}

/// The network that a trial runs in.
pub enum TrialNetwork {
    None,
    Private,
    /// The network of another container, or else an empty one. The trial runs as root, whose only
    /// capability is to configure that network.
    ToConfigure {
        of: Option<ContainerName>,
    },
}

/// How a trial has ended.
pub struct TrialResult {
    pub code: i64,
    /// The last lines that the container printed.
    pub output: String,
}

impl TrialResult {
    /// Describes this result as a failure of the node.
    pub fn to_failure(&self) -> Failure {
        Failure::Node(format!("it exited with {}: {}", self.code, self.output))
    }
}

/// A container that runs only remuda's init. If it fails, the node is at fault and no job is.
#[derive(Clone)]
pub struct KnownGoodContainer {
    pub engine: Arc<dyn ContainerEngine>,
    pub init: PathBuf,
}

impl KnownGoodContainer {
    pub async fn run(&self, devices: Devices, env: Environment) -> Result<(), Failure> {
        let trial = Trial {
            command: vec![private_path("init").display().to_string(), CHECK.to_owned()],
            env,
            mounts: vec![Mount::read_only(&self.init, private_path("init"))],
            devices,
            memory_limit: Some(KNOWN_GOOD_MEMORY),
            network: TrialNetwork::Private,
            extra_group: None,
            timeout: KNOWN_GOOD_TIMEOUT,
        };
        let result = self.engine.run_trial(trial).await?;
        if result.code == 0 { Ok(()) } else { Err(result.to_failure()) }
    }
}
