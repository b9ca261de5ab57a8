//! The work after an attempt has ended: freeing what it held, uploading its files, and removing them.

use std::{collections::BTreeSet, sync::Arc};

use remuda_common::{
    base::ids::AttemptId,
    job::ending::Exit,
    protocol::agent::{Assignment, Ended},
};
use tokio::sync::watch;

use super::{cpusets::CpuSets, prolog_epilog};
use crate::{
    base::off_thread,
    config::Scripts,
    files::{self, Transfers},
    gpu::monitor::Probes,
    logs::KeptLogs,
    runtime::OnProgress,
    state_dir::AttemptDirectory,
};

/// Finishes the attempts of this node.
pub struct Finisher {
    pub cpusets: Arc<CpuSets>,
    pub probes: Probes,
    pub transfers: Arc<Transfers>,
    pub scripts: Scripts,
    pub kept_logs: Arc<KeptLogs>,
    /// The attempts that have ended, until their files are removed.
    pub exited: watch::Sender<BTreeSet<AttemptId>>,
}

impl Finisher {
    pub async fn on_ended(&self, assignment: &Assignment, ended: &mut Ended) {
        self.cpusets.release(assignment.id);
        self.exited.send_if_modified(|exited| exited.insert(assignment.id));
        // A failure may have come from a GPU. And the other tasks of a gang can still open this task's
        // GPUs. In both cases the GPUs are probed before another job gets them.
        let needs_probe = ended.exit != Exit::SUCCESS || assignment.is_colocated;
        if needs_probe && !assignment.gpus.is_empty() && ended.ran.is_some() {
            ended.leaves_processes = self.probes.do_processes_linger(assignment.id).await;
        }
    }

    pub async fn upload(
        &self,
        directory: &AttemptDirectory,
        ended: &mut Ended,
        on_progress: OnProgress<'_>,
    ) {
        files::upload(&self.transfers, directory, ended, on_progress).await;
    }

    pub async fn run_epilog(&self, directory: &AttemptDirectory, ended: &mut Ended) {
        prolog_epilog::run_epilog(&self.scripts, directory, ended).await;
    }

    pub async fn clean_up(&self, directory: AttemptDirectory, keep_log: bool) {
        let id = directory.id;
        self.transfers.forget(id);
        let removed = off_thread(move || {
            directory.clear()?;
            if keep_log { Ok(()) } else { directory.remove() }
        });
        if let Err(error) = removed.await {
            tracing::warn!(attempt = %id, "cannot remove its files: {error}");
        }
        if keep_log {
            self.kept_logs.keep(id);
        }
        self.exited.send_if_modified(|exited| exited.remove(&id));
    }
}
