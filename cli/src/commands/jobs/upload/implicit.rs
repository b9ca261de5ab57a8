//! Decides whether to upload the current directory although nobody asked for that: the job names a file
//! in it, and the nodes do not have it.

use std::{
    env,
    path::{Path, PathBuf},
};

use remuda_client::{Client, Error, routes};
use remuda_common::{api::submission::Submission, job::spec::JobSpec};

use crate::output;

/// A directory that a job would fail without.
pub struct NeededDirectory {
    pub path: PathBuf,
    /// The file in the directory that the job names, as the job spells it.
    pub file: String,
}

/// A path without its leading `./`.
pub fn without_dot(path: &str) -> &Path {
    Path::new(path).strip_prefix(".").unwrap_or(Path::new(path))
}

/// Everything in a job's commands and script that might be a path, the likeliest first.
fn possible_paths(job: &JobSpec) -> Vec<String> {
    let arguments: Vec<&str> =
        job.roles.iter().flat_map(|role| &role.command).map(String::as_str).collect();
    let mut texts = arguments.clone();
    if let Some(batch) = &job.slurm {
        texts.extend(batch.script.lines().filter(|line| !line.trim_start().starts_with('#')));
    }
    let is_separator = |c: char| c.is_whitespace() || "=\"';<()".contains(c);
    let words: Vec<&str> = texts
        .iter()
        .flat_map(|text| text.split(is_separator))
        .filter(|word| !word.is_empty())
        .collect();

    // Whole arguments count too, since a file's name may have spaces.
    let mut paths: Vec<String> = arguments.iter().chain(&words).map(ToString::to_string).collect();
    for pair in words.windows(2) {
        if let ["-m", module] = pair {
            let module = module.replace('.', "/");
            paths.push(format!("{module}.py"));
            paths.push(format!("{module}/__main__.py"));
        }
    }
    paths
}

/// The first file or Python module under `directory` that the job names, and does not get as an input.
/// A Slurm script expects to start in `directory`, so for a script a subdirectory counts too.
fn named_file(job: &JobSpec, directory: &Path) -> Option<String> {
    possible_paths(job).into_iter().find(|word| {
        let path = without_dot(word);
        let is_input = job
            .files
            .inputs
            .iter()
            .any(|input| !input.to.is_top() && path.starts_with(input.to.path()));
        if path.is_absolute() || path.starts_with("..") || is_input {
            return false;
        }
        let full_path = directory.join(path);
        full_path.is_file()
            || (job.slurm.is_some() && full_path.is_dir() && path.file_name().is_some())
    })
}

/// The path under `directory` that shows that the job needs that directory.
fn needed_path(job: &JobSpec, directory: &Path) -> Option<String> {
    if let Some(workdir) = job.roles.iter().find_map(|role| role.workdir.as_deref()) {
        // Only a Slurm script's working directory can stand for a local one.
        let inside = workdir.strip_prefix(directory).ok()?;
        return job.slurm.is_some().then(|| Path::new(".").join(inside).display().to_string());
    }
    if let Some(file) = named_file(job, directory) {
        return Some(file);
    }
    let script = &job.slurm.as_ref()?.script;
    let names_the_directory =
        ["SLURM_SUBMIT_DIR", "$PWD", "$(pwd)"].iter().any(|name| script.contains(name));
    names_the_directory.then(|| ".".to_owned())
}

/// Asks the coordinator whether the job would start in the submitter's directory, as a shared one.
async fn is_shared(client: &Client, submission: &Submission) -> Result<bool, Error> {
    let mut trial = submission.clone();
    for role in &mut trial.job.roles {
        role.workdir = None;
    }
    Ok(client.call(routes::plan_job(&trial)).await?.shares_folder)
}

/// The directory to upload as the job's workspace, if the job has none and needs one.
pub async fn needed_directory(
    client: &Client,
    submission: &Submission,
) -> Result<Option<NeededDirectory>, Error> {
    let job = &submission.job;
    if job.files.workspace.is_some() {
        return Ok(None);
    }
    let Some(path) = submission.origin.as_ref().and_then(|origin| origin.folder.clone()) else {
        return Ok(None);
    };
    let Some(file) = needed_path(job, &path) else { return Ok(None) };
    if !job.files.needs_workspace() && is_shared(client, submission).await? {
        return Ok(None);
    }
    // A home directory would take the user's keys and tokens along.
    if env::home_dir().is_some_and(|home| home.starts_with(&path)) {
        output::note(format_args!(
            "{} is not uploaded, since it holds your whole home; `--input {file}` sends that file",
            path.display()
        ));
        return Ok(None);
    }
    Ok(Some(NeededDirectory { path, file }))
}
