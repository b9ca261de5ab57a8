//! `srun` outside a job. It submits a script that runs the one step, and follows that job.

use std::{ffi::OsString, path::Path};

use remuda_submit::sbatch::{Directive, Source};
use remuda_wire::slurm::{
    getopt::Given,
    options::{Context, Support},
};

use super::sbatch::{BAD_OPTION, Script, from_variables, read_line, words_for_refusal};
use crate::{
    failure::{Failure, Outcome},
    frontend::{Frontend, Job},
};

const COMMAND: &str = "srun";
/// The step's options and its command are the script's arguments, so no shell reads them.
const SCRIPT: &str = "#!/bin/sh\nexec srun \"$@\"\n";
/// `sbatch` has these options too, but here they are about the step.
const OF_THE_STEP: [&str; 6] = ["error", "input", "open-mode", "output", "quiet", "wait"];

const VARIABLES: &[(&str, &str)] = &[
    ("SLURM_ACCOUNT", "account"),
    ("SLURM_CLUSTERS", "clusters"),
    ("SLURM_CONSTRAINT", "constraint"),
    ("SLURM_CPUS_PER_GPU", "cpus-per-gpu"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_DEPENDENCY", "dependency"),
    ("SLURM_EXCLUSIVE", "exclusive"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SLURM_GPUS", "gpus"),
    ("SLURM_GPUS_PER_NODE", "gpus-per-node"),
    ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ("SLURM_GRES", "gres"),
    ("SLURM_JOB_NAME", "job-name"),
    ("SLURM_MEM_PER_CPU", "mem-per-cpu"),
    ("SLURM_MEM_PER_GPU", "mem-per-gpu"),
    ("SLURM_MEM_PER_NODE", "mem"),
    ("SLURM_NNODES", "nodes"),
    ("SLURM_NTASKS", "ntasks"),
    ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_PARTITION", "partition"),
    ("SLURM_QOS", "qos"),
    ("SLURM_RESERVATION", "reservation"),
    ("SLURM_TIMELIMIT", "time"),
];

fn refusal(name: &str) -> Failure {
    let advice = match name {
        "pty" => "; `remuda shell` gives a terminal",
        "jobid" => " outside a job; `remuda exec` runs a command in one",
        _ => "",
    };
    Failure::error(COMMAND, format!("remuda does not support --{name}{advice}")).code(BAD_OPTION)
}

fn job_of(frontend: &impl Frontend, words: &[OsString]) -> Outcome<Job> {
    let line = read_line(COMMAND, "[OPTION...] COMMAND [ARGUMENT...]", Context::Step, words)?;
    let Some(program) = line.operands.first() else {
        return Err(Failure::new("srun: fatal: No command given to execute."));
    };
    let name = Path::new(program).file_name().unwrap_or(program).to_string_lossy().into_owned();
    let directive = |name, value| Directive { source: Source::CommandLine, name, value };
    let mut of_job = from_variables(VARIABLES);
    // The output goes to this process. A job that started again would repeat it.
    of_job.push(directive("output", "/dev/null".to_owned()));
    of_job.push(directive("no-requeue", String::new()));
    let mut arguments = Vec::new();
    for Given { name, value } in line.options {
        let is_of_job =
            Context::Batch.support(name) == Support::Yes && !OF_THE_STEP.contains(&name);
        if ["jobid", "test-only"].contains(&name)
            || (!is_of_job && Context::Step.support(name) == Support::Refused)
        {
            return Err(refusal(name));
        } else if is_of_job {
            of_job.push(directive(name, value));
        } else if value.is_empty() {
            arguments.push(format!("--{name}").into());
        } else {
            arguments.push(format!("--{name}={value}").into());
        }
    }
    arguments.push("--".into());
    arguments.extend(line.operands);
    Script { name, text: SCRIPT.to_owned(), arguments }.into_job(frontend, COMMAND, of_job)
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let code = frontend.run(job_of(frontend, words)?).await.map_err(|error| {
        let words = words_for_refusal(&error);
        Failure::error(COMMAND, format!("Unable to allocate resources: {words}")).because(error)
    })?;
    Err(Failure::silent(code))
}
