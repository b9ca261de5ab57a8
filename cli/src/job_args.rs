//! A job, from flags and a file.

use std::{
    env,
    path::{Path, PathBuf},
    time::SystemTime,
};

use nix::sys::{
    resource::{RLIM_INFINITY, getrlimit},
    stat::{Mode, umask},
};
use remuda_common::{
    api::submission::{Origin, Submission},
    base::{
        error::{UserError, quoted},
        ids::UserName,
        limits,
        time::TimeZone,
    },
    job::{
        dependencies::Condition,
        environment::{self, Environment},
        process::{ProcessSettings, ResourceLimit},
        slurm::Batch,
        spec::JobSpec,
    },
};
use remuda_submit::{
    builder::{JobBuilder, Setting, SubmitContext},
    job_file, sbatch,
    sbatch::{Export, Reading},
};

use crate::{local::files, output};

const COMMAND_HINT: &str = "a command goes after `--`: `remuda run -- python train.py`";

#[derive(Default, clap::Args)]
pub struct JobArgs {
    /// A job file, YAML or JSON, or a Slurm script; `-` reads standard input. Flags override it
    file: Option<PathBuf>,
    /// The arguments of a Slurm script. Else caught only to say that a command goes after `--`.
    #[arg(hide = true)]
    stray_words: Vec<String>,
    /// The command, after `--`
    #[arg(last = true)]
    command: Vec<String>,
    /// By default, the script's or program's name
    #[arg(long)]
    name: Option<String>,
    /// A Docker image. Without one, the job runs the node's own software
    #[arg(long)]
    image: Option<String>,
    /// Run this in place of the image's entry point. With `''`, the command runs by itself
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Only nodes whose driver supports this CUDA, such as `12.8`
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// For each task: a count or a fraction, perhaps of a model: `2`, `0.25`, `h100:2`
    #[arg(long, allow_hyphen_values = true)]
    gpus: Option<String>,
    /// Alone, a part of one GPU with so much memory, or `auto`. With --gpus, the least that each must have
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    gpu_memory: Option<String>,
    /// Run one task on each of so many nodes, all at once; `2..8` takes as many as are free
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    nodes: Option<String>,
    /// Run so many tasks, all at once; they may share nodes. `2..16` grows and shrinks with its share
    #[arg(long, value_name = "N", conflicts_with = "nodes", allow_hyphen_values = true)]
    replicas: Option<String>,
    /// Run one task for each index: `0-999`, `1,4,10-20:2`, or `0-999%8` for at most 8 at once
    #[arg(long, value_name = "INDEXES", allow_hyphen_values = true)]
    array: Option<String>,
    /// By default, your usual one. `remuda classes` lists them
    #[arg(long)]
    class: Option<String>,
    /// A pool of nodes that the class permits. By default, the class's own
    #[arg(long)]
    pool: Option<String>,
    /// Run on the machines of this booking, from `remuda reserve`
    #[arg(long, value_name = "ID", alias = "reservation")]
    booking: Option<String>,
    /// Use only idle capacity, count against no share, and be the first to be preempted
    #[arg(long)]
    opportunistic: bool,
    /// Never be preempted. This needs an allotment, and counts against it
    #[arg(long)]
    no_preempt: bool,
    /// What it gets at a preemption or its time limit: TERM, the default, INT, HUP, QUIT, USR1 or USR2
    #[arg(long)]
    signal: Option<String>,
    /// How tasks lie over racks and nodes: `pack`, the default, `spread` or `any`
    #[arg(long)]
    locality: Option<String>,
    /// Only nodes with this label
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Only these nodes, such as `gpu[01-08]`
    #[arg(long, value_name = "NODES")]
    hosts: Option<String>,
    /// Never these nodes
    #[arg(long, value_name = "NODES")]
    exclude: Option<String>,
    /// Higher goes first among your jobs; one point is worth a day of waiting. By default, 0
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    priority: Option<String>,
    /// When it should have finished: `36h` from now, or `2031-05-17 09:00`
    #[arg(long, value_name = "WHEN")]
    deadline: Option<String>,
    /// By default, the GPUs' part of the node, or 1
    #[arg(long, allow_hyphen_values = true)]
    cpus: Option<String>,
    /// Such as `16G`, or `auto` to go by earlier runs. By default, the GPUs' or CPUs' part of the node
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<String>,
    /// A time limit, such as `90m` or `2d`. By default there is none
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    time: Option<String>,
    /// The time between being told to stop and SIGKILL. By default, 30s
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    grace: Option<String>,
    /// Set a variable. `NAME` alone passes on its value here
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Inherit no variables from this shell
    #[arg(long)]
    clean_env: bool,
    /// Give the job no standard input. `run` needs this in a `while read` loop
    #[arg(long)]
    no_stdin: bool,
    /// Mount a directory or file that is on the allow-list
    #[arg(long, value_name = "SRC:DST[:ro]")]
    mount: Vec<String>,
    /// Where the job starts. By default, here, if this directory is on the allow-list
    #[arg(long, value_name = "PATH")]
    workdir: Option<String>,
    /// Also write the log to this file on the node; %j is the job's id, %x its name, %t the task
    #[arg(short, long, value_name = "PATH")]
    output: Option<String>,
    /// Give each task a whole node
    #[arg(long)]
    exclusive: bool,
    /// Only nodes with these features, each a label or a GPU model: `nvlink&a100|h100`
    #[arg(long, value_name = "FEATURES")]
    constraint: Vec<String>,
    /// Give the job one of your secrets, as the variable of its name
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// Forward this port of the job to this machine's loopback, while you are attached
    #[arg(long)]
    port: Vec<String>,
    /// For admins: submit it as this user
    #[arg(long, value_name = "NAME")]
    pub user: Option<UserName>,
    /// Record its scheduling and staging in detail, for `remuda trace`
    #[arg(long)]
    trace: bool,
    /// Queue the job even if no node could hold it yet
    #[arg(long)]
    wait_for_nodes: bool,
    /// Show the job as understood, with every default, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    #[arg(skip)]
    pub is_shell: bool,
    #[command(flatten)]
    pub format: output::Format,
    #[command(flatten)]
    pub files: FileArgs,
    #[command(flatten)]
    pipeline: PipelineArgs,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Files")]
pub struct FileArgs {
    /// Run in a copy of this directory, without what .gitignore names
    #[arg(long, value_name = "FOLDER")]
    upload: Option<String>,
    /// Do not upload this directory, even if the command names a file in it and the nodes lack it
    #[arg(long, conflicts_with = "upload")]
    pub no_upload: bool,
    /// Run in a clone of this repository
    #[arg(long, value_name = "URL", conflicts_with = "upload", allow_hyphen_values = true)]
    git: Option<String>,
    /// Its branch, tag or commit
    #[arg(long = "ref", value_name = "REF", allow_hyphen_values = true)]
    git_ref: Option<String>,
    /// Your secret that holds a token for it, or `USER:PASSWORD`
    #[arg(long, value_name = "NAME")]
    git_secret: Option<String>,
    /// A local path, a URL or `job:ID` to put in the workspace; add `,to=PATH`, `,sha256=HEX` or `,unpack`
    #[arg(long, value_name = "SOURCE")]
    input: Vec<String>,
    /// A file or directory to collect for `remuda fetch`, however the job ends. It may have `*`
    #[arg(long, value_name = "PATH")]
    outputs: Vec<String>,
    /// A directory that survives from one attempt to the next
    #[arg(long, value_name = "FOLDER")]
    checkpoint: Option<String>,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Pipelines")]
struct PipelineArgs {
    /// Start when these jobs have succeeded
    #[arg(long, value_name = "IDS")]
    after_ok: Vec<String>,
    /// Start when these jobs have ended
    #[arg(long, value_name = "IDS")]
    after_any: Vec<String>,
    /// Start when these jobs have failed or been cancelled
    #[arg(long, value_name = "IDS")]
    after_failed: Vec<String>,
    /// Start again after a failure, up to so many times
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    retries: Option<String>,
    /// The pause before the first retry, which then doubles. By default, 10s
    #[arg(long, value_name = "DURATION")]
    retry_delay: Option<String>,
    /// When a node stops answering: `requeue` (the default), `wait` for it, or `fail`
    #[arg(long, value_name = "CHOICE")]
    on_node_loss: Option<String>,
    /// Give a straggler of an array one duplicate. The first of the two to succeed counts
    #[arg(long)]
    speculate: bool,
    /// Wait in the queue until `remuda release`
    #[arg(long)]
    hold: bool,
    /// POST the job here when it has ended
    #[arg(long, value_name = "URL")]
    webhook: Option<String>,
}

/// The working directory, by way of the home's usual path where the home is behind a link.
fn whereabouts() -> Result<SubmitContext, UserError> {
    let real = env::current_dir()
        .map_err(|error| UserError::new(format!("cannot tell the working folder: {error}")))?;
    let home = env::home_dir();
    let in_home = home.as_ref().and_then(|home| {
        let rest = real.strip_prefix(home.canonicalize().ok()?).ok()?;
        Some(home.components().chain(rest.components()).collect())
    });
    Ok(SubmitContext {
        folder: in_home.unwrap_or(real),
        home,
        now: SystemTime::now().into(),
        zone: TimeZone::system(),
    })
}

impl JobArgs {
    /// One task on each of so many nodes, or a job file as it stands.
    pub fn for_nodes(file: Option<PathBuf>, command: Vec<String>, nodes: u32) -> Self {
        Self { nodes: file.is_none().then(|| nodes.to_string()), file, command, ..Self::default() }
    }

