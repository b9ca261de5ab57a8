//! Builds a submission from the flags, the job file and the shell of `run`, `submit` and their kin.

use std::{
    env,
    path::{Path, PathBuf},
    time::SystemTime,
};

use clap::{Arg, ArgAction, ArgMatches};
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
        environment::{self, Environment},
        process::{ProcessSettings, ResourceLimit},
        slurm::Batch,
        spec::JobSpec,
    },
};
use remuda_submit::{
    builder::{JobBuilder, SubmitContext},
    job_file, sbatch,
    sbatch::{Export, SubmissionOptions},
    script::{self, PlainScript, ScriptKind},
    settings::{self, Flag, Key, Setting},
    text,
};

use crate::{local::files, output};

const COMMAND_HINT: &str = "a command goes after `--`: `remuda run -- python train.py`";

/// The heading in `--help` of the flags that are about the submission, and not about the job.
const SUBMISSION: &str = "Submission";

#[derive(Default, clap::Args)]
pub struct JobArgs {
    /// A job file, YAML or JSON, a Slurm script or a plain script; `-` reads standard input. Flags override it
    file: Option<PathBuf>,
    /// The arguments of a script. Otherwise they are caught only to say that a command goes after `--`
    #[arg(hide = true)]
    stray_words: Vec<String>,
    /// The command, after `--`
    #[arg(last = true)]
    command: Vec<String>,
    #[command(flatten)]
    settings: SettingFlags,
    /// Inherit no variables from this shell
    #[arg(long, help_heading = SUBMISSION)]
    clean_env: bool,
    /// Give the job no standard input. `run` needs this in a `while read` loop
    #[arg(long, help_heading = SUBMISSION)]
    no_stdin: bool,
    /// Do not upload this directory, even if the command names a file in it and the nodes lack it
    #[arg(long, conflicts_with = "upload", help_heading = SUBMISSION)]
    pub no_upload: bool,
    /// Keep the job in the queue until `remuda release`
    #[arg(long, help_heading = SUBMISSION)]
    hold: bool,
    /// Queue the job even if no node could hold it yet
    #[arg(long, help_heading = SUBMISSION)]
    wait_for_nodes: bool,
    /// For admins: submit the job as this user, without your variables, umask or limits
    #[arg(long, value_name = "NAME", help_heading = SUBMISSION)]
    pub user: Option<UserName>,
    /// Show the job as understood, with every default, and submit nothing
    #[arg(long, help_heading = SUBMISSION)]
    pub dry_run: bool,
    #[arg(skip)]
    pub is_shell: bool,
    #[command(flatten)]
    pub format: output::Format,
}

/// The flags that come from the table of job settings, with the values that were given for them.
#[derive(Default)]
struct SettingFlags {
    /// In the table's order. A switch has the value `yes`.
    given: Vec<(&'static Setting, String)>,
}

/// What is left to do with the file on the command line, once it has been read into the job.
#[derive(Default)]
struct ReadFile {
    options: SubmissionOptions,
    plain_script: Option<PlainScript>,
}

fn flag_argument(flag: &Flag, heading: &'static str) -> Arg {
    let mut argument = Arg::new(flag.long)
        .long(flag.long)
        .short(flag.short)
        .aliases(flag.alias)
        .help(flag.help)
        .help_heading(heading)
        .conflicts_with_all(flag.conflicts_with);
    if let Some(value_name) = flag.value_name {
        argument = argument
            .value_name(value_name)
            .allow_hyphen_values(flag.allows_hyphen)
            .action(if flag.is_repeatable { ArgAction::Append } else { ArgAction::Set });
    } else {
        argument = argument.action(ArgAction::SetTrue);
    }
    argument
}

impl clap::Args for SettingFlags {
    fn augment_args(mut command: clap::Command) -> clap::Command {
        for group in settings::GROUPS {
            for flag in group.settings.iter().filter_map(|setting| setting.flag.get()) {
                command = command.arg(flag_argument(flag, group.heading));
            }
        }
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for setting in settings::all() {
            let Some(flag) = setting.flag.get() else { continue };
            if flag.value_name.is_some() {
                for value in matches.get_many::<String>(flag.long).into_iter().flatten() {
                    self.given.push((setting, value.clone()));
                }
            } else if matches.get_flag(flag.long) {
                self.given.push((setting, "yes".to_owned()));
            }
        }
        Ok(())
    }
}

impl SettingFlags {
    fn ask_for_several_tasks(&self) -> bool {
        let is_count = |setting: &Setting| ["nodes", "replicas"].contains(&setting.name);
        self.given.iter().any(|(setting, value)| is_count(setting) && value.trim() != "1")
    }

