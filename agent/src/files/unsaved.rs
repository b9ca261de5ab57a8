//! Removes the workspaces that were set aside because their results could not be uploaded.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use remuda_common::base::units::{Bytes, Seconds};

use crate::{
    base::off_thread,
    state_dir::{entries_by_age, free_space, remove_tree},
};

/// How long such a workspace is kept, if the disk has room.
pub const RETENTION: Seconds = Seconds::days(7);
/// Workspaces are removed while the free space is within this much of making the node faulty.
const FREE_SPACE_MARGIN: Bytes = Bytes::gib(1);
const INTERVAL: Duration = Duration::from_secs(60);

pub async fn expire(directory: PathBuf, min_free_disk: Bytes) -> anyhow::Result<()> {
    loop {
        let directory = directory.clone();
        let removed = off_thread(move || remove_old(&directory, min_free_disk + FREE_SPACE_MARGIN));
        if let Err(error) = removed.await {
            tracing::warn!("cannot remove old workspaces: {error}");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn remove_old(directory: &Path, min_free: Bytes) -> io::Result<()> {
    for (set_aside_at, path) in entries_by_age(directory)? {
        let has_expired = set_aside_at.elapsed().is_ok_and(|age| age > RETENTION.duration());
        if has_expired || free_space(directory)? < min_free {
            tracing::info!("removing {}, for its age or for lack of room", path.display());
            remove_tree(&path)?;
        }
    }
    Ok(())
}