    pub fn submission(&self) -> Result<Submission, UserError> {
        let here = whereabouts()?;
        let (mut job, Reading { export, hold, warnings, .. }) = self.spec(here.clone())?;
        warnings.iter().for_each(output::note);
        let inherits = !self.clean_env && job.roles.iter().any(|role| role.image.is_none());
        let mut env = if inherits { own_environment() } else { Environment::new() };
        for name in job.secret_names() {
            env.remove(name.as_str());
        }
        if let Export::Only(names) = export {
            env.retain(|name, _| names.contains(name));
            // A job with an image inherits nothing, so there they are stated.
            for role in job.roles.iter_mut().filter(|role| role.image.is_some()) {
                let values =
                    names.iter().filter_map(|name| Some((name.clone(), env::var(name).ok()?)));
                role.env = values
                    .filter(|(name, _)| environment::is_inherited(name))
                    .chain(std::mem::take(&mut role.env))
                    .collect();
            }
        }
        environment::check_size(job.roles.iter().map(|role| &role.env).chain([&env]))?;
        let origin =
            Some(origin(Some(here.folder).filter(|directory| directory.to_str().is_some()), env));
        let user = self.user.clone();
        let hold = hold || self.pipeline.hold;
        let process = own_process_settings()?;
        Ok(Submission { job, origin, wait_for_nodes: self.wait_for_nodes, user, hold, process })
    }

