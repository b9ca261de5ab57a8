//! The files that a job is given, and those that it leaves.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        error::{UserError, quoted},
        ids::{JobId, SecretName},
        limits,
        url::{WebUrl, redact_urls},
    },
    job::{
        bundle::{Bundle, Digest},
        directories,
        spec::{RoleSpec, within},
    },
};

/// Where an attempt finds its own copy of the job's files.
pub const WORKSPACE: &str = "/workspace";

/// A path that stays inside the directory that it starts from. It is empty for that directory itself.
#[derive(
    Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(try_from = "String", into = "String")]
#[schema(value_type = String)]
pub struct InnerPath(PathBuf);

fn filled(path: &Path, job: &str, index: &str) -> PathBuf {
    path.to_string_lossy().replace("%j", job).replace("%a", index).into()
}

impl InnerPath {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The path with the job's id for `%j`, and the task's index for `%a`.
    pub fn filled(&self, job: &str, index: &str) -> Self {
        Self(filled(&self.0, job, index))
    }

    #[must_use]
    pub fn join(&self, rest: &Self) -> Self {
        Self(self.0.iter().chain(&rest.0).collect())
    }

    /// Whether the path is the starting directory itself.
    pub fn is_top(&self) -> bool {
        self.0.as_os_str().is_empty()
    }
}

impl FromStr for InnerPath {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let parts = Path::new(text).components().filter(|part| *part != Component::CurDir);
        if text.starts_with("~/") || parts.clone().any(|part| !matches!(part, Component::Normal(_)))
        {
            return Err(UserError::new(format!(
                "{} leads outside the job's directory",
                quoted(text)
            ))
            .hint("write a relative path with no `..`, such as `results/`"));
        }
        let path = PathBuf::from_iter(parts);
        directories::check_path(&Path::new("/").join(&path)).map(|()| Self(path))
    }
}

stored_as_text!(InnerPath);

impl fmt::Display for InnerPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_top() { f.write_str(".") } else { self.0.display().fmt(f) }
    }
}

/// The files that a job is given, and those that it leaves.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Files {
    pub workspace: Option<Workspace>,
    /// Further files, which are put into the workspace in order.
    pub inputs: Vec<Input>,
    /// Files and directories that are collected when an attempt ends, however it ends. They may have `*`.
    /// With none, whatever the job creates or changes in its workspace is collected.
    pub outputs: Vec<InnerPath>,
    pub checkpoint: Option<Checkpoint>,
}

/// Where the directory that a job starts in comes from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Workspace {
    Git(Git),
    Upload(Upload),
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Git {
    pub url: String,
    /// A branch, a tag or a commit. If null, the repository's default branch.
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    /// The commit that `ref` named at submission, so that every attempt runs the same code.
    pub commit: Option<String>,
    /// The user's secret that holds `USER:PASSWORD` or a token, for HTTPS.
    pub secret: Option<SecretName>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Upload {
    /// Where the files are on the submitter's machine.
    #[schema(value_type = String)]
    pub path: PathBuf,
    /// The files in the store. Null only in a dry run.
    pub bundle: Option<Bundle>,
}

/// A file or directory that is put into the workspace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub source: Source,
    pub to: InnerPath,
    pub sha256: Option<Digest>,
    /// Whether the input is a tar archive, gzipped or not, to be unpacked into the directory `to`.
    #[serde(default)]
    pub unpack: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// An upload. Its bundle holds the file or directory under the name `content`.
    Upload(Upload),
    Url(WebUrl),
    /// The outputs of one of the same user's jobs.
    Job(JobId),
}

/// The name of an uploaded input inside its bundle. It is fixed, so that equal files make equal bundles
/// whatever they are called.
pub const CONTENT: &str = "content";

/// The directory that survives from one attempt to the next.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Checkpoint {
    /// A directory under the working directory. In a workspace, the store carries it between attempts.
    Relative(InnerPath),
    /// A directory on a mount that every node has. `%j` is the id of the job, or of the one that it retries.
    #[schema(value_type = String)]
    Shared(PathBuf),
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Relative(path) => path.fmt(f),
            Self::Shared(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Upload(upload) => upload.path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
            Self::Job(job) => write!(f, "the outputs of job {job}"),
        }
    }
}

