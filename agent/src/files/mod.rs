//! An attempt's files, which are read and written with their user's permissions.
//!
//! - Before the attempt starts, `staging` fetches its files, `baseline` notes what is there, and `plan`
//!   writes down what is to be saved.
//! - While it runs, `checkpoint` saves each checkpoint that the job completes.
//! - When it has ended, `upload_outputs` stores the last checkpoint and what `outputs` lists.
//! - `unsaved` keeps on the node what the store has not taken, and stores it later.

mod baseline;
mod cache;
mod checkpoint;
mod git;
mod inputs;
mod outputs;
mod plan;
mod results;
mod snapshot;
mod staging;
mod trace;
pub mod unsaved;
mod upload_outputs;

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use remuda_bundles::Error;
use remuda_client::{Credential, lock};
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        units::Seconds,
    },
    job::spec::Identity,
    protocol::agent::ApiEndpoint,
};
use tokio::sync::{Semaphore, watch};

use self::checkpoint::{completeness::Observations, renames::Renames};
pub use self::{
    cache::Cache,
    checkpoint::watcher::{look_before_stop, watch_checkpoints},
    plan::plan_upload,
    staging::{PeerCheckpointFiles, stage},
    trace::Trace,
    upload_outputs::upload,
};
use crate::{config::Limits, user::Account};

/// Each transfer to or from the store holds a few chunks in memory.
const MAX_CONCURRENT_TRANSFERS: usize = 8;

/// What the transfers of all attempts on this node share.
pub struct Transfers {
    node: NodeName,
    cache: Arc<Cache>,
    permits: Semaphore,
    /// Saves have permits of their own, so that they never hold up the start of the next job.
    saving_permits: Semaphore,
    checkpoints: Mutex<BTreeMap<AttemptId, Observations>>,
    renames: Arc<Renames>,
    /// The paths that no job may read.
    hidden: Vec<PathBuf>,
    /// A download fails if it makes no progress for this long.
    stall_timeout: Seconds,
    /// How long a workspace is kept whose results the store has not taken.
    workspace_retention: Seconds,
    /// The credential has the current list of heads.
    credential: watch::Receiver<Credential>,
}

impl Transfers {
    pub fn new(
        cache: Arc<Cache>,
        hidden: Vec<PathBuf>,
        limits: Limits,
        credential: watch::Receiver<Credential>,
    ) -> io::Result<Self> {
        let node = credential.borrow().name.clone();
        let permits = Semaphore::new(MAX_CONCURRENT_TRANSFERS);
        let saving_permits = Semaphore::new(MAX_CONCURRENT_TRANSFERS);
        let checkpoints = Mutex::default();
        Ok(Self {
            node,
            cache,
            permits,
            saving_permits,
            checkpoints,
            renames: Renames::new()?.into(),
            hidden,
            stall_timeout: limits.pull_stall,
            workspace_retention: limits.workspace_retention,
            credential,
        })
    }

    /// Reads or adds to what has been seen of an attempt's checkpoint.
    fn observe<T>(&self, attempt: AttemptId, work: impl FnOnce(&mut Observations) -> T) -> T {
        work(lock(&self.checkpoints).entry(attempt).or_default())
    }

    /// Drops what is known of an attempt that has ended.
    pub fn forget(&self, attempt: AttemptId) {
        lock(&self.checkpoints).remove(&attempt);
        self.renames.forget(attempt);
    }

    /// Where to call for an attempt now. The heads and the keys may have changed since its launch.
    pub fn endpoint(&self, launched_with: &ApiEndpoint) -> ApiEndpoint {
        self.credential.borrow().attempt_endpoint(launched_with)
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
