//! A job while it is being put together from a file, flags or a form.

mod files;

use std::path::{Component, Path, PathBuf};

use remuda_common::{
    base::{
        error::UserError,
        time::{TimeZone, Timestamp},
    },
    job::{
        directories, environment,
        spec::{self, JobSpec, Mount, RoleSpec},
    },
};

pub(crate) use self::files::{InputParts, path_in_workspace};

/// Where and when the submitter is. This gives meaning to relative paths, `~` and deadlines.
#[derive(Debug, Clone)]
pub struct SubmitContext {
    /// The working directory.
    pub folder: PathBuf,
    pub home: Option<PathBuf>,
    pub now: Timestamp,
    pub zone: TimeZone,
}

impl SubmitContext {
    /// Makes a path absolute, with no `~` or `..`. It does not touch the filesystem.
    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf, UserError> {
        let path = path.as_ref();
        let absolute = match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder.join(path),
        };
        let mut resolved = PathBuf::new();
        for part in absolute.components() {
            if part == Component::ParentDir {
                resolved.pop();
            } else {
                resolved.push(part);
            }
        }
        directories::check_path(&resolved)?;
        Ok(resolved)
    }
}

/// Collects settings, one role at a time, and then checks the whole job.
#[derive(Debug, Clone)]
pub struct JobBuilder {
    pub(crate) context: SubmitContext,
    /// The job so far. Its `roles` are the finished ones, before the current role.
    pub(crate) job: JobSpec,
    /// The role that settings apply to.
    pub(crate) role: RoleSpec,
    /// The job's default name if its command is a shell line, which hides the program in one word.
    name_from_shell_line: Option<String>,
}

impl JobBuilder {
    pub fn new(context: SubmitContext) -> Self {
        Self::based_on(context, JobSpec::default())
    }

    /// Continues from a job that has no roles yet.
    pub fn based_on(context: SubmitContext, job: JobSpec) -> Self {
        Self { context, job, role: RoleSpec::default(), name_from_shell_line: None }
    }

    /// Replaces the current role.
    pub fn first_role(&mut self, role: RoleSpec) {
        self.role = role;
    }

    /// Finishes the current role, and starts another.
    pub fn next_role(&mut self, role: RoleSpec) {
        let finished = std::mem::replace(&mut self.role, role);
        self.job.roles.push(finished);
    }

    /// Runs `change` with each role in turn as the current one.
    pub(crate) fn for_each_role(
        &mut self,
        change: impl Fn(&mut Self) -> Result<(), UserError>,
    ) -> Result<(), UserError> {
        for position in 0..self.job.roles.len() {
            std::mem::swap(&mut self.role, &mut self.job.roles[position]);
            let result = change(self);
            std::mem::swap(&mut self.role, &mut self.job.roles[position]);
            result?;
        }
        change(self)
    }

    pub fn require_one_role(&self) -> Result<(), UserError> {
        if self.job.roles.is_empty() {
            return Ok(());
        }
        Err(UserError::new("the job has several roles, and this is of one")
            .hint("set it under that role in the job file"))
    }

    /// Makes the job an interactive shell.
    pub fn make_shell(&mut self) {
        self.job.shell = true;
    }

    /// Sets the current role's command. For a Slurm script, the words are the script's arguments.
    pub fn set_command(&mut self, command: Vec<String>) {
        if let Some(batch) = &mut self.job.slurm {
            batch.arguments = command;
            return;
        }
        self.role.command = command;
        self.name_from_shell_line = None;
    }

    /// Sets the current role's command to a line that `/bin/sh` runs.
    pub(crate) fn set_shell_line(&mut self, line: &str) -> Result<(), UserError> {
        spec::check_argument(line)?;
        if self.name_from_shell_line.is_none() {
            self.name_from_shell_line = Some(spec::name_of_shell_line(line));
        }
        self.role.command = ["/bin/sh", "-c", line.trim()].map(str::to_owned).into();
        Ok(())
    }

    pub fn set_variable(&mut self, name: &str, value: &str) -> Result<(), UserError> {
        environment::check_stated(name, value)?;
        self.role.env.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    /// Adds a mount, or replaces the one with the same target.
    pub(crate) fn add_mount(&mut self, mut mount: Mount) -> Result<(), UserError> {
        if mount.target == mount.source || mount.target.starts_with("~") {
            mount.target = self.context.resolve(&mount.target)?;
        }
        mount.source = self.context.resolve(&mount.source)?;
        directories::check_path(&mount.target)?;
        self.role.mounts.retain(|other| other.target != mount.target);
        self.role.mounts.push(mount);
        spec::check_mount_count(self.role.mounts.len())
    }

    /// Names the job if it has no name, and checks all that can be checked without a cluster.
    pub fn finish(self) -> Result<JobSpec, UserError> {
        let mut job = self.job;
        if job.name.is_empty() {
            job.name = if job.shell && self.role.command.is_empty() {
                "shell".to_owned()
            } else {
                self.name_from_shell_line.unwrap_or_else(|| spec::default_name(&self.role))
            };
        }
        job.roles.push(self.role);
        job.check()?;
        Ok(job)
    }
}