impl fmt::Display for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Upload(upload) => write!(f, "uploaded from {}", upload.path.display()),
            Self::Git(git) => {
                git.fmt(f)?;
                if let Some(name) = &git.reference {
                    write!(f, " at {name}")?;
                }
                if let Some(commit) = &git.commit {
                    write!(f, " ({commit})")?;
                }
                Ok(())
            }
        }
    }
}

/// Writes the URL without any login that it has.
impl fmt::Display for Git {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.url.parse::<WebUrl>() {
            Ok(url) => url.fmt(f),
            Err(_) => f.write_str(&self.url),
        }
    }
}

impl Git {
    /// Where the repository is, if that is a directory on the node.
    pub fn directory(&self) -> Option<&Path> {
        Some(Path::new(self.url.strip_prefix("file://").unwrap_or(&self.url)))
            .filter(|path| path.is_absolute())
    }

    /// Takes the repository's path out of a message, since the path may hold a token. A directory on
    /// the node stays.
    pub fn redact(&self, message: &str) -> String {
        let path = match self.url.split_once("://") {
            Some((_, rest)) => rest.split_once('/').map(|(_, path)| path),
            None => self.url.split_once(':').map(|(_, path)| path),
        };
        let message = redact_urls(message);
        match path {
            Some(path) if !path.is_empty() && self.directory().is_none() => {
                message.replace(path, "...")
            }
            _ => message,
        }
    }

    /// Whether the job names one commit, and not a branch or a tag that may move.
    pub fn is_pinned(&self) -> bool {
        let is_commit = |name: &str| name.len() >= 7 && name.chars().all(|c| c.is_ascii_hexdigit());
        self.commit.is_some() || self.reference.as_deref().is_some_and(is_commit)
    }

    pub fn check_url(&self) -> Result<(), UserError> {
        let url = self.url.as_str();
        let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
        let authority = rest.split('/').next().unwrap_or_default();
        if url.starts_with('-') || authority.split('@').any(|part| part.starts_with('-')) {
            return Err(UserError::new(format!(
                "the git URL {} looks like an option",
                quoted(url)
            )));
        }
        let is_known = match scheme {
            "https" | "http" | "ssh" | "git" => true,
            "" if authority.contains(':') => !url.contains("::"),
            _ => self.directory().is_some_and(|path| directories::check_path(path).is_ok()),
        };
        if is_known && url.len() <= limits::URL_BYTES && !url.contains(char::is_control) {
            return Ok(());
        }
        Err(UserError::new(format!("{} is not a git URL", quoted(url)))
            .hint("write `https://HOST/PATH`, `git@HOST:PATH`, or an absolute path on the nodes"))
    }

    pub fn check_reference(name: &str) -> Result<(), UserError> {
        if name.starts_with('-') {
            return Err(UserError::new(format!(
                "the git ref {} looks like an option",
                quoted(name)
            )));
        }
        let is_odd = |c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c);
        if name.is_empty()
            || name.len() > 256
            || name.starts_with('+')
            || name.contains(is_odd)
            || name.contains("..")
        {
            return Err(UserError::new(format!(
                "{} is not a branch, a tag or a commit",
                quoted(name)
            )));
        }
        Ok(())
    }
}

impl Files {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn git(&self) -> Option<&Git> {
        match &self.workspace {
            Some(Workspace::Git(git)) => Some(git),
            _ => None,
        }
    }

    /// Whether the job brings files, and so starts in its workspace.
    pub fn needs_workspace(&self) -> bool {
        self.workspace.is_some() || !self.inputs.is_empty()
    }

