//! An attempt's files: fetched before it starts, and sent to the store when it has ended. They are
//! read and written with their user's permissions.

mod cache;
mod git;
mod inputs;
mod saving;
mod staging;

use std::{fs, fs::File, io, path::PathBuf, sync::Arc, time::Duration};

use remuda_bundles::Error;
use remuda_common::{spec::Identity, units::Span};

pub(crate) use self::{
    cache::Cache,
    saving::{plan_saving, save},
    staging::{Borrowed, stage},
};
use crate::{
    Node,
    account::Account,
    off_thread,
    store::{UNSAVED, remove_tree},
};

const UNSAVED_KEPT: Span = Span::days(7);

/// A workspace, and whose it is.
#[derive(Clone)]
struct Desk {
    user: Identity,
    folder: PathBuf,
}

impl Desk {
    /// `work` has the workspace for its working folder. This blocks.
    fn work<T: Send>(&self, work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
        Account::look_up(&self.user)?.act_in(&File::open(&self.folder)?, work)?
    }
}

pub(crate) async fn forget_unsaved(node: &Arc<Node>) -> anyhow::Result<()> {
    loop {
        let folder = node.store.root.join(UNSAVED);
        let removed = off_thread(move || {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                if entry
                    .metadata()?
                    .modified()?
                    .elapsed()
                    .is_ok_and(|age| age > UNSAVED_KEPT.duration())
                {
                    remove_tree(&entry.path())?;
                }
            }
            io::Result::Ok(())
        });
        if let Err(error) = removed.await {
            tracing::warn!("cannot remove old workspaces: {error}");
        }
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}
