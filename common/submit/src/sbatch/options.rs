//! Applies a script's directives to a job.

use std::path::Path;

use remuda_common::{
    base::{
        error::{UserError, excerpt, quoted},
        limits,
        text::joined,
    },
    job::{
        slurm::{Batch, CLUSTER_NAME, MAX_COMMENT_CHARACTERS},
        spec::check_name,
    },
};
use remuda_wire::slurm::options::{Context, Support};

use super::{
    directives::{self, Directive, Found, Source},
    moment::{Direction, moment},
    resources::{Per, Request},
    values,
};
use crate::{
    builder::{JobBuilder, SubmitContext},
    settings::{Setting, program, queue, tasks},
};

const MAX_MESSAGES: usize = 20;
/// What `--nice` means with no value.
const DEFAULT_NICE: i64 = 100;

/// Slurm's options, each with the job setting that replaces all that it says.
const REPLACED_BY_FLAGS: [(&str, &str); 9] = [
    ("array", "array"),
    ("container-image", "image"),
    ("gpus", "gpus"),
    ("gpus-per-node", "gpus"),
    ("gres", "gpus"),
    ("job-name", "name"),
    ("mem", "memory"),
    ("reservation", "booking"),
    ("time", "time"),
];

/// Which of the submitter's variables the job gets.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum Export {
    #[default]
    All,
    Only(Vec<String>),
}

/// What a script says about its submission, as opposed to its job.
#[derive(Debug, Default)]
pub struct SubmissionOptions {
    pub export: Export,
    /// Variables that `--export` sets before its `ALL`. The shell's own values replace those.
    pub overridable: Vec<String>,
    pub hold: bool,
    /// The options that only say what `sbatch` itself does and prints, such as `--wait`.
    pub for_sbatch: Vec<Directive>,
    pub warnings: Vec<String>,
}

struct DirectiveReader<'a> {
    builder: &'a mut JobBuilder,
    batch: Batch,
    request: Request,
    reading: SubmissionOptions,
}

/// Reads a script into a job, for a submitter other than `sbatch`.
pub fn read(
    file_name: &str,
    text: &str,
    builder: &mut JobBuilder,
) -> Result<SubmissionOptions, UserError> {
    read_before_flags(file_name, text, &[], builder)
}

/// The same, for a submitter who then sets each of `flags`. A directive that one of those replaces may
/// have a value that remuda refuses.
pub fn read_before_flags(
    file_name: &str,
    text: &str,
    flags: &[&Setting],
    builder: &mut JobBuilder,
) -> Result<SubmissionOptions, UserError> {
    let is_replaced = |directive: &Directive| {
        let is_flag = |name: &str| flags.iter().any(|flag| flag.name == name);
        REPLACED_BY_FLAGS
            .iter()
            .any(|(option, setting)| *option == directive.name && is_flag(setting))
    };
    let mut options = read_script(file_name, text, Vec::new(), is_replaced, builder)?;
    for directive in &options.for_sbatch {
        if directive.name == "test-only" {
            return Err(UserError::new("only sbatch has it").hint("use `--dry-run`").at(directive));
        }
        options.warnings.push(format!("{directive} changes nothing here"));
    }
    Ok(options)
}

/// All the errors as one, with a line for each. The first one's hint stands for all.
fn combined(mut errors: Vec<UserError>) -> Option<UserError> {
    errors.truncate(MAX_MESSAGES);
    let message = joined(errors.iter().map(|error| &error.message), "\n");
    errors.into_iter().next().map(|first| UserError { message, ..first })
}

/// Fails unless a value of `--clusters` names only this cluster.
pub fn check_clusters(list: &str) -> Result<(), UserError> {
    match list.split(',').find(|name| ![CLUSTER_NAME, "all", "-1"].contains(name)) {
        Some(name) => Err(UserError::new(format!("there is no cluster {}", quoted(name)))
            .hint(format!("this one is named {CLUSTER_NAME}"))),
        None => Ok(()),
    }
}

/// Reads a script into a job. `overrides` take the place of the script's own directives.
pub fn read_with(
    file_name: &str,
    text: &str,
    overrides: Vec<Directive>,
    builder: &mut JobBuilder,
) -> Result<SubmissionOptions, UserError> {
    read_script(file_name, text, overrides, |_| false, builder)
}

