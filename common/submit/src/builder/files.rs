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
    /// Reads `SOURCE[,to=PATH][,sha256=HEX][,unpack]`.
    ///
    /// Options are taken from the end, since a path or a URL may have commas of its own.
    pub fn parse(mut text: &'a str) -> Self {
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

/// Reads a path that is relative to the workspace, or starts with the workspace's own path.
pub(crate) fn path_in_workspace(text: &str) -> Result<InnerPath, UserError> {
    if text.is_empty() {
        return Err(UserError::new("the path is empty").hint("`.` is the whole directory"));
    }
    let inside = Path::new(text).strip_prefix(WORKSPACE).ok().and_then(Path::to_str);
    inside.unwrap_or(text).parse()
}

impl JobBuilder {
    /// Sets the repository. A ref or a secret from the job file stays when a flag gives another URL.
    pub(crate) fn set_git(&mut self, url: &str) -> Result<(), UserError> {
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

    pub(crate) fn git(&mut self) -> Result<&mut Git, UserError> {
        match &mut self.job.files.workspace {
            Some(Workspace::Git(git)) => Ok(git),
            _ => Err(UserError::new("this is only for a workspace from git")),
        }
    }

    pub(crate) fn add_input(&mut self, parts: InputParts<'_>) -> Result<(), UserError> {
        let source = self.input_source(parts.source.trim())?;
        let mut file_name = file_name_of(&source);
        if parts.unpack {
            // An archive's content goes into a directory, so the archive's name is not used.
            if let Some(name) = file_name.take() {
                check_unpackable(&name)?;
            }
        }
        let to = match (parts.to.map(str::trim), file_name.as_deref()) {
            (Some(directory), Some(name)) if directory.ends_with('/') || directory == "." => {
                path_in_workspace(&format!("{directory}/{name}"))?
            }
            (to, name) => path_in_workspace(to.or(name).unwrap_or("."))?,
        };
        let sha256 = parts.sha256.map(str::parse).transpose()?;

        let inputs = &mut self.job.files.inputs;
        inputs.push(Input { source, to, sha256, unpack: parts.unpack });
        within(inputs.len(), 0, limits::INPUTS, "the number of inputs")?;
        Ok(())
    }

    fn input_source(&self, text: &str) -> Result<Source, UserError> {
        if text.is_empty() {
            return Err(UserError::new("the input has no path, URL or job"));
        }
        if text.contains("://") {
            return Ok(Source::Url(text.parse()?));
        }
        if let Some(id) = text.strip_prefix("job:") {
            return Ok(Source::Job(id.trim().parse()?));
        }
        Ok(Source::Upload(Upload { path: self.context.resolve(text)?, bundle: None }))
    }

    pub(crate) fn set_checkpoint(&mut self, text: &str) -> Result<(), UserError> {
        let path = Path::new(text);
        let is_shared = text.starts_with(['/', '~']) && !path.starts_with(WORKSPACE);
        let checkpoint = if is_shared {
            Checkpoint::Shared(self.context.resolve(path)?)
        } else {
            Checkpoint::Relative(path_in_workspace(text)?)
        };
        self.job.files.checkpoint = Some(checkpoint);
        Ok(())
    }
}

fn file_name_of(source: &Source) -> Option<String> {
    match source {
        Source::Url(url) => url.file_name().map(String::from),
        Source::Upload(upload) => upload.path.file_name()?.to_str().map(String::from),
        Source::Job(_) => None,
    }
}

/// Refuses an archive that its name shows to be in a format that nodes cannot unpack.
fn check_unpackable(file_name: &str) -> Result<(), UserError> {
    let file_name = file_name.to_lowercase();
    for extension in [".zip", ".xz", ".bz2", ".zst", ".7z"] {
        if file_name.ends_with(extension) {
            let message = format!("`unpack` takes tar, gzipped or not, and no {extension}");
            return Err(UserError::new(message).hint("unpack it in the job's command"));
        }
    }
    Ok(())
}
