//! The settings for a job's workspace, inputs and checkpoint.

use std::path::Path;

use remuda_common::{
    base::{error::UserError, limits},
    job::{
        files::{Checkpoint, Git, InnerPath, Input, Source, Upload, WORKSPACE, Workspace},
        spec::within,
    },
};

use super::JobBuilder;

/// An input as it was typed.
#[derive(Default)]
pub(crate) struct InputParts<'a> {
    /// A path, a URL, or `job:ID`.
    pub source: String,
    pub to: Option<&'a str>,
    pub sha256: Option<&'a str>,
    pub unpack: bool,
}

impl<'a> InputParts<'a> {
    /// Options are taken from the end, since a path or a URL may have commas of its own.
    pub fn of_flag(mut text: &'a str) -> Self {
        let mut parts = Self::default();
        while let Some((rest, option)) = text.rsplit_once(',') {
            match option.split_once('=') {
                Some(("to", path)) => parts.to = Some(path),
                Some(("sha256", digest)) => parts.sha256 = Some(digest),
                None if option == "unpack" => parts.unpack = true,
                _ => break,
            }
            text = rest;
        }
        Self { source: text.to_owned(), ..parts }
    }
}

/// Its whole path there will do too.
pub(super) fn in_workspace(text: &str) -> Result<InnerPath, UserError> {
    if text.is_empty() {
        return Err(UserError::new("the path is empty").hint("`.` is the whole folder"));
    }
    Path::new(text).strip_prefix(WORKSPACE).ok().and_then(Path::to_str).unwrap_or(text).parse()
}

impl JobBuilder {
    /// A flag's URL keeps the file's ref and secret.
    pub(super) fn set_git(&mut self, url: &str) -> Result<(), UserError> {
        let url = if url.starts_with(['.', '~']) {
            self.context.resolve(Path::new(url))?.display().to_string()
        } else {
            url.to_owned()
        };
        let git = Git { url, ..self.git().cloned().unwrap_or_default() };
        git.check_url()?;
        self.job.files.workspace = Some(Workspace::Git(git));
        Ok(())
    }

    pub(super) fn git(&mut self) -> Result<&mut Git, UserError> {
        match &mut self.job.files.workspace {
            Some(Workspace::Git(git)) => Ok(git),
            _ => Err(UserError::new("this is only for a workspace from git")),
        }
    }

    pub(crate) fn add_input(
        &mut self,
        InputParts { source, to, sha256, unpack }: InputParts<'_>,
    ) -> Result<(), UserError> {
        let source = match source.trim() {
            "" => return Err(UserError::new("the input has no path, URL or job")),
            url if url.contains("://") => Source::Url(url.parse()?),
            text => match text.strip_prefix("job:") {
                Some(id) => Source::Job(id.trim().parse()?),
                None => Source::Upload(Upload {
                    path: self.context.resolve(Path::new(text))?,
                    bundle: None,
                }),
            },
        };
        let own_name = match &source {
            Source::Url(url) => url.file_name(),
            Source::Upload(upload) => {
                upload.path.file_name().and_then(|name| name.to_str()).map(Into::into)
            }
            Source::Job(_) => None,
        };
        let ends_with =
            |end: &str| own_name.as_ref().is_some_and(|name| name.to_lowercase().ends_with(end));
        if let Some(kind) =
            [".zip", ".xz", ".bz2", ".zst", ".7z"].into_iter().find(|end| unpack && ends_with(end))
        {
            return Err(UserError::new(format!(
                "`unpack` takes tar, gzipped or not, and no {kind}"
            ))
            .hint("unpack it in the job's command"));
        }
        let own_name = own_name.as_deref().filter(|_| !unpack);
        let to = match (to.map(str::trim), own_name) {
            (Some(directory), Some(name)) if directory.ends_with('/') || directory == "." => {
                in_workspace(&format!("{directory}/{name}"))?
            }
            (to, name) => in_workspace(to.or(name).unwrap_or("."))?,
        };
        let inputs = &mut self.job.files.inputs;
        inputs.push(Input { source, to, sha256: sha256.map(str::parse).transpose()?, unpack });
        within(inputs.len(), 0, limits::INPUTS, "the number of inputs").map(drop)
    }

    pub(super) fn set_checkpoint(&mut self, text: &str) -> Result<(), UserError> {
        let path = Path::new(text);
        self.job.files.checkpoint =
            Some(if text.starts_with(['/', '~']) && !path.starts_with(WORKSPACE) {
                Checkpoint::Shared(self.context.resolve(path)?)
            } else {
                Checkpoint::Relative(in_workspace(text)?)
            });
        Ok(())
    }
}
