//! The request that submits a job, and the responses to it.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::ids::{JobId, NodeName, UserName},
    job::{process::ProcessSettings, spec::JobSpec},
};

/// A request to run a job.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub job: JobSpec,
    /// The shell that the job is submitted from, if any.
    pub origin: Option<Origin>,
    /// If true, the job is queued even if no known node could run it.
    #[serde(default)]
    pub wait_for_nodes: bool,
    /// The user to submit the job as. The default is the caller, and only an admin may name another
    /// user.
    pub user: Option<UserName>,
    /// If true, the job is on hold until it is released.
    #[serde(default)]
    pub hold: bool,
    /// Settings for the job's processes. The soft limits are ignored if `origin` is a machine
    /// outside the cluster. The umask and the limits of an `origin` never go to another user's job.
    #[serde(default)]
    pub process: ProcessSettings,
}

impl Submission {
    /// A submission of `job` with no origin, and with every default.
    pub fn new(job: JobSpec) -> Self {
        Self {
            job,
            origin: None,
            wait_for_nodes: false,
            user: None,
            hold: false,
            process: ProcessSettings::default(),
        }
    }
}

/// The shell that a job is submitted from. It is ignored unless `hostname` is one of the cluster's
/// machines.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    pub hostname: String,
    /// The shell's working directory.
    #[schema(value_type = Option<String>)]
    pub folder: Option<PathBuf>,
    /// The shell's environment variables, for the job to inherit.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

/// The result of submitting a job.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    pub id: JobId,
    /// Notes about effects that the submitter may not expect.
    pub notes: Vec<String>,
}

/// A job as it would be accepted, with every default filled in.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    #[serde(flatten)]
    pub job: JobSpec,
    pub user: UserName,
    /// The node whose size determined the default CPUs and memory. On another node the defaults may
    /// differ.
    pub sized_for: Option<NodeName>,
    /// The names of the variables that the job would inherit, without their values.
    pub inherited_env: Vec<String>,
    /// Notes about effects that the submitter may not expect.
    pub notes: Vec<String>,
    /// Whether the directory that the job is submitted from is also available on the nodes.
    pub shares_folder: bool,
}
