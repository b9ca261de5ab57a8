//! A Slurm batch script as part of a job, and what the script sees when it runs.

mod runtime;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::runtime::{Allocation, Output};
use crate::{
    base::{
        error::UserError,
        limits,
        signal::Signal,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::spec::{RoleSpec, check_argument, within},
};

/// What a line of options begins with.
pub const DIRECTIVE_PREFIX: &str = "#SBATCH";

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
    /// These three are only for the script's variables. The role has the totals.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus_per_gpu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_cpu_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_gpu_bytes: Option<Bytes>,
    /// With Slurm's patterns. Relative ones start from the working directory.
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub append: Option<bool>,
    /// The policy maps these to a class.
    pub partitions: Vec<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub warning: Option<TimeLimitSignal>,
    /// Where the script leaves the number of nodes open.
    pub divide: Option<SlurmLayout>,
    #[schema(value_type = Option<String>)]
    pub submit_dir: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submit_host: Option<String>,
}

/// A signal ahead of the time limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeLimitSignal {
    pub signal: Signal,
    #[serde(rename = "before_s")]
    pub before: Seconds,
    /// For the script's own shell, and else for what `srun` has started.
    pub to_shell: bool,
}

/// The role has the whole job on one node. These parts of it may be divided among more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SlurmLayout {
    /// Into at most so many.
    pub parts: u32,
    pub gpus: bool,
    pub cpus: bool,
    pub memory: bool,
}

impl SlurmLayout {
    /// Every node gets as much as the one with the most parts needs.
    pub fn among(self, nodes: u32, role: &RoleSpec) -> RoleSpec {
        let own = u64::from(self.parts.div_ceil(nodes));
        let all = u64::from(self.parts.max(1));
        let part = |is_divided: bool, amount: u64, unit: u64| {
            if is_divided {
                amount.saturating_mul(own).div_ceil(all).next_multiple_of(unit)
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
    /// By its name, its first line or its directives.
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
            let start = parts.next().unwrap_or_default().to_owned();
            parts.fold(start, |all, part| {
                all + "*"
                    + &part.chars().skip_while(char::is_ascii_digit).skip(1).collect::<String>()
            })
        })
    }

    pub(crate) fn check(&self) -> Result<(), UserError> {
        if !self.script.starts_with("#!") {
            return Err(UserError::new("the script does not start with `#!`"));
        }
        self.arguments.iter().try_for_each(|argument| check_argument(argument))?;
        self.submit_host.as_deref().map(check_argument).transpose()?;
        self.stdout
            .iter()
            .chain(&self.stderr)
            .try_for_each(|pattern| runtime::check_pattern(pattern))?;
        let counts =
            [self.ntasks, self.ntasks_per_node, self.cpus_per_task, self.divide.map(|it| it.parts)];
        counts
            .into_iter()
            .flatten()
            .try_for_each(|count| within(count, 1, MAX_COUNT, "a count").map(drop))?;
        self.warning.iter().try_for_each(|it| {
            within(it.before, Seconds(0), limits::GRACE, "the time of a signal").map(drop)
        })
    }
}
