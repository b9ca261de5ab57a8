//! Submitting a job.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::ids::{JobId, NodeName, UserName},
    job::{process::ProcessSettings, spec::JobSpec},
};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub job: JobSpec,
    pub origin: Option<Origin>,
    /// Queue the job even if no known node could hold it.
    #[serde(default)]
    pub wait_for_nodes: bool,
    /// For admins: whose job it is to be.
    pub user: Option<UserName>,
    /// It waits until it is released.
    #[serde(default)]
    pub hold: bool,
    /// The soft limits count unless `origin` is a machine outside the cluster.
    #[serde(default)]
    pub process: ProcessSettings,
}

impl Submission {
    /// From no shell, and with every default.
    pub fn of(job: JobSpec) -> Self {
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

/// The shell that a job comes from. It counts only if `hostname` is a cluster machine.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    pub hostname: String,
    #[schema(value_type = Option<String>)]
    pub folder: Option<PathBuf>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    pub id: JobId,
    /// What the submitter may not expect.
    pub notes: Vec<String>,
}

/// A job as understood, with every default filled in.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    #[serde(flatten)]
    pub job: JobSpec,
    pub user: UserName,
    /// The node whose size gave the default CPUs and memory. Another node may give others.
    pub sized_for: Option<NodeName>,
    /// Names only.
    pub inherited_env: Vec<String>,
    pub notes: Vec<String>,
    /// Whether the nodes have the directory that it comes from.
    pub shares_folder: bool,
}