    /// Whether `run` may pass its standard input on. A job file that was read from there has used it up.
    pub fn allows_stdin(&self) -> Result<bool, UserError> {
        if self.is_shell && self.no_stdin {
            return Err(UserError::new("a shell needs its input, so it has no --no-stdin"));
        }
        let is_used_up =
            self.file.as_ref().is_some_and(|file| files::or_stdin(file) == Path::new(files::STDIN));
        Ok(!self.no_stdin && !self.is_shell && !is_used_up)
    }

    /// Gives what a Slurm script says besides, if that is what the file is.
    fn read_file(&self, builder: &mut JobBuilder) -> Result<Option<Reading>, UserError> {
        let stray = self.stray_words.first().map(|word| {
            UserError::new(format!("{} is no flag, and no job file", quoted(word)))
                .hint(COMMAND_HINT)
        });
        let Some(file) = &self.file else { return Ok(None) };
        let bytes = files::read_up_to(files::or_stdin(file), limits::JOB_FILE);
        let bytes =
            bytes.map_err(|error| stray.clone().unwrap_or_else(|| error.hint(COMMAND_HINT)))?;
        let name = file
            .file_name()
            .filter(|name| *name != "-")
            .map_or("sbatch".into(), |name| name.to_string_lossy());
        let read = job_file::decode(&bytes).and_then(|text| {
            match (Batch::is_script(&name, &text), stray) {
                (true, Some(_)) if has_flag_after(&self.stray_words) => Err(UserError::new(
                    "flags follow the script's arguments, and may be meant for it or for remuda",
                )
                .hint("put the script's own after `--`")),
                (true, _) => sbatch::read(&name, &text, builder).map(Some),
                (false, Some(stray)) => Err(stray),
                (false, None) if name.ends_with(".py") => {
                    Err(UserError::new("it is no job file").hint(COMMAND_HINT))
                }
                (false, None) => job_file::read(&bytes, builder).map(|()| None),
            }
        });
        read.map_err(|error| error.at(file.display()))
    }

