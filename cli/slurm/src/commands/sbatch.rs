//! `sbatch`: submits a batch script.

use std::{env, ffi::OsString, path::Path};

use remuda_client::Error;
use remuda_common::{
    api::slurm::{JobQuery, SlurmState},
    base::{error::ErrorCode, ids::JobId},
    job::{slurm::CLUSTER_NAME, state::JobState},
};
use remuda_submit::{
    sbatch::{self, Directive, Source},
    text,
};
use remuda_wire::slurm::{
    getopt::{self, CommandLine, Given, Operands, Takes},
    options::Context,
    version_line,
};

use crate::{
    failure::{Failure, NO_CONTROLLER, Outcome, print, to_stderr},
    frontend::{Frontend, Job},
    jobs::{self, Named},
    options::{bad_syntax, means_off},
};

const COMMAND: &str = "sbatch";
/// The exit code of `sbatch` and `srun` for a bad option.
pub(super) const BAD_OPTION: u8 = 255;

/// The variables that set options. They override a script's directives.
const VARIABLES: &[(&str, &str)] = &[
    ("SBATCH_ACCOUNT", "account"),
    ("SBATCH_ARRAY_INX", "array"),
    ("SBATCH_CLUSTERS", "clusters"),
    ("SLURM_CLUSTERS", "clusters"),
    ("SBATCH_CONSTRAINT", "constraint"),
    ("SBATCH_CONTAINER", "container"),
    ("SBATCH_CPUS_PER_GPU", "cpus-per-gpu"),
    ("SBATCH_ERROR", "error"),
    ("SBATCH_EXCLUSIVE", "exclusive"),
    ("SBATCH_EXPORT", "export"),
    ("SBATCH_GPUS", "gpus"),
    ("SBATCH_GPUS_PER_NODE", "gpus-per-node"),
    ("SBATCH_GPUS_PER_TASK", "gpus-per-task"),
    ("SBATCH_GRES", "gres"),
    ("SBATCH_INPUT", "input"),
    ("SBATCH_JOB_NAME", "job-name"),
    ("SBATCH_MEM_PER_CPU", "mem-per-cpu"),
    ("SBATCH_MEM_PER_GPU", "mem-per-gpu"),
    ("SBATCH_MEM_PER_NODE", "mem"),
    ("SBATCH_NO_KILL", "no-kill"),
    ("SBATCH_NO_REQUEUE", "no-requeue"),
    ("SBATCH_OPEN_MODE", "open-mode"),
    ("SBATCH_OUTPUT", "output"),
    ("SBATCH_OVERCOMMIT", "overcommit"),
    ("SBATCH_PARTITION", "partition"),
    ("SBATCH_QOS", "qos"),
    ("SBATCH_REQUEUE", "requeue"),
    ("SBATCH_RESERVATION", "reservation"),
    ("SBATCH_SIGNAL", "signal"),
    ("SBATCH_TIMELIMIT", "time"),
    ("SBATCH_WAIT", "wait"),
];

/// The options that these variables set.
pub(super) fn from_variables(variables: &[(&'static str, &'static str)]) -> Vec<Directive> {
    let syntax = Context::Batch.syntax();
    let mut directives = Vec::new();
    for &(variable, name) in variables {
        let Ok(mut value) = env::var(variable) else { continue };
        let is_switch =
            syntax.iter().any(|option| option.long == name && option.takes != Takes::Value);
        if is_switch {
            if means_off(&value) {
                continue;
            }
            value.clear();
        }
        directives.push(Directive { source: Source::Variable(variable), name, value });
    }
    directives
}

/// Splits the command line of `sbatch` or `srun`. For `--help` or `--version`, it prints the answer and
/// ends the command.
pub(super) fn read_line(
    command: &str,
    usage: &str,
    context: Context,
    words: &[OsString],
) -> Outcome<CommandLine> {
    let line = getopt::split(&context.syntax(), words, Operands::EndTheOptions)
        .map_err(|error| bad_syntax(command, &error).code(BAD_OPTION))?;
    for option in &line.options {
        match option.name {
            "help" | "usage" => print(context.help(&format!("{command} {usage}")))?,
            "version" => print(version_line())?,
            _ => continue,
        }
        return Err(Failure::silent(0));
    }
    Ok(line)
}

/// A script, with the name that its job gets by default.
pub(super) struct Script {
    pub name: String,
    pub text: String,
    pub arguments: Vec<OsString>,
}

impl Script {
    /// Reads the script into a job, and prints the warnings unless `--quiet` is given.
    pub fn into_job(
        self,
        frontend: &impl Frontend,
        command: &str,
        overrides: Vec<Directive>,
    ) -> Outcome<Job> {
        let mut builder = frontend.new_job().map_err(|error| Failure::error(command, error))?;
        let mut options = sbatch::read_with(&self.name, &self.text, overrides, &mut builder)
            .map_err(|error| Failure::error(command, error).code(BAD_OPTION))?;
        let arguments: Result<_, _> =
            self.arguments.into_iter().map(OsString::into_string).collect();
        builder.set_command(
            arguments.map_err(|word| {
                Failure::error(command, format!("{} is not UTF-8", word.display()))
            })?,
        );
        let is_quiet = options.for_sbatch.iter().any(|directive| directive.name == "quiet");
        for warning in options.warnings.drain(..).filter(|_| !is_quiet) {
            to_stderr(format_args!("{command}: warning: {warning}"));
        }
        Ok(Job { builder, options })
    }
}

