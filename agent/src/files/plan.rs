//! What is to be saved of an attempt. The plan is kept on disk, since the agent may restart before the
//! attempt ends.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use remuda_client::files::if_present;
use remuda_common::{
    base::units::Bytes,
    job::{
        directories::AllowList,
        files::{Checkpoint, InnerPath, WORKSPACE},
        spec::Identity,
    },
    protocol::agent::{ApiEndpoint, Launch},
};
use serde::{Deserialize, Serialize};

use super::PeerCheckpointFiles;
use crate::{failure::Failure, state_dir::AttemptDirectory};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    pub user: Identity,
    pub link: ApiEndpoint,
    pub is_traced: bool,
    /// The shared directory that has the files, with the job's allow-list. `None` means the workspace.
    pub shared: Option<(PathBuf, AllowList)>,
    /// The path of that directory inside the container.
    pub seen_as: PathBuf,
    /// With none, the outputs are all that the attempt has written in its workspace.
    pub outputs: Vec<InnerPath>,
    /// The checkpoint's directory, and its max size.
    pub checkpoint: Option<(InnerPath, Bytes)>,
    /// The name under which the outputs take a checkpoint that may be half-written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unverified_checkpoint: Option<PathBuf>,
    #[serde(rename = "borrowed")]
    pub peer_files: PeerCheckpointFiles,
    #[serde(default)]
    pub is_in_gang: bool,
    pub owes_outputs: bool,
    /// An earlier attempt may have left outputs.
    pub is_repeated: bool,
    /// When staging ended. A file in the workspace that has not changed since then is an input.
    pub staged_at: Option<SystemTime>,
    /// The paths in the workspace at which the runtime mounts something.
    #[serde(default)]
    pub mount_points: Vec<PathBuf>,
}

impl Plan {
    /// Returns `None` if the attempt has nothing to save. This blocks.
    pub fn load(directory: &AttemptDirectory) -> io::Result<Option<Self>> {
        let json = if_present(fs::read(directory.upload_plan_file()))?;
        Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?)
    }
}

/// Writes the attempt's upload plan. `on_node` says where a path in the container really is. This blocks.
pub fn plan_upload(
    directory: &AttemptDirectory,
    launch: &Launch,
    on_node: impl Fn(&Path) -> Option<PathBuf>,
    peer_files: &PeerCheckpointFiles,
) -> Result<(), Failure> {
    let Some(staging) = &launch.staging else { return Ok(()) };
    let files = &staging.files;
    let base = staging.files.shared_base(&launch.role);
    let checkpoint = match &files.checkpoint {
        Some(Checkpoint::Relative(directory)) if base.is_none() => {
            Some((directory.clone(), staging.largest_checkpoint))
        }
        _ => None,
    };
    if files.outputs.is_empty() && base.is_some() {
        return Ok(());
    }
    let mut shared = None;
    if let Some(base) = base {
        let lacking = || Failure::Job(format!("this node lacks {}", base.display()));
        shared = Some((on_node(base).ok_or_else(lacking)?, launch.allowed.clone()));
    }
    let targets = launch.role.mounts.iter().map(|mount| &mount.target);
    let mount_points = targets.filter_map(|target| target.strip_prefix(WORKSPACE).ok());
    let plan = Plan {
        user: launch.user.clone(),
        link: launch.endpoint.clone(),
        is_traced: launch.is_traced,
        shared,
        seen_as: base.unwrap_or(WORKSPACE.as_ref()).to_owned(),
        outputs: files.outputs.clone(),
        checkpoint,
        unverified_checkpoint: None,
        peer_files: peer_files.clone(),
        is_in_gang: staging.is_in_gang,
        owes_outputs: staging.must_produce_outputs,
        is_repeated: directory.id.number > 1,
        staged_at: base.is_none().then(SystemTime::now),
        mount_points: mount_points.map(Path::to_owned).collect(),
    };
    let file = File::create(directory.upload_plan_file())?;
    io::Write::write_all(&mut &file, &serde_json::to_vec(&plan).map_err(io::Error::other)?)?;
    // The plan must survive a power cut, since what the attempt has left is still to be uploaded then.
    Ok(file.sync_all()?)
}