    fn spec(&self, here: SubmitContext) -> Result<(JobSpec, Reading), UserError> {
        let mut builder = JobBuilder::new(here);
        if self.is_shell {
            builder.make_shell();
            env::var("TERM").iter().try_for_each(|kind| builder.set_variable("TERM", kind))?;
        }
        let reading = self.read_file(&mut builder)?;
        for name in reading.iter().flat_map(|reading| &reading.overridable) {
            if let Ok(value) = env::var(name)
                && environment::is_inherited(name)
            {
                builder.set_variable(name, &value)?;
            }
        }
        let variables = self.env.iter().map(|stated| match env::var(stated) {
            Ok(value) if !stated.contains('=') => format!("{stated}={value}"),
            _ => stated.clone(),
        });
        let variables: Vec<String> = variables.collect();
        let files = &self.files;
        let pipeline = &self.pipeline;
        let switches =
            [self.opportunistic, self.no_preempt, self.exclusive, self.trace, pipeline.speculate];
        let [opportunistic, no_preempt, exclusive, trace, speculate] =
            switches.map(|is_set| is_set.then(|| "yes".to_owned()));
        for (flag, setting, values) in [
            ("--name", Setting::Name, self.name.as_slice()),
            ("--array", Setting::Array, self.array.as_slice()),
            ("--class", Setting::Class, self.class.as_slice()),
            ("--pool", Setting::Pool, self.pool.as_slice()),
            ("--booking", Setting::Booking, self.booking.as_slice()),
            ("--signal", Setting::Signal, self.signal.as_slice()),
            ("--opportunistic", Setting::Opportunistic, opportunistic.as_slice()),
            ("--no-preempt", Setting::NoPreempt, no_preempt.as_slice()),
            ("--image", Setting::Image, self.image.as_slice()),
            ("--entrypoint", Setting::Entrypoint, self.entrypoint.as_slice()),
            ("--cuda", Setting::Cuda, self.cuda.as_slice()),
            ("--gpus", Setting::Gpus, self.gpus.as_slice()),
            ("--gpu-memory", Setting::GpuMemory, self.gpu_memory.as_slice()),
            ("--nodes", Setting::Nodes, self.nodes.as_slice()),
            ("--replicas", Setting::Replicas, self.replicas.as_slice()),
            ("--locality", Setting::Locality, self.locality.as_slice()),
            ("--label", Setting::Label, self.label.as_slice()),
            ("--hosts", Setting::Hosts, self.hosts.as_slice()),
            ("--exclude", Setting::Exclude, self.exclude.as_slice()),
            ("--priority", Setting::Priority, self.priority.as_slice()),
            ("--deadline", Setting::Deadline, self.deadline.as_slice()),
            ("--cpus", Setting::Cpus, self.cpus.as_slice()),
            ("--memory", Setting::Memory, self.memory.as_slice()),
            ("--time", Setting::Time, self.time.as_slice()),
            ("--grace", Setting::Grace, self.grace.as_slice()),
            ("--workdir", Setting::Workdir, self.workdir.as_slice()),
            ("--output", Setting::Output, self.output.as_slice()),
            ("--mount", Setting::Mount, &self.mount),
            ("--env", Setting::Variable, &variables),
            ("--exclusive", Setting::Exclusive, exclusive.as_slice()),
            ("--constraint", Setting::Constraint, &self.constraint),
            ("--secret", Setting::Secret, &self.secret),
            ("--port", Setting::Port, &self.port),
            ("--trace", Setting::Trace, trace.as_slice()),
            ("--upload", Setting::Upload, files.upload.as_slice()),
            ("--git", Setting::Git, files.git.as_slice()),
            ("--ref", Setting::GitRef, files.git_ref.as_slice()),
            ("--git-secret", Setting::GitSecret, files.git_secret.as_slice()),
            ("--input", Setting::Input, &files.input),
            ("--outputs", Setting::Outputs, &files.outputs),
            ("--checkpoint", Setting::Checkpoint, files.checkpoint.as_slice()),
            ("--after-ok", Setting::AfterJobs(Condition::Ok), &pipeline.after_ok),
            ("--after-any", Setting::AfterJobs(Condition::Any), &pipeline.after_any),
            ("--after-failed", Setting::AfterJobs(Condition::Failed), &pipeline.after_failed),
            ("--retries", Setting::Retries, pipeline.retries.as_slice()),
            ("--retry-delay", Setting::RetryDelay, pipeline.retry_delay.as_slice()),
            ("--on-node-loss", Setting::OnNodeLoss, pipeline.on_node_loss.as_slice()),
            ("--speculate", Setting::Speculate, speculate.as_slice()),
            ("--webhook", Setting::Webhook, pipeline.webhook.as_slice()),
        ] {
            for value in values {
                builder.set_everywhere(setting, value).map_err(|error| error.at(flag))?;
            }
        }
        let command = [&self.stray_words[..], &self.command].concat();
        if !command.is_empty() {
            builder.require_one_role().map_err(|error| error.at("the command"))?;
            builder.set_command(command);
        }
        Ok((builder.finish()?, reading.unwrap_or_default()))
    }
}

fn has_flag_after(words: &[String]) -> bool {
    let rest =
        env::args_os().skip_while(|word| words.first().is_none_or(|first| word != first.as_str()));
    rest.take_while(|word| word != "--").any(|word| word.as_encoded_bytes().starts_with(b"-"))
}

pub fn origin(folder: Option<PathBuf>, env: Environment) -> Origin {
    Origin { hostname: gethostname::gethostname().to_string_lossy().into_owned(), folder, env }
}

/// This process's umask and soft limits, which are its shell's.
fn own_process_settings() -> Result<ProcessSettings, UserError> {
    // Setting the umask is the only portable way to read it.
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    let mut settings = ProcessSettings { umask: Some(mask.bits()), ..ProcessSettings::default() };
    for &limit in ResourceLimit::ALL {
        let (soft, _hard) = getrlimit(remuda_agent::resource(limit))
            .map_err(|error| UserError::new(format!("cannot read the limit {limit}: {error}")))?;
        settings.soft_limits.insert(limit, (soft != RLIM_INFINITY).then_some(soft));
    }
    Ok(settings)
}

pub fn own_environment() -> Environment {
    let variables = env::vars_os().filter_map(|(name, value)| {
        let text = name.to_str().zip(value.to_str());
        if text.is_none() {
            output::note(format_args!(
                "{} is not UTF-8, so the job does not inherit it",
                name.display()
            ));
        }
        text.map(|(name, value)| (name.to_owned(), value.to_owned()))
    });
    variables.filter(|(name, _)| environment::is_inherited(name)).collect()
}
