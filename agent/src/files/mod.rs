//! An attempt's files: fetched before it starts, and uploaded to the store when it has ended. They are
//! read and written with their user's permissions.

mod cache;
mod git;
mod inputs;
mod staging;
mod trace;
pub mod unsaved;
mod upload_outputs;

use std::{fs::File, path::PathBuf, sync::Arc};

use remuda_bundles::Error;
use remuda_client::Credential;
use remuda_common::{
    base::{ids::NodeName, units::Seconds},
    job::spec::Identity,
};
use tokio::sync::{Semaphore, watch};

pub use self::{
    cache::Cache,
    staging::{PeerCheckpointFiles, stage},
    trace::Trace,
    upload_outputs::{plan_upload, upload},
};
use crate::user::Account;

/// Each transfer to or from the store holds a few chunks in memory.
const MAX_CONCURRENT_TRANSFERS: usize = 8;

/// What the transfers of all attempts on this node share.
pub struct Transfers {
    node: NodeName,
    cache: Arc<Cache>,
    permits: Semaphore,
    /// The paths that no job may read.
    hidden: Vec<PathBuf>,
    /// A download fails if it makes no progress for this long.
    stall_timeout: Seconds,
    /// The credential has the current list of heads.
    credential: watch::Receiver<Credential>,
}

impl Transfers {
    pub fn new(
        cache: Arc<Cache>,
        hidden: Vec<PathBuf>,
        stall_timeout: Seconds,
        credential: watch::Receiver<Credential>,
    ) -> Self {
        let node = credential.borrow().name.clone();
        let permits = Semaphore::new(MAX_CONCURRENT_TRANSFERS);
        Self { node, cache, permits, hidden, stall_timeout, credential }
    }
}

/// An attempt's workspace directory, and the user who owns it.
#[derive(Clone)]
struct Workspace {
    user: Identity,
    directory: PathBuf,
}

impl Workspace {
    /// Runs `work` as the user, with the workspace as its working directory. This blocks.
    fn run<T: Send>(&self, work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
        Account::look_up(&self.user)?.run_in(&File::open(&self.directory)?, work)?
    }
}
