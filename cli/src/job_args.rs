//! A job, from flags and a file.

use std::{env, path::PathBuf, time::SystemTime};

use remuda_common::{
    api::{Origin, Submission},
    draft::{Draft, Setting, Whereabouts},
    environment::{self, Environment},
    job_file, limits,
    mistake::{Mistake, quoted},
    spec::JobSpec,
    time::TimeZone,
};

use crate::{files, output};

const COMMAND_HINT: &str = "a command goes after `--`: `remuda run -- python train.py`";

#[derive(Default, clap::Args)]
pub struct JobArgs {
    /// A job file, YAML or JSON; `-` reads standard input. Flags override it
    file: Option<PathBuf>,
    /// Caught only to say that a command goes after `--`.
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
    /// For each task: a count or a fraction, perhaps of a model: `2`, `0.25`, `h100:2`
    #[arg(long, allow_hyphen_values = true)]
    gpus: Option<String>,
    /// Alone, a part of one GPU with so much memory. With --gpus, the least that each must have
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
    /// Such as `16G`. By default, the GPUs' or CPUs' part of the node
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
    /// Mount a folder or file that is on the allow-list
    #[arg(long, value_name = "SRC:DST[:ro]")]
    mount: Vec<String>,
    /// Where the job starts. By default, here, if this folder is on the allow-list
    #[arg(long, value_name = "PATH")]
    workdir: Option<String>,
    /// Also write the log to this file on the node; %j is the job's id, %x its name, %t the task
    #[arg(short, long, value_name = "PATH")]
    output: Option<String>,
    /// Queue the job even if no node could hold it yet
    #[arg(long)]
    wait_for_nodes: bool,
    /// Show the job as understood, with every default, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub format: output::Format,
}

/// The working folder, by way of the home's usual path where the home is behind a link.
fn whereabouts() -> Result<Whereabouts, Mistake> {
    let real = env::current_dir()
        .map_err(|error| Mistake::new(format!("cannot tell the working folder: {error}")))?;
    let home = env::home_dir();
    let in_home = home.as_ref().and_then(|home| {
        let rest = real.strip_prefix(home.canonicalize().ok()?).ok()?;
        Some(home.components().chain(rest.components()).collect())
    });
    Ok(Whereabouts {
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

    pub fn submission(&self) -> Result<Submission, Mistake> {
        let here = whereabouts()?;
        let job = self.spec(here.clone())?;
        let inherits = !self.clean_env && job.roles.iter().any(|role| role.image.is_none());
        let env = if inherits { own_environment() } else { Environment::new() };
        environment::check_size(job.roles.iter().map(|role| &role.env).chain([&env]))?;
        let hostname = gethostname::gethostname().to_string_lossy().into_owned();
        let folder = Some(here.folder).filter(|folder| folder.to_str().is_some());
        let origin = Some(Origin { hostname, folder, env });
        Ok(Submission { job, origin, wait_for_nodes: self.wait_for_nodes })
    }

    fn spec(&self, here: Whereabouts) -> Result<JobSpec, Mistake> {
        if let Some(word) = self.stray_words.first() {
            return Err(Mistake::new(format!("{} is no flag, and no job file", quoted(word)))
                .hint(COMMAND_HINT));
        }
        let mut draft = Draft::new(here);
        if let Some(file) = &self.file {
            let bytes = files::read_up_to(files::or_stdin(file), limits::JOB_FILE)
                .map_err(|mistake| mistake.hint(COMMAND_HINT))?;
            job_file::read(&bytes, &mut draft).map_err(|mistake| mistake.at(file.display()))?;
        }
        let variables = self.env.iter().map(|stated| match env::var(stated) {
            Ok(value) if !stated.contains('=') => format!("{stated}={value}"),
            _ => stated.clone(),
        });
        let variables: Vec<String> = variables.collect();
        let [opportunistic, no_preempt] =
            [self.opportunistic, self.no_preempt].map(|is_set| is_set.then(|| "yes".to_owned()));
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
        ] {
            for value in values {
                draft.set_everywhere(setting, value).map_err(|mistake| mistake.at(flag))?;
            }
        }
        if !self.command.is_empty() {
            draft.require_one_role().map_err(|mistake| mistake.at("the command"))?;
            draft.set_command(self.command.clone());
        }
        draft.finish()
    }
}

fn own_environment() -> Environment {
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
