//! What a running script sees: Slurm's variables, and the names of its output files.

use std::path::{Path, PathBuf};

use remuda_wire::slurm::{expand_file_pattern, run_lengths};
use serde::{Deserialize, Serialize};

use super::{Batch, CLUSTER_NAME, SlurmId};
use crate::{
    base::{
        error::UserError,
        ids::UserName,
        units::{Bytes, Cpus},
    },
    job::{
        directories,
        environment::Environment,
        network::{Gang, Purpose},
        spec::Identity,
    },
};

/// What Slurm puts in place of `%a` in a job that is no array.
const NO_INDEX: u64 = 4_294_967_294;

/// What a job's class is called in Slurm's three terms.
pub struct ClassNames {
    pub partition: String,
    pub account: String,
    pub qos: String,
}

/// One node's part in a running script.
pub struct ScriptContext<'a> {
    pub gang: &'a Gang<'a>,
    pub batch: &'a Batch,
    pub user: &'a Identity,
    pub class: ClassNames,
    pub array_index: Option<u32>,
    /// The attempt's number, counting from 1.
    pub attempt: u32,
    pub cpus: Cpus,
    pub memory: Bytes,
}

pub(super) fn check_pattern(pattern: &str) -> Result<(), UserError> {
    if pattern.is_empty() || pattern.ends_with('/') {
        return Err(UserError::new("--output and --error name a file, not a directory"));
    }
    directories::check_path(&Path::new("/").join(pattern.replace("..", "_")))
}

/// What the names of a script's output files are made of.
pub struct OutputNames<'a> {
    pub id: SlurmId,
    pub name: &'a str,
    pub user: &'a UserName,
    /// The node on which the script runs.
    pub node: &'a str,
}

impl OutputNames<'_> {
    fn file(&self, pattern: &str) -> PathBuf {
        let path = expand_file_pattern(pattern, |placeholder| match placeholder.letter {
            Some('j' | 'J') => placeholder.pad(self.id.number()),
            Some('A') => placeholder.pad(self.id.job),
            Some('a') => placeholder.pad(self.id.task.map_or(NO_INDEX, u64::from)),
            Some('n' | 't') => placeholder.pad(0),
            Some('s') => "batch".to_owned(),
            Some('N') => self.node.to_owned(),
            Some('u') => self.user.to_string(),
            // A name must not lead to another directory.
            Some('x') => self.name.replace('/', "_").replace("..", "__"),
            Some('%') => "%".to_owned(),
            _ => placeholder.text.to_owned(),
        });
        path.into()
    }

    /// The file for standard output, given the pattern of `--output`.
    pub fn stdout(&self, pattern: Option<&str>) -> PathBuf {
        let usual = if self.id.task.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        self.file(pattern.unwrap_or(usual))
    }
}