fn read_script(
    frontend: &impl Frontend,
    wrapped: Option<String>,
    operands: Vec<OsString>,
) -> Outcome<Script> {
    let error = |message: &str| Failure::error(COMMAND, message);
    if let Some(commands) = wrapped {
        if !operands.is_empty() {
            return Err(error("Script arguments not permitted with --wrap option"));
        }
        // The `:` ends the directives, so that nothing in the commands is taken for one.
        return Ok(Script {
            name: "wrap".to_owned(),
            text: format!("#!/bin/sh\n:\n{commands}\n"),
            arguments: Vec::new(),
        });
    }
    let mut operands = operands.into_iter();
    let file = operands.next();
    let file = file.as_deref().map(Path::new);
    let bytes = frontend.read_script(file).map_err(|cause| {
        error(&format!("Unable to open file {}", file.unwrap_or(Path::new("-")).display()))
            .because(cause)
    })?;
    let text = text::decode(&bytes).map_err(|cause| Failure::error(COMMAND, cause))?;
    if text.trim().is_empty() {
        return Err(error("Batch script is empty!"));
    }
    if !text.trim_start().starts_with("#!") {
        return Err(error(
            "This does not look like a batch script.\nIts first line must name an interpreter, as `#!/bin/sh` does.",
        ));
    }
    let name = file.and_then(Path::file_name).map_or(COMMAND.into(), |name| name.to_string_lossy());
    Ok(Script { name: name.into_owned(), text: text.into_owned(), arguments: operands.collect() })
}

/// Slurm's words for why a job was not accepted.
pub(super) fn words_for_refusal(error: &anyhow::Error) -> &'static str {
    let Some(error) = error.downcast_ref::<Error>() else { return "Invalid job specification" };
    match (error, error.code()) {
        (Error::Unauthenticated(_), _) | (Error::Refused(_), Some(ErrorCode::Forbidden)) => {
            "Access/permission denied"
        }
        (Error::Refused(_), Some(ErrorCode::NeverFits)) => {
            "Requested node configuration is not available"
        }
        (Error::Refused(_), Some(ErrorCode::ClassForbids | ErrorCode::QueueFull)) => {
            "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
        }
        (Error::Refused(_), Some(ErrorCode::RateLimited)) => "Resource temporarily unavailable",
        (Error::Refused(_), _) => "Invalid job specification",
        _ => NO_CONTROLLER,
    }
}

fn submission_failed(error: anyhow::Error) -> Failure {
    let words = words_for_refusal(&error);
    Failure::error(COMMAND, format!("Batch job submission failed: {words}")).because(error)
}

/// Waits for a job, and gives the script's exit code, or 1 if the job has ended in any other way. For
/// an array, that is the highest of its tasks' codes.
async fn wait(frontend: &impl Frontend, job: JobId) -> Outcome<u8> {
    let prefix = "sbatch: error: ";
    let client = jobs::connect(frontend, prefix)?;
    let ended =
        frontend.wait(&client, job).await.map_err(|error| Failure::of_query(prefix, error))?;
    if ended.state == JobState::Succeeded {
        return Ok(0);
    }
    let query = JobQuery { ended_since: Some(ended.submitted_at), ..JobQuery::default() };
    let mut named = Named { jobs: [(job, None)].into() };
    let entries = jobs::load(&client, query, &mut named, prefix).await?;
    let failed = entries.iter().filter(|entry| entry.row.state == SlurmState::Failed);
    let codes = failed.filter_map(|entry| u8::try_from(entry.row.end.as_ref()?.code).ok());
    Ok(codes.fold(1, u8::max))
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let line = read_line(COMMAND, "[OPTION...] [SCRIPT [ARGUMENT...]]", Context::Batch, words)?;
    let mut wrapped = None;
    let mut overrides = from_variables(VARIABLES);
    for Given { name, value } in line.options {
        match name {
            "wrap" => wrapped = Some(value),
            _ => overrides.push(Directive { source: Source::CommandLine, name, value }),
        }
    }
    let job =
        read_script(frontend, wrapped, line.operands)?.into_job(frontend, COMMAND, overrides)?;
    let given: Vec<_> = job.options.for_sbatch.iter().map(|directive| directive.name).collect();
    if given.contains(&"test-only") {
        let plan = frontend.plan(job).await.map_err(submission_failed)?;
        let class = plan.job.class.unwrap_or_default();
        to_stderr(format_args!("{COMMAND}: the job would be accepted, in class {class}"));
        return Ok(());
    }

    let id = frontend.submit(job).await.map_err(submission_failed)?;
    let names_cluster = given.contains(&"clusters") || given.contains(&"cluster");
    match (given.contains(&"parsable"), names_cluster) {
        _ if given.contains(&"quiet") => {}
        (true, true) => print(format_args!("{id};{CLUSTER_NAME}"))?,
        (true, false) => print(id)?,
        (false, true) => print(format_args!("Submitted batch job {id} on cluster {CLUSTER_NAME}"))?,
        (false, false) => print(format_args!("Submitted batch job {id}"))?,
    }
    if !given.contains(&"wait") {
        return Ok(());
    }
    Err(Failure::silent(wait(frontend, id).await?))
}
