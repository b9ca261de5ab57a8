//! The settings for a job's workspace, inputs and checkpoint.

use std::path::Path;

use super::Draft;
use crate::{
    files::{Checkpoint, Git, InnerPath, Input, Source, Upload, WORKSPACE, Workspace},
    limits,
    mistake::Mistake,
    spec::within,
};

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
pub(super) fn in_workspace(text: &str) -> Result<InnerPath, Mistake> {
    if text.is_empty() {
        return Err(Mistake::new("the path is empty").hint("`.` is the whole folder"));
    }
    Path::new(text).strip_prefix(WORKSPACE).ok().and_then(Path::to_str).unwrap_or(text).parse()
}

impl Draft {
    /// A flag's URL keeps the file's ref and secret.
    pub(super) fn set_git(&mut self, url: &str) -> Result<(), Mistake> {
        let url = match url.starts_with(['.', '~']) {
            true => self.whereabouts.resolve(Path::new(url))?.display().to_string(),
            false => url.to_owned(),
        };
        let git = Git { url, ..self.git().cloned().unwrap_or_default() };
        git.check_url()?;
        self.job.files.workspace = Some(Workspace::Git(git));
        Ok(())
    }

    pub(super) fn git(&mut self) -> Result<&mut Git, Mistake> {
        match &mut self.job.files.workspace {
            Some(Workspace::Git(git)) => Ok(git),
            _ => Err(Mistake::new("this is only for a workspace from git")),
        }
    }

    pub(crate) fn add_input(
        &mut self,
        InputParts { source, to, sha256, unpack }: InputParts<'_>,
    ) -> Result<(), Mistake> {
        let source = match source.trim() {
            "" => return Err(Mistake::new("the input has no path, URL or job")),
            url if url.contains("://") => Source::Url(url.parse()?),
            text => match text.strip_prefix("job:") {
                Some(id) => Source::Job(id.trim().parse()?),
                None => Source::Upload(Upload {
                    path: self.whereabouts.resolve(Path::new(text))?,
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
            return Err(Mistake::new(format!("`unpack` takes tar, gzipped or not, and no {kind}"))
                .hint("unpack it in the job's command"));
        }
        let own_name = own_name.as_deref().filter(|_| !unpack);
        let to = match (to.map(str::trim), own_name) {
            (Some(folder), Some(name)) if folder.ends_with('/') || folder == "." => {
                in_workspace(&format!("{folder}/{name}"))?
            }
            (to, name) => in_workspace(to.or(name).unwrap_or("."))?,
        };
        let inputs = &mut self.job.files.inputs;
        inputs.push(Input { source, to, sha256: sha256.map(str::parse).transpose()?, unpack });
        within(inputs.len(), 0, limits::INPUTS, "the number of inputs").map(drop)
    }

    pub(super) fn set_checkpoint(&mut self, text: &str) -> Result<(), Mistake> {
        let path = Path::new(text);
        self.job.files.checkpoint =
            Some(match text.starts_with(['/', '~']) && !path.starts_with(WORKSPACE) {
                true => Checkpoint::Shared(self.whereabouts.resolve(path)?),
                false => Checkpoint::Relative(in_workspace(text)?),
            });
        Ok(())
    }
}