fn read_script(
    file_name: &str,
    text: &str,
    overrides: Vec<Directive>,
    is_replaced: impl Fn(&Directive) -> bool,
    builder: &mut JobBuilder,
) -> Result<SubmissionOptions, UserError> {
    // A shell would take a carriage return for part of a word.
    let text = text.replace("\r\n", "\n");
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
    let Found { directives: in_script, mut errors, warnings } = directives::find(&text);
    let script = match text.trim_start() {
        script if script.starts_with("#!") => script.to_owned(),
        _ => format!("#!/bin/bash\n{text}"),
    };
    if script.lines().all(|line| line.trim().is_empty() || line.trim().starts_with('#')) {
        return Err(UserError::new("the script has no command"));
    }
    let submit_dir =
        Some(builder.context.folder.clone()).filter(|directory| directory.to_str().is_some());
    let name = excerpt(file_name, 100);
    builder.job.name = if check_name(&name).is_ok() { name } else { "sbatch".to_owned() };
    let mut reader = DirectiveReader {
        builder,
        batch: Batch { script, submit_dir, ..Batch::default() },
        request: Request::default(),
        reading: SubmissionOptions { warnings, ..SubmissionOptions::default() },
    };
    for directive in directives::effective(in_script.into_iter().chain(overrides)) {
        if let Err(error) = reader.apply_if_supported(&directive)
            && !is_replaced(&directive)
        {
            errors.push(error.at(directive));
        }
    }
    if let Some(error) = combined(errors) {
        return Err(error);
    }
    let DirectiveReader { builder, mut batch, mut request, mut reading } = reader;
    reading.warnings.truncate(MAX_MESSAGES);
    request.count_tasks_by_gpus(&mut batch)?;
    builder.job.exclusive |= request.apply(&mut batch, &mut builder.role)?;
    if request.nodes.is_some_and(|nodes| nodes.min > builder.role.replicas) {
        let warning = "--ntasks is less than --nodes, so it gets one node for each task";
        reading.warnings.push(warning.to_owned());
    }
    builder.job.slurm = Some(batch.into());
    Ok(reading)
}

/// Expands a leading `~/`. Other relative patterns start from the job's working directory.
fn expand_home(pattern: &str, builder: &JobBuilder) -> Result<String, UserError> {
    if pattern.starts_with("~/") {
        Ok(builder.context.resolve(pattern)?.display().to_string())
    } else {
        Ok(pattern.to_owned())
    }
}

/// Rewrites one of enroot's mounts as ours. Of its flags, only `ro` changes anything here.
fn plain_mount(mount: &str) -> String {
    let parts: Vec<&str> = mount.splitn(3, ':').collect();
    let [source, target, flags] = parts[..] else {
        return mount.to_owned();
    };
    let mode = if flags.split('+').any(|flag| flag == "ro") { "ro" } else { "rw" };
    format!("{source}:{target}:{mode}")
}

/// Reads `--nice` as a priority. A positive value lowers the job among its user's jobs.
pub fn priority_of_nice(text: &str) -> Result<i32, UserError> {
    let nice = if text.is_empty() { Ok(DEFAULT_NICE) } else { text.parse() };
    let nice =
        nice.map_err(|_| UserError::new(format!("{} is not a whole number", quoted(text))))?;
    let limit = i64::from(limits::PRIORITY);
    Ok(-(nice.clamp(-limit, limit) as i32))
}