    fn apply(&self, builder: &mut JobBuilder) -> Result<(), UserError> {
        for (setting, value) in &self.given {
            let value =
                if setting.key == Key::Variables { with_shell_value(value) } else { value.clone() };
            let long = setting.flag.get().map_or(setting.name, |flag| flag.long);
            setting
                .override_with(builder, &value)
                .map_err(|error| error.at(format!("--{long}")))?;
        }
        Ok(())
    }
}

/// Turns `--env NAME` into `NAME=VALUE`, if this shell has the variable.
fn with_shell_value(stated: &str) -> String {
    match env::var(stated) {
        Ok(value) if !stated.contains('=') => format!("{stated}={value}"),
        _ => stated.to_owned(),
    }
}

/// Where and when this command runs. If the home is behind a symbolic link, the working directory is
/// given by way of the link, because that is the path that the nodes have.
pub fn submit_context() -> Result<SubmitContext, UserError> {
    let real = env::current_dir()
        .map_err(|error| UserError::new(format!("cannot tell the working directory: {error}")))?;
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
    /// Arguments for a job file as it stands, or else for one task on each of `nodes` nodes.
    pub fn for_nodes(file: Option<PathBuf>, command: Vec<String>, nodes: u32) -> Self {
        let mut settings = SettingFlags::default();
        if file.is_none() {
            settings.given.push((&settings::tasks::NODES, nodes.to_string()));
        }
        Self { file, command, settings, ..Self::default() }
    }

    pub fn submission(&self) -> Result<Submission, UserError> {
        let mut builder = JobBuilder::new(submit_context()?);
        if self.is_shell {
            builder.make_shell();
            if let Ok(terminal) = env::var("TERM") {
                builder.set_variable("TERM", &terminal)?;
            }
        }
        let file = self.read_file(&mut builder)?;
        self.complete(builder, file)
    }

    /// The submission of a Slurm script that has been read already.
    pub fn submission_of(
        &self,
        builder: JobBuilder,
        options: SubmissionOptions,
    ) -> Result<Submission, UserError> {
        self.complete(builder, ReadFile { options, plain_script: None })
    }

    /// Adds the flags, and what the job takes from this process.
    fn complete(&self, builder: JobBuilder, file: ReadFile) -> Result<Submission, UserError> {
        let here = submit_context()?;
        let (mut job, SubmissionOptions { export, hold, warnings, .. }) =
            self.spec(builder, file)?;
        for warning in warnings.iter().chain(&script::unused_nodes_warning(&job)) {
            output::note(warning);
        }
        let inherits = !self.clean_env && job.roles.iter().any(|role| role.image.is_none());
        let mut env = if inherits { own_environment() } else { Environment::new() };
        for name in job.secret_names() {
            env.remove(name.as_str());
        }
        if let Export::Only(names) = export {
            env.retain(|name, _| names.contains(name));
            // A script that runs as another user must not pick variables from an admin's shell.
            if self.user.is_none() {
                state_exported_variables(&mut job, &names);
            }
        }
        environment::check_size(job.roles.iter().map(|role| &role.env).chain([&env]))?;
        // JSON cannot carry a path that is not UTF-8.
        let directory = Some(here.folder).filter(|path| path.to_str().is_some());
        let origin = Some(origin(directory, env));
        let user = self.user.clone();
        let hold = hold || self.hold;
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

    /// Reads the job file or script, if there is one, into `builder`.
    fn read_file(&self, builder: &mut JobBuilder) -> Result<ReadFile, UserError> {
        let Some(file) = &self.file else {
            return Ok(ReadFile::default());
        };
        let bytes = files::read_up_to(files::or_stdin(file), limits::JOB_FILE)
            .map_err(|error| self.stray_word_error().unwrap_or_else(|| error.hint(COMMAND_HINT)))?;
        let name = match file.file_name() {
            Some(name) if name != "-" => name.to_string_lossy(),
            _ => "sbatch".into(),
        };
        self.read_content(&name, &bytes, builder).map_err(|error| error.at(file.display()))
    }

    fn read_content(
        &self,
        name: &str,
        bytes: &[u8],
        builder: &mut JobBuilder,
    ) -> Result<ReadFile, UserError> {
        let text = text::decode(bytes)?;
        if Batch::is_script(name, &text) {
            if has_flag_after(&self.stray_words) {
                return Err(UserError::new(
                    "flags follow the script's arguments, and may be meant for it or for remuda",
                )
                .hint("put the script's own after `--`"));
            }
            return self.read_script(name, &text, builder);
        }
        if let Some(error) = self.stray_word_error() {
            return Err(error);
        }
        if name.ends_with(".py") {
            return Err(UserError::new("it is no job file").hint(COMMAND_HINT));
        }
        job_file::read(bytes, builder)?;
        Ok(ReadFile::default())
    }

    fn read_script(
        &self,
        name: &str,
        text: &str,
        builder: &mut JobBuilder,
    ) -> Result<ReadFile, UserError> {
        let kind = ScriptKind::of(name, text);
        if kind == ScriptKind::Plain {
            let file =
                self.file.as_deref().filter(|file| *file != Path::new("-") && file.is_file());
            let path = file.and_then(Path::to_str).map(str::to_owned);
            let plain_script = Some(PlainScript { path, text: text.to_owned() });
            return Ok(ReadFile { plain_script, ..ReadFile::default() });
        }
        if self.settings.ask_for_several_tasks() {
            kind.require_clear()?;
        }
        let flags: Vec<_> = self.settings.given.iter().map(|(setting, _)| *setting).collect();
        let mut options = sbatch::read_before_flags(name, text, &flags, builder)?;
        options.warnings.extend(kind.note());
        Ok(ReadFile { options, plain_script: None })
    }

    /// The error for a command that was typed without `--` before it.
    fn stray_word_error(&self) -> Option<UserError> {
        let word = self.stray_words.first()?;
        let message = format!("{} is no flag, and no job file", quoted(word));
        Some(UserError::new(message).hint(COMMAND_HINT))
    }

    fn spec(
        &self,
        mut builder: JobBuilder,
        file: ReadFile,
    ) -> Result<(JobSpec, SubmissionOptions), UserError> {
        let ReadFile { options: reading, plain_script } = file;
        for name in &reading.overridable {
            if let Ok(value) = env::var(name)
                && environment::is_inherited(name)
                && self.user.is_none()
            {
                builder.set_variable(name, &value)?;
            }
        }
        self.settings.apply(&mut builder)?;
        let command = [&self.stray_words[..], &self.command].concat();
        if let Some(script) = plain_script {
            script.set_as_command(&mut builder, command, !self.no_upload)?;
        } else if !command.is_empty() {
            builder.require_one_role().map_err(|error| error.at("the command"))?;
            builder.set_command(command);
        }
        Ok((builder.finish()?, reading))
    }
}

/// A role with an image inherits no variables, so those that `--export` names are set in the role.
fn state_exported_variables(job: &mut JobSpec, names: &[String]) {
    for role in job.roles.iter_mut().filter(|role| role.image.is_some()) {
        for name in names.iter().filter(|name| environment::is_inherited(name)) {
            if let Ok(value) = env::var(name) {
                role.env.entry(name.clone()).or_insert(value);
            }
        }
    }
}

/// Whether the command line has a flag between the first of `words` and `--`.
fn has_flag_after(words: &[String]) -> bool {
    let Some(first) = words.first() else {
        return false;
    };
    let rest = env::args_os().skip_while(|word| word != first.as_str());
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
