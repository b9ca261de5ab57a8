//! The options of `srun`.

use std::{ffi::OsString, path::Path};

use remuda_wire::slurm::{
    self,
    getopt::{self, Given, Operands},
    options::{Context, Support},
};

use super::environment::host_names;

/// The limit on any number in an option, such as the number of tasks.
const MAX_NUMBER: usize = 65_536;
const IN_THE_JOBS_CONTAINER: &str = "a step runs in the job's container; give this under #SBATCH";

/// The GPUs that a step asks for.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Gpus {
    /// All of the job's GPUs on the node, shared with other steps.
    #[default]
    All,
    PerTask(usize),
    PerNode(usize),
    Total(usize),
}

/// A parsed command line of `srun`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub nodes: Option<usize>,
    pub tasks: Option<usize>,
    pub tasks_per_node: Option<usize>,
    pub cpus_per_task: Option<usize>,
    pub gpus: Option<Gpus>,
    pub hosts: Vec<String>,
    pub exclude: Vec<String>,
    pub first_node: usize,
    pub is_cyclic: bool,
    /// The step neither waits for other steps nor makes them wait.
    pub overlaps: bool,
    pub labels: bool,
    pub kills_on_bad_exit: bool,
    /// The seconds that the other tasks may still run after the first task has ended.
    pub wait: Option<u64>,
    pub export: Option<String>,
    pub directory: Option<String>,
    pub output: Option<String>,
    pub errors: Option<String>,
    pub appends: bool,
    pub is_quiet: bool,
    pub has_no_input: bool,
    pub has_no_pmi: bool,
    pub warnings: Vec<String>,
    /// What to print in place of running a step.
    pub answer: Option<String>,
    pub command: Vec<OsString>,
}

impl Options {
    pub fn read(arguments: &[OsString]) -> Result<Self, String> {
        let line = getopt::split(&Context::Step.syntax(), arguments, Operands::EndTheOptions)
            .map_err(|error| match error {
                getopt::Error::UnknownLong(name) if name.starts_with("container-") => {
                    format!("--{name}: {IN_THE_JOBS_CONTAINER}")
                }
                error => error.to_string(),
            })?;
        let mut options = Self { command: line.operands, ..Self::default() };
        for Given { name, value } in line.options {
            options.apply(name, &value).map_err(|error| format!("--{name}: {error}"))?;
        }
        if options.command.is_empty() && options.answer.is_none() {
            return Err("there is no command to run".to_owned());
        }
        Ok(options)
    }

    fn apply(&mut self, name: &str, value: &str) -> Result<(), String> {
        let number = |text: &str, min: usize| {
            let number = text.parse().ok().filter(|number| (min..=MAX_NUMBER).contains(number));
            number.ok_or_else(|| format!("`{value}` is not a number from {min} to {MAX_NUMBER}"))
        };
        let file = || Some(if value == "none" { "/dev/null" } else { value }.to_owned());
        let gpus = || number(value.rsplit(':').next().unwrap_or(value), 0);
        match name {
            "nodes" => self.nodes = Some(number(value.split('-').next().unwrap_or(value), 1)?),
            "ntasks" => self.tasks = Some(number(value, 1)?),
            "ntasks-per-node" | "tasks-per-node" => self.tasks_per_node = Some(number(value, 1)?),
            "cpus-per-task" => self.cpus_per_task = Some(number(value, 1)?),
            "gpus-per-task" => self.gpus = Some(Gpus::PerTask(gpus()?)),
            // After --gpus-per-task, these options only repeat the total.
            "gpus" | "gpus-per-node" | "gres" if matches!(self.gpus, Some(Gpus::PerTask(_))) => {}
            "gpus" => self.gpus = Some(Gpus::Total(gpus()?)),
            "gpus-per-node" => self.gpus = Some(Gpus::PerNode(gpus()?)),
            "gres" if value.eq_ignore_ascii_case("none") => self.gpus = Some(Gpus::PerNode(0)),
            "gres" if value.split(':').next() == Some("gpu") => {
                let count = match gpus() {
                    // `gpu` and `gpu:MODEL` have no count, and ask for one GPU.
                    Err(_) if value.split(':').count() < 3 => 1,
                    count => count?,
                };
                self.gpus = Some(Gpus::PerNode(count));
            }
            "nodelist" => self.hosts = host_names(value)?,
            "exclude" => self.exclude = host_names(value)?,
            "relative" => self.first_node = number(value, 0)?,
            "distribution" if value.starts_with("block") || value.starts_with("cyclic") => {
                self.is_cyclic = value.starts_with('c')
            }
            "distribution" => self.warnings.push(format!("--{name}={value} changes nothing here")),
            "overlap" | "overcommit" => self.overlaps = true,
            "label" => self.labels = true,
            "kill-on-bad-exit" => self.kills_on_bad_exit = value != "0",
            "wait" => self.wait = Some(number(value, 0)? as u64).filter(|seconds| *seconds > 0),
            "export" => self.export = Some(value.to_owned()),
            "chdir" if !Path::new(value).is_dir() => {
                return Err(format!("{value} is not a directory"));
            }
            "chdir" => self.directory = Some(value.to_owned()),
            "output" => self.output = file(),
            "error" => self.errors = file(),
            "open-mode" => self.appends = value.eq_ignore_ascii_case("append"),
            "quiet" => self.is_quiet = true,
            // These options ask for what every step does anyway.
            "exact" | "exclusive" | "whole" | "unbuffered" | "jobid" => {}
            "input" if ["none", "/dev/null"].contains(&value) => self.has_no_input = true,
            "input" if value == "all" => self.has_no_input = false,
            "cpu-bind" | "cpu_bind" | "gpu-bind" if value.eq_ignore_ascii_case("none") => {}
            "mpi" if value.eq_ignore_ascii_case("none") => self.has_no_pmi = true,
            "mpi" => self.warnings.push(format!(
                "a step has only PMI-1, which MPICH uses, and no {value}; start Open MPI with mpirun"
            )),
            "version" => self.answer = Some(slurm::version_line()),
            "help" | "usage" => {
                self.answer = Some(Context::Step.help("srun [OPTION...] COMMAND [ARGUMENT...]"))
            }
            _ if Context::Step.support(name) == Support::Hint => {
                self.warnings.push(format!("--{name} changes nothing here"))
            }
            _ if name.starts_with("container-") => return Err(IN_THE_JOBS_CONTAINER.to_owned()),
            "gres" | "input" => {
                return Err(format!("remuda does not support it with `{value}`"));
            }
            _ => return Err("remuda does not support it".to_owned()),
        }
        Ok(())
    }
}