impl DirectiveReader<'_> {
    fn apply_if_supported(&mut self, directive: &Directive) -> Result<(), UserError> {
        match Context::Batch.support(directive.name) {
            Support::Yes => self.apply(directive),
            Support::Hint => {
                self.reading.warnings.push(format!("{directive} changes nothing here"));
                Ok(())
            }
            Support::Refused | Support::Absent => {
                let error = UserError::new("remuda does not support it");
                match directive.source {
                    Source::Line(_) => Err(error.hint("write `##SBATCH` to leave a line out")),
                    Source::Variable(_) | Source::CommandLine => Err(error),
                }
            }
        }
    }

    fn apply(&mut self, directive: &Directive) -> Result<(), UserError> {
        let builder = &mut *self.builder;
        let batch = &mut self.batch;
        let value = directive.value.as_str();
        let mut gpus = |(model, count): (Option<String>, u32)| {
            builder.role.gpu_model = model.or(builder.role.gpu_model.take());
            Some(count)
        };
        match directive.name {
            "gres" => self.request.gpus_per_node = gpus(values::gres(value)?),
            "gpus-per-node" => self.request.gpus_per_node = gpus(values::gpus(value)?),
            "gpus" => self.request.gpus_in_all = gpus(values::gpus(value)?),
            "gpus-per-task" => batch.gpus_per_task = gpus(values::gpus(value)?),
            "nodes" => self.request.nodes = Some(value.parse()?),
            "ntasks" => batch.ntasks = Some(values::count(value)?),
            "ntasks-per-node" | "tasks-per-node" => {
                batch.ntasks_per_node = Some(values::count(value)?)
            }
            "ntasks-per-gpu" => self.request.tasks_per_gpu = Some(values::count(value)?),
            "cpus-per-task" => batch.cpus_per_task = Some(values::count(value)?),
            "cpus-per-gpu" => self.request.cpus_per_gpu = Some(values::count(value)?),
            "mem" => self.set_memory(Per::Node, value)?,
            "mem-per-cpu" => self.set_memory(Per::Cpu, value)?,
            "mem-per-gpu" => self.set_memory(Per::Gpu, value)?,
            "tmp" => {
                let size = values::size(value)?;
                builder.role.scratch = (!size.is_zero()).then_some(size);
            }
            "time" => builder.job.time_limit = values::time(value)?,
            "begin" => {
                let SubmitContext { now, zone, .. } = &builder.context;
                batch.begin = Some(moment(value, *now, zone, Direction::Future)?);
            }
            "network" => match value.parse() {
                Ok(network) => builder.job.network = Some(network),
                // Slurm's own values tune the interconnects of Cray and HPE.
                Err(_) => self.reading.warnings.push(format!("{directive} changes nothing here")),
            },
            "nice" => builder.job.priority = priority_of_nice(value)?,
            "comment" => batch.comment = Some(excerpt(value, MAX_COMMENT_CHARACTERS - 1)),
            "cluster" | "clusters" => {
                check_clusters(value)?;
                self.reading.for_sbatch.push(directive.clone());
            }
            "parsable" | "quiet" | "test-only" | "wait" => {
                self.reading.for_sbatch.push(directive.clone())
            }
            // A script's input is always empty, and `#PBS` lines are always comments.
            "input" if ["/dev/null", "none"].contains(&value) => {}
            "ignore-pbs" => {}
            "array" => tasks::ARRAY.set(builder, value)?,
            "dependency" => {
                builder.job.after = values::dependencies(value)?;
                if builder.job.after.are_by_task() {
                    self.reading.warnings.push(format!(
                        "{directive}: with aftercorr, no task starts until all of the other array has ended"
                    ));
                }
            }
            "signal" => batch.warning = Some(values::warning(value)?),
            "output" => batch.stdout = Some(expand_home(value, builder)?),
            "error" => batch.stderr = Some(expand_home(value, builder)?),
            "open-mode" => {
                batch.append = Some(match value.to_lowercase().as_str() {
                    "append" => true,
                    "truncate" => false,
                    _ => {
                        return Err(UserError::new(format!(
                            "{} is neither append nor truncate",
                            quoted(value)
                        )));
                    }
                });
            }
            "job-name" => program::NAME.set(builder, value)?,
            "partition" => batch.partitions = value.split(',').map(str::to_owned).collect(),
            "account" => batch.account = Some(value.to_owned()),
            "qos" => batch.qos = Some(value.to_owned()),
            "reservation" => queue::BOOKING.set(builder, value)?,
            "constraint" => {
                builder.role.features.clear();
                tasks::CONSTRAINT.set(builder, value)?;
            }
            "nodelist" => tasks::HOSTS.set(builder, value)?,
            "exclude" if value.is_empty() => builder.role.exclude.clear(),
            "exclude" => tasks::EXCLUDE.set(builder, value)?,
            "export" => self.export(value)?,
            "chdir" | "workdir" | "container-workdir" if Path::new(value) == Path::new(".") => {}
            "chdir" | "workdir" | "container-workdir" => program::WORKDIR.set(builder, value)?,
            "container-image" => program::IMAGE.set(builder, &values::image(value)?)?,
            "container-mounts" => {
                for mount in value.split(',') {
                    program::MOUNTS.set(builder, &plain_mount(mount))?;
                }
            }
            _ if !value.is_empty() => {
                return Err(UserError::new(format!(
                    "remuda does not support it with {}",
                    quoted(value)
                )));
            }
            "exclusive" => builder.job.exclusive = true,
            "requeue" => builder.job.retries.requeue = Some(true),
            "no-requeue" => builder.job.retries.requeue = Some(false),
            "hold" => self.reading.hold = true,
            _ => return Err(UserError::new("remuda does not support it")),
        }
        Ok(())
    }

    fn set_memory(&mut self, per: Per, value: &str) -> Result<(), UserError> {
        match self.request.memory.replace((per, values::size(value)?)) {
            Some((earlier, _)) if earlier != per => {
                Err(UserError::new("--mem, --mem-per-cpu and --mem-per-gpu exclude each other"))
            }
            _ => Ok(()),
        }
    }

    /// Reads `--export`. Without `ALL`, the job gets only what is listed.
    /// As in sbatch, a later item overrides an earlier one.
    fn export(&mut self, list: &str) -> Result<(), UserError> {
        let mut has_all = false;
        let mut names = Vec::new();
        let mut stated = Vec::new();
        for item in list.split(',').filter(|item| !item.is_empty()) {
            match item.to_uppercase().as_str() {
                "ALL" => {
                    has_all = true;
                    self.reading.overridable.append(&mut stated);
                }
                "NONE" | "NIL" => {}
                _ if let Some((name, _)) = item.split_once('=') => {
                    program::ENV.set(self.builder, item)?;
                    self.reading.overridable.retain(|earlier| earlier != name);
                    stated.push(name.to_owned());
                }
                _ => names.push(item.to_owned()),
            }
        }
        self.reading.export = if has_all { Export::All } else { Export::Only(names) };
        Ok(())
    }
}