    /// The directory that a role's outputs and checkpoint are in, unless that is its workspace.
    pub fn shared_base<'a>(&self, role: &'a RoleSpec) -> Option<&'a Path> {
        if self.needs_workspace() { None } else { role.workdir.as_deref() }
    }

    /// Where [`Self::shared_base`] is on a node. The role may see it through one of its mounts.
    pub fn shared_base_on_node(&self, role: &RoleSpec) -> Option<PathBuf> {
        let base = self.shared_base(role)?;
        let through_mounts = role.mounts.iter().filter_map(|mount| {
            let inside = base.strip_prefix(&mount.target).ok()?;
            Some((&mount.target, mount.source.iter().chain(inside).collect()))
        });
        Some(through_mounts.max().map_or_else(|| base.to_owned(), |(_, path)| path))
    }

    /// Whether a job with these roles may leave outputs in the store.
    pub fn collects_outputs(&self, roles: &[RoleSpec]) -> bool {
        !self.outputs.is_empty() || roles.iter().any(|role| self.has_workspace(role))
    }

    pub fn has_workspace(&self, role: &RoleSpec) -> bool {
        !self.is_empty() && self.shared_base(role).is_none()
    }

    /// The files of one task, with `%j` and `%a` filled in. In a shared directory, each task of an array
    /// gets its own checkpoint. `first_job` is the job that this one retries, or else this one.
    pub fn of_task(
        &self,
        job: JobId,
        first_job: JobId,
        role: &RoleSpec,
        index: u32,
        is_array: bool,
    ) -> Self {
        let first_job = first_job.to_string();
        let index = index.to_string();
        let fill = |path: &Path, is_shared: bool| {
            if is_array && is_shared && !path.to_string_lossy().contains("%a") {
                filled(path, &first_job, &index).join(&index)
            } else {
                filled(path, &first_job, &index)
            }
        };
        let checkpoint = self.checkpoint.as_ref().map(|checkpoint| match checkpoint {
            Checkpoint::Shared(path) => Checkpoint::Shared(fill(path, true)),
            Checkpoint::Relative(path) => {
                Checkpoint::Relative(InnerPath(fill(&path.0, self.shared_base(role).is_some())))
            }
        });
        let outputs =
            self.outputs.iter().map(|output| output.filled(&job.to_string(), &index)).collect();
        Self { outputs, checkpoint, ..self.clone() }
    }

    pub fn uploads_mut(&mut self) -> impl Iterator<Item = &mut Upload> {
        let workspace = self.workspace.iter_mut().filter_map(|workspace| match workspace {
            Workspace::Upload(upload) => Some(upload),
            Workspace::Git(_) => None,
        });
        workspace.chain(self.inputs.iter_mut().filter_map(|input| match &mut input.source {
            Source::Upload(upload) => Some(upload),
            _ => None,
        }))
    }

    pub fn uploads(&self) -> Vec<Upload> {
        self.clone().uploads_mut().map(|upload| upload.clone()).collect()
    }

    pub fn source_jobs(&self) -> impl Iterator<Item = JobId> {
        self.inputs.iter().filter_map(|input| match input.source {
            Source::Job(job) => Some(job),
            _ => None,
        })
    }

    pub fn check(&self, roles: &[RoleSpec]) -> Result<(), UserError> {
        within(self.inputs.len(), 0, limits::INPUTS, "the number of inputs")?;
        within(self.outputs.len(), 0, limits::OUTPUTS, "the number of outputs")?;
        if let Some(Workspace::Git(git)) = &self.workspace {
            git.check_url()?;
            for name in git.reference.iter().chain(&git.commit) {
                Git::check_reference(name)?;
            }
        }
        for (position, input) in self.inputs.iter().enumerate() {
            input.check(&self.inputs[..position]).map_err(|error| error.at(&input.source))?;
        }
        match &self.checkpoint {
            Some(Checkpoint::Shared(directory)) => directories::check_path(directory)?,
            Some(Checkpoint::Relative(directory)) if directory.is_top() => {
                return Err(UserError::new("the checkpoint needs a directory of its own"));
            }
            _ => {}
        }
        let mut mounts = roles.iter().flat_map(|role| &role.mounts);
        if !self.is_empty() && mounts.any(|mount| mount.target == Path::new(WORKSPACE)) {
            return Err(UserError::new(format!(
                "{WORKSPACE} holds the job's files, so nothing can be mounted there"
            )));
        }
        Ok(())
    }
}

impl Input {
    /// Whether `to` is the input's own name. Archives and a job's outputs are merged into `to` instead.
    fn takes_a_name(&self) -> bool {
        !self.unpack && !matches!(self.source, Source::Job(_))
    }

    fn check(&self, earlier: &[Input]) -> Result<(), UserError> {
        if matches!(self.source, Source::Job(_)) && (self.unpack || self.sha256.is_some()) {
            return Err(UserError::new(
                "a job's outputs are no single file, to check or to unpack",
            ));
        }
        if !self.takes_a_name() {
            return Ok(());
        }
        if self.to.is_top() {
            return Err(UserError::new("it needs a name; give one with `to`"));
        }
        if earlier.iter().any(|other| other.takes_a_name() && other.to == self.to) {
            return Err(UserError::new("another input has the same name; give one with `to`"));
        }
        Ok(())
    }
}
