//! An attempt's files: fetched before it starts, and sent to the store when it has ended. They are
//! read and written with their user's permissions.

mod cache;
mod git;
mod inputs;
mod saving;
mod staging;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use remuda_bundles::Error;
use remuda_common::{
    base::units::{Bytes, Seconds},
    job::spec::Identity,
};

pub(crate) use self::{
    cache::Cache,
    saving::{plan_saving, save},
    staging::{Borrowed, stage},
};
use crate::{
    Node, off_thread,
    state_dir::{UNSAVED, free_space, remove_tree},
    user::account::Account,
};

const UNSAVED_KEPT: Seconds = Seconds::days(7);

/// A workspace, and whose it is.
#[derive(Clone)]
struct Desk {
    user: Identity,
    folder: PathBuf,
}

impl Desk {
    /// `work` has the workspace for its working directory. This blocks.
    fn work<T: Send>(&self, work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
        Account::look_up(&self.user)?.act_in(&File::open(&self.folder)?, work)?
    }
}

pub(crate) async fn forget_unsaved(node: &Arc<Node>) -> anyhow::Result<()> {
    loop {
        let directory = node.store.root.join(UNSAVED);
        let least_free = node.config.limits.least_free_disk + Bytes::gib(1);
        let removed = off_thread(move || {
            let dated = |entry: io::Result<fs::DirEntry>| {
                entry.and_then(|entry| Ok((entry.metadata()?.modified()?, entry.path())))
            };
            for (since, path) in
                fs::read_dir(&directory)?.map(dated).collect::<io::Result<BTreeSet<_>>>()?
            {
                if since.elapsed().is_ok_and(|age| age > UNSAVED_KEPT.duration())
                    || free_space(&directory)? < least_free
                {
                    tracing::info!("removing {}, for its age or for lack of room", path.display());
                    remove_tree(&path)?;
                }
            }
            io::Result::Ok(())
        });
        if let Err(error) = removed.await {
            tracing::warn!("cannot remove old workspaces: {error}");
        }
        tokio::time::sleep(Duration::from_secs(60)).await;
    }
}
