//! A Slurm batch script as part of a job, and what the script sees when it runs.

mod id;
mod runtime;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    id::SlurmId,
    runtime::{ClassNames, Output, OutputNames, ScriptContext},
};
use crate::{
    base::{
        error::{UserError, excerpt},
        limits,
        signal::Signal,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::spec::{RoleSpec, check_argument, within},
};

/// What a line of options begins with.
pub const DIRECTIVE_PREFIX: &str = "#SBATCH";

/// The name by which Slurm's commands and variables know the cluster.
pub const CLUSTER_NAME: &str = "remuda";

pub const MAX_COMMENT_CHARACTERS: usize = 1024;

/// The largest number of tasks, CPUs or GPUs that a script may state.
pub const MAX_COUNT: u32 = 1 << 20;

/// A script that runs once, on the first node, and reaches the others with `srun`.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Batch {
    pub script: String,
    pub arguments: Vec<String>,
    /// What Slurm calls tasks: the processes that `srun` starts.
    pub ntasks: Option<u32>,
    pub ntasks_per_node: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub gpus_per_task: Option<u32>,
    /// Kept only for the script's variables, like the two sizes below. The role has the totals.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus_per_gpu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_cpu_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_gpu_bytes: Option<Bytes>,
    /// The file for standard output, with Slurm's patterns. A relative path starts from the working directory.
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub append: Option<bool>,
    /// The partitions that the script names. The policy maps these, the account and the QOS to a class.
    pub partitions: Vec<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub warning: Option<TimeLimitSignal>,
    /// Set if the script leaves the number of nodes open, so that admission may choose it.
    pub divide: Option<SlurmLayout>,
    #[schema(value_type = Option<String>)]
    pub submit_dir: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submit_host: Option<String>,
    /// The job does not start before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin: Option<Timestamp>,
    /// The user's own note on the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
}

/// A signal ahead of the time limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeLimitSignal {
    pub signal: Signal,
    #[serde(rename = "before_s")]
    pub before: Seconds,
    /// Whether the signal goes to the script's own shell. Otherwise it goes to what `srun` has started.
    pub to_shell: bool,
}

/// Which resources of a script may be divided among more nodes. The role holds the whole job on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SlurmLayout {
    /// The largest number of nodes that the job can be divided among.
    pub parts: u32,
    pub gpus: bool,
    pub cpus: bool,
    pub memory: bool,
}

impl SlurmLayout {
    /// The role for `nodes` nodes. Every node gets as much as the one with the most parts needs.
    pub fn among(self, nodes: u32, role: &RoleSpec) -> RoleSpec {
        let parts_per_node = u64::from(self.parts.div_ceil(nodes));
        let all_parts = u64::from(self.parts.max(1));
        let part = |is_divided: bool, amount: u64, unit: u64| {
            if is_divided {
                amount.saturating_mul(parts_per_node).div_ceil(all_parts).next_multiple_of(unit)
            } else {
                amount
            }
        };
        RoleSpec {
            replicas: nodes,
            gpus: Gpus(part(self.gpus, role.gpus.0, 1000)),
            cpus: role.cpus.map(|cpus| Cpus(part(self.cpus, cpus.0, 1000))),
            memory: role.memory.map(|memory| Bytes(part(self.memory, memory.0, 1))),
            ..role.clone()
        }
    }
}

impl Batch {
    /// Whether a file is a script and no job file, judging by its name, its first line or its directives.
    pub fn is_script(name: &str, text: &str) -> bool {
        let is_named = |ends: &[&str]| ends.iter().any(|end| name.to_lowercase().ends_with(end));
        !is_named(&[".yaml", ".yml", ".json"])
            && (is_named(&[".sbatch", ".slurm", ".sh"])
                || text.trim_start().starts_with("#!")
                || text.lines().any(|line| line.starts_with(DIRECTIVE_PREFIX)))
    }

    /// The files that its output goes to, with `*` for each of Slurm's patterns.
    pub fn output_patterns(&self) -> impl Iterator<Item = String> {
        let patterns = [self.stdout.as_deref().unwrap_or("slurm-%j.out")]
            .into_iter()
            .chain(self.stderr.as_deref());
        patterns.map(|pattern| {
            let mut parts = pattern.split('%');
            let mut glob = parts.next().unwrap_or_default().to_owned();
            for part in parts {
                // After `%` come an optional width and one letter.
                let literal = part.chars().skip_while(char::is_ascii_digit).skip(1);
                glob.push('*');
                glob.extend(literal);
            }
            glob
        })
    }

    pub(crate) fn check(&self) -> Result<(), UserError> {
        if !self.script.starts_with("#!") {
            return Err(UserError::new("the script does not start with `#!`"));
        }
        for argument in self.arguments.iter().chain(&self.submit_host) {
            check_argument(argument)?;
        }
        if let Some(comment) = &self.comment
            && excerpt(comment, MAX_COMMENT_CHARACTERS) != *comment
        {
            return Err(UserError::new(format!(
                "a comment is one line of at most {MAX_COMMENT_CHARACTERS} characters"
            )));
        }
        for pattern in self.stdout.iter().chain(&self.stderr) {
            runtime::check_pattern(pattern)?;
        }
        let parts = self.divide.map(|layout| layout.parts);
        for count in
            [self.ntasks, self.ntasks_per_node, self.cpus_per_task, parts].into_iter().flatten()
        {
            within(count, 1, MAX_COUNT, "a count")?;
        }
        if let Some(warning) = self.warning {
            within(warning.before, Seconds(0), limits::GRACE, "the time of a signal")?;
        }
        Ok(())
    }
}
