//! The admin's scripts before and after each attempt. They get no text of the user's choosing.

use std::{fs, io, path::PathBuf};

use remuda_client::files::{PRIVATE, if_present, replace};
use remuda_common::{
    base::{error::excerpt, limits::DETAIL_CHARACTERS},
    job::{ending::Exit, environment::Environment},
    protocol::agent::{Assignment, Ended, Launch},
};
use serde::{Deserialize, Serialize};

use crate::{
    Node, base::shell, failure::Failure, off_thread, runtime::docker::request::comma_separated,
    state_dir::AttemptDirectory,
};

/// On disk from before the first script until after the second, so that a restart skips neither.
#[derive(Clone, Serialize, Deserialize)]
struct Due {
    env: Environment,
    is_prepared: bool,
}

async fn read(path: PathBuf) -> io::Result<Option<Due>> {
    let content = off_thread(move || if_present(fs::read(path))).await?;
    Ok(content.map(|content| serde_json::from_slice(&content)).transpose()?)
}

async fn write(path: PathBuf, due: Due) -> io::Result<()> {
    off_thread(move || {
        path.parent().map(fs::create_dir_all).transpose()?;
        replace(&path, &serde_json::to_vec(&due)?, PRIVATE)
    })
    .await
}

pub(crate) async fn before(
    node: &Node,
    assignment: &Assignment,
    launch: &Launch,
    show: impl FnOnce(),
) -> Result<(), Failure> {
    let scripts = &node.config.scripts;
    let id = assignment.id;
    let path = node.store.attempt(assignment.id).scripts();
    if (scripts.before.is_none() && scripts.after.is_none())
        || read(path.clone()).await?.is_some_and(|due| due.is_prepared)
    {
        return Ok(());
    }
    let env = [
        ("NODE", node.name.to_string()),
        ("JOB_ID", id.job.to_string()),
        ("ROLE", launch.role.name.to_string()),
        ("TASK_INDEX", launch.index.to_string()),
        ("ATTEMPT", id.number.to_string()),
        ("GPUS", comma_separated(&assignment.gpus)),
        ("USER", launch.user.name.to_string()),
        ("UID", launch.user.uid.to_string()),
        ("GID", launch.user.gid.to_string()),
    ];
    let due = Due {
        env: env.map(|(name, value)| (format!("REMUDA_{name}"), value)).into(),
        is_prepared: false,
    };
    write(path.clone(), due.clone()).await?;
    if let Some(command) = &scripts.before {
        show();
        let ran = shell::run(command, &due.env, scripts.deadline).await;
        ran.map_err(|error| {
            Failure::Node(format!("its script before an attempt failed: {error:#}"))
        })?;
    }
    Ok(write(path, Due { is_prepared: true, ..due }).await?)
}

/// The attempt keeps its GPUs until this has ended.
pub(crate) async fn after(node: &Node, directory: &AttemptDirectory, ended: &mut Ended) {
    let scripts = &node.config.scripts;
    let path = directory.scripts();
    let run = async {
        let Some(Due { mut env, .. }) = read(path.clone()).await? else { return Ok(()) };
        if let Exit::Finished { code, .. } | Exit::OutOfMemory { code } = ended.exit {
            env.insert("REMUDA_EXIT_CODE".to_owned(), code.to_string());
        }
        if let Some(command) = &scripts.after {
            shell::run(command, &env, scripts.deadline).await?;
        }
        anyhow::Ok(off_thread(move || fs::remove_file(path)).await?)
    };
    let failure = run
        .await
        .err()
        .map(|error| format!("its script after job {} failed: {error:#}", directory.id.job));
    ended.script_failure = failure.map(|failure| excerpt(&failure, DETAIL_CHARACTERS));
}
