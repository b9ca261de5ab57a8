//! A job while it is put together from a file and flags, which both speak in the same settings.

use std::path::{Component, Path, PathBuf};

use crate::{
    environment, folders,
    mistake::{Mistake, quoted},
    spec::{self, DEFAULT_GRACE, JobSpec, Mount, RoleSpec},
    units::{Span, plain_number},
};

/// Where the person is, which gives meaning to relative paths and `~`.
#[derive(Debug, Clone)]
pub struct Whereabouts {
    pub folder: PathBuf,
    pub home: Option<PathBuf>,
}

impl Whereabouts {
    fn resolve(&self, path: &Path) -> Result<PathBuf, Mistake> {
        let whole = match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder.join(path),
        };
        let mut clean = PathBuf::new();
        for part in whole.components() {
            match part {
                Component::ParentDir => drop(clean.pop()),
                other => clean.push(other),
            }
        }
        folders::check_path(&clean)?;
        Ok(clean)
    }
}

/// A setting that takes one piece of text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Name,
    Time,
    Grace,
    Output,
    Image,
    Gpus,
    Cpus,
    Memory,
    Workdir,
    Replicas,
    /// Adds a mount, or replaces the one with the same target.
    Mount,
    /// `NAME=VALUE`.
    Variable,
    /// A line for the shell.
    Script,
}

#[derive(Debug, Clone)]
pub struct Draft {
    whereabouts: Whereabouts,
    name: Option<String>,
    time_limit: Option<Span>,
    grace: Span,
    output: Option<PathBuf>,
    pub(crate) role: RoleSpec,
}

impl Draft {
    pub fn new(whereabouts: Whereabouts) -> Self {
        Self {
            whereabouts,
            name: None,
            time_limit: None,
            grace: DEFAULT_GRACE,
            output: None,
            role: RoleSpec::default(),
        }
    }

    pub fn set(&mut self, setting: Setting, text: &str) -> Result<(), Mistake> {
        let trimmed = text.trim();
        let path = || self.whereabouts.resolve(Path::new(trimmed));
        match setting {
            Setting::Name => {
                spec::check_name(trimmed)?;
                self.name = Some(trimmed.to_owned());
            }
            Setting::Time => self.time_limit = Some(spec::check_time(text.parse()?)?),
            Setting::Grace => self.grace = spec::check_grace(text.parse()?)?,
            Setting::Output => self.output = Some(path()?),
            Setting::Image => {
                spec::check_image(trimmed)?;
                self.role.image = Some(trimmed.to_owned());
            }
            Setting::Gpus => (self.role.gpu_model, self.role.gpus) = gpus(trimmed)?,
            Setting::Cpus => self.role.cpus = Some(spec::check_cpus(text.parse()?)?),
            Setting::Memory => self.role.memory = Some(spec::check_memory(text.parse()?)?),
            Setting::Workdir => self.role.workdir = Some(path()?),
            Setting::Replicas => spec::check_task_count(whole_number(text, "replicas")?.into())?,
            Setting::Mount => self.add_mount(text.parse()?)?,
            Setting::Variable => {
                let (name, value) = text.split_once('=').ok_or_else(|| {
                    Mistake::new(format!("{} has no value", quoted(text)))
                        .hint("write `NAME=VALUE`")
                })?;
                self.set_variable(name, value)?;
            }
            Setting::Script => {
                spec::check_argument(text)?;
                let first_words = RoleSpec {
                    command: text.split_whitespace().take(16).map(str::to_owned).collect(),
                    ..RoleSpec::default()
                };
                self.name.get_or_insert_with(|| spec::default_name(&first_words));
                self.role.command = ["/bin/sh", "-c", trimmed].map(str::to_owned).into();
            }
        }
        Ok(())
    }

    pub fn set_command(&mut self, command: Vec<String>) {
        self.role.command = command;
    }

    pub fn set_variable(&mut self, name: &str, value: &str) -> Result<(), Mistake> {
        environment::check_stated(name, value)?;
        self.role.env.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    fn add_mount(&mut self, mut mount: Mount) -> Result<(), Mistake> {
        if mount.target == mount.source || mount.target.starts_with("~") {
            mount.target = self.whereabouts.resolve(&mount.target)?;
        }
        mount.source = self.whereabouts.resolve(&mount.source)?;
        folders::check_path(&mount.target)?;
        self.role.mounts.retain(|other| other.target != mount.target);
        self.role.mounts.push(mount);
        spec::check_mount_count(self.role.mounts.len())
    }

    pub fn finish(self) -> Result<JobSpec, Mistake> {
        let spec = JobSpec {
            name: self.name.unwrap_or_else(|| spec::default_name(&self.role)),
            time_limit: self.time_limit,
            grace: self.grace,
            output: self.output,
            roles: vec![self.role],
        };
        spec.check()?;
        Ok(spec)
    }
}

fn whole_number(text: &str, what: &str) -> Result<u32, Mistake> {
    match plain_number(text)? {
        number if number > f64::from(u32::MAX) => {
            Err(Mistake::new(format!("{} is too large for a number of {what}", quoted(text))))
        }
        number if number.fract() == 0.0 => Ok(number as u32),
        _ => Err(Mistake::new(format!("{} is not a whole number of {what}", quoted(text)))),
    }
}

/// `2` or `h100:2`.
fn gpus(text: &str) -> Result<(Option<String>, u32), Mistake> {
    let (model, count) = match text.rsplit_once(':') {
        Some((model, count)) => (Some(model.trim().to_lowercase()), count),
        None => (None, text),
    };
    model.as_deref().map(spec::check_gpu_model).transpose()?;
    let count = whole_number(count, "GPUs")
        .map_err(|mistake| mistake.hint("write a count such as `2`, or a model too: `h100:2`"))?;
    Ok((model, spec::check_gpus(count)?))
}