impl ScriptContext<'_> {
    fn id(&self) -> SlurmId {
        SlurmId { job: self.gang.job, task: self.array_index }
    }

    pub fn output(&self) -> Output {
        let names = OutputNames {
            id: self.id(),
            name: &self.gang.spec.name,
            user: &self.user.name,
            node: self.gang.own.node.as_str(),
        };
        let path = names.stdout(self.batch.stdout.as_deref());
        let errors = self.batch.stderr.as_deref().map(|pattern| names.file(pattern));
        Output {
            errors: errors.filter(|errors| *errors != path),
            path,
            appends: self.batch.append.unwrap_or(self.attempt > 1),
        }
    }

    pub fn environment(&self) -> Environment {
        let Self { gang, batch, .. } = self;
        let nodes = gang.peers.len() as u64;
        let gpus = gang.own.gpus;
        let cpus = self.cpus.0.div_ceil(1000);
        let names = gang.peers.iter().map(|peer| peer.node.as_str()).collect::<Vec<_>>().join(",");
        let steps: Vec<_> = gang.peers.iter().map(|peer| peer.socket(Purpose::Steps)).collect();
        let tasks = batch
            .ntasks
            .map(u64::from)
            .or(batch.ntasks_per_node.map(|each| u64::from(each) * nodes));
        let tasks_on = |node| tasks.map_or(1, |all| all / nodes + u64::from(node < all % nodes));
        let text = |value: &dyn ToString| Some(value.to_string());
        let of_gpus = |value: String| (gpus > 0).then_some(value);
        let devices = (0..gpus).map(|device| device.to_string()).collect::<Vec<_>>().join(",");
        let mebibytes = |size: Bytes| (size.0 >> 20).to_string();
        let array = gang.spec.array.as_ref();
        let variables: [(&[&str], Option<String>); 41] = [
            (&["SLURM_JOB_ID", "SLURM_JOBID"], Some(self.id().number())),
            (&["SLURM_JOB_NAME"], text(&gang.spec.name)),
            (&["SLURM_JOB_USER"], text(&self.user.name)),
            (&["SLURM_JOB_UID"], text(&self.user.uid)),
            (&["SLURM_JOB_GID"], text(&self.user.gid)),
            (&["SLURM_JOB_RESERVATION"], gang.spec.booking.map(|booking| booking.to_string())),
            (&["SLURM_TMPDIR"], Some(format!("{}/scratch", directories::PRIVATE))),
            (&["SLURM_CLUSTER_NAME"], text(&CLUSTER_NAME)),
            (&["SLURM_JOB_PARTITION"], text(&self.class.partition)),
            (&["SLURM_JOB_ACCOUNT"], text(&self.class.account)),
            (&["SLURM_JOB_QOS"], text(&self.class.qos)),
            (
                &["SLURM_SUBMIT_DIR"],
                batch.submit_dir.as_ref().map(|directory| directory.display().to_string()),
            ),
            (&["SLURM_JOB_NODELIST", "SLURM_NODELIST"], Some(names)),
            (&["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], text(&nodes)),
            (
                &["SLURM_NODEID"],
                text(&gang.peers.iter().position(|peer| peer == gang.own).unwrap_or(0)),
            ),
            (&["SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"], text(&0)),
            (&["SLURM_NTASKS", "SLURM_NPROCS"], tasks.map(|tasks| tasks.to_string())),
            (&["SLURM_NTASKS_PER_NODE"], batch.ntasks_per_node.map(|each| each.to_string())),
            (&["SLURM_TASKS_PER_NODE"], Some(run_lengths((0..nodes).map(tasks_on)))),
            (&["SLURM_CPUS_PER_TASK"], batch.cpus_per_task.map(|each| each.to_string())),
            (&["SLURM_CPUS_ON_NODE"], text(&cpus)),
            (&["SLURM_JOB_CPUS_PER_NODE"], Some(run_lengths((0..nodes).map(|_| cpus)))),
            (&["SLURM_MEM_PER_NODE"], Some(mebibytes(self.memory))),
            (&["SLURM_MEM_PER_CPU"], batch.memory_per_cpu_bytes.map(mebibytes)),
            (&["SLURM_MEM_PER_GPU"], batch.memory_per_gpu_bytes.map(mebibytes)),
            (&["SLURM_CPUS_PER_GPU"], batch.cpus_per_gpu.map(|each| each.to_string())),
            (&["SLURM_SUBMIT_HOST"], batch.submit_host.clone()),
            (&["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"], of_gpus(gpus.to_string())),
            (
                &["SLURM_GPUS"],
                of_gpus(gang.peers.iter().map(|peer| peer.gpus).sum::<usize>().to_string()),
            ),
            (&["SLURM_GPUS_PER_TASK"], batch.gpus_per_task.map(|each| each.to_string())),
            (&["SLURM_JOB_GPUS"], of_gpus(devices.clone())),
            (&["SLURM_RESTART_COUNT"], (self.attempt > 1).then(|| (self.attempt - 1).to_string())),
            (&["SLURM_ARRAY_JOB_ID"], array.map(|_| gang.job.to_string())),
            (&["SLURM_ARRAY_TASK_ID"], self.array_index.map(|index| index.to_string())),
            (&["SLURM_ARRAY_TASK_COUNT"], array.map(|array| array.count().to_string())),
            (&["SLURM_ARRAY_TASK_MIN"], array.map(|array| array.bounds().0.to_string())),
            (&["SLURM_ARRAY_TASK_MAX"], array.map(|array| array.bounds().1.to_string())),
            (
                &["SLURM_ARRAY_TASK_STEP"],
                array.map(|array| {
                    array.nth(1).map_or(1, |second| second - array.bounds().0).to_string()
                }),
            ),
            (&["SLURMD_NODENAME"], text(&gang.own.node)),
            (&["CUDA_VISIBLE_DEVICES"], of_gpus(devices)),
            (&["REMUDA_STEP_PEERS"], Some(steps.join(","))),
        ];
        let mut environment = Environment::new();
        for (names, value) in variables {
            let Some(value) = value else { continue };
            for name in names {
                environment.insert((*name).to_owned(), value.clone());
            }
        }
        environment
    }
}

/// Files that get the log too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// The file for standard output. A relative path starts from the working directory.
    pub path: PathBuf,
    /// The file for standard error, if that has a file of its own.
    pub errors: Option<PathBuf>,
    pub appends: bool,
}
