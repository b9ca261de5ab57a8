//! Runs the admin's scripts before and after each attempt. They get no text of the user's choosing.

use std::{fs, io, path::PathBuf};

use remuda_client::files::{PRIVATE, if_present, replace};
use remuda_common::{
    base::{error::excerpt, ids::NodeName, limits::DETAIL_CHARACTERS},
    job::{ending::Exit, environment::Environment},
    protocol::agent::{Assignment, Ended, Launch, Progress},
};
use serde::{Deserialize, Serialize};

use crate::{
    base::{off_thread, shell},
    config::Scripts,
    failure::Failure,
    runtime::{OnProgress, comma_separated},
    state_dir::AttemptDirectory,
};

/// This is on disk from before the prolog until after the epilog, so that a restart skips neither.
#[derive(Clone, Serialize, Deserialize)]
struct ScriptState {
    env: Environment,
    #[serde(rename = "is_prepared")]
    has_prolog_run: bool,
}

async fn load(path: PathBuf) -> io::Result<Option<ScriptState>> {
    let content = off_thread(move || if_present(fs::read(path))).await?;
    Ok(content.map(|content| serde_json::from_slice(&content)).transpose()?)
}

async fn save(path: PathBuf, state: ScriptState) -> io::Result<()> {
    off_thread(move || {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        replace(&path, &serde_json::to_vec(&state)?, PRIVATE)
    })
    .await
}

/// The variables that both scripts get.
pub fn variables(node: &NodeName, assignment: &Assignment, launch: &Launch) -> Environment {
    let id = assignment.id;
    let variables = [
        ("NODE", node.to_string()),
        ("JOB_ID", id.job.to_string()),
        ("ROLE", launch.role.name.to_string()),
        ("TASK_INDEX", launch.index.to_string()),
        ("ATTEMPT", id.number.to_string()),
        ("GPUS", comma_separated(&assignment.gpus)),
        ("USER", launch.user.name.to_string()),
        ("UID", launch.user.uid.to_string()),
        ("GID", launch.user.gid.to_string()),
    ];
    variables.map(|(name, value)| (format!("REMUDA_{name}"), value)).into()
}

pub async fn run_prolog(
    scripts: &Scripts,
    directory: &AttemptDirectory,
    env: Environment,
    on_progress: OnProgress<'_>,
) -> Result<(), Failure> {
    if scripts.before.is_none() && scripts.after.is_none() {
        return Ok(());
    }
    let path = directory.scripts_file();
    if load(path.clone()).await?.is_some_and(|state| state.has_prolog_run) {
        return Ok(());
    }
    let state = ScriptState { env, has_prolog_run: false };
    save(path.clone(), state.clone()).await?;
    if let Some(command) = &scripts.before {
        on_progress(Progress::RunningScript);
        if let Err(error) = shell::run(command, &state.env, scripts.deadline).await {
            return Err(Failure::Node(format!("its script before an attempt failed: {error:#}")));
        }
    }
    Ok(save(path, ScriptState { has_prolog_run: true, ..state }).await?)
}

/// The attempt keeps its GPUs until this has ended. A failure is recorded in `ended`.
pub async fn run_epilog(scripts: &Scripts, directory: &AttemptDirectory, ended: &mut Ended) {
    if let Err(error) = try_epilog(scripts, directory.scripts_file(), &ended.exit).await {
        let failure = format!("its script after job {} failed: {error:#}", directory.id.job);
        ended.script_failure = Some(excerpt(&failure, DETAIL_CHARACTERS));
    }
}

async fn try_epilog(scripts: &Scripts, path: PathBuf, exit: &Exit) -> anyhow::Result<()> {
    let Some(ScriptState { mut env, .. }) = load(path.clone()).await? else { return Ok(()) };
    if let Exit::Finished { code, .. } | Exit::OutOfMemory { code } = exit {
        env.insert("REMUDA_EXIT_CODE".to_owned(), code.to_string());
    }
    if let Some(command) = &scripts.after {
        shell::run(command, &env, scripts.deadline).await?;
    }
    Ok(off_thread(move || fs::remove_file(path)).await?)
}
