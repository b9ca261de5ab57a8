//! Looks for the mark of an attempt that has run since before an upgrade, and whose init has no
//! fence. The agent can kill such an attempt, but cannot freeze it.

use std::{collections::BTreeMap, io, path::Path, sync::Arc};

use remuda_common::{
    base::ids::AttemptId,
    job::spec::Identity,
    protocol::agent::{Launch, LaunchReply},
};
use remuda_wire::{
    fence::{Guard, Lease, Look, Plan, Verdict},
    uptime::Uptime,
};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use super::{directories, leases::Granted};
use crate::{
    base::off_thread,
    bus::Bus,
    gpu::task_usage::RunningTask,
    runtime::{ContainerName, ContainerRuntime},
    state_dir::StateDir,
    user::Account,
};

/// The task that stands in for the fences of old inits.
pub struct OldInits {
    pub bus: Bus,
    pub runtime: Arc<dyn ContainerRuntime>,
    pub state_dir: Arc<StateDir>,
    pub uptime: Arc<Uptime>,
    pub grants: watch::Receiver<Granted>,
}

impl OldInits {
    pub async fn run(self, mut running: watch::Receiver<Vec<RunningTask>>) -> anyhow::Result<()> {
        let this = Arc::new(self);
        let mut tasks = JoinSet::new();
        let mut guards: BTreeMap<AttemptId, AbortHandle> = BTreeMap::new();
        loop {
            running.changed().await?;
            let mut ended = std::mem::take(&mut guards);
            for task in running.borrow_and_update().iter() {
                let id = task.assignment.id;
                let start = || tasks.spawn(this.clone().guard(id, task.container.clone()));
                guards.insert(id, ended.remove(&id).unwrap_or_else(start));
            }
            for guard in ended.into_values() {
                guard.abort();
            }
            while tasks.try_join_next().is_some() {}
        }
    }

    /// Returns at once if the attempt's init has a fence of its own.
    async fn guard(self: Arc<Self>, attempt: AttemptId, container: ContainerName) {
        let fence_directory = self.state_dir.attempt(attempt).fence();
        if off_thread(move || fence_directory.exists()).await {
            return;
        }
        let Ok(LaunchReply::Accepted(launch)) = self.bus.fetch_launch(attempt).await else {
            tracing::warn!(%attempt, "its init has no fence, and the agent cannot stand in");
            return;
        };
        self.wait_for_mark(attempt, &launch).await;
        tracing::info!(%attempt, "a later attempt has marked it as superseded");
        if let Err(error) = self.runtime.signal(&container, "SIGKILL").await {
            tracing::warn!(%attempt, "it is superseded, and cannot be killed: {error}");
        }
    }

    async fn wait_for_mark(&self, attempt: AttemptId, launch: &Launch) {
        let Some(fence) = &launch.fence else { return std::future::pending().await };
        let directories = directories::of(launch).into_iter().map(|directory| directory.on_node);
        let plan = Plan { mark: fence.mark.0.clone(), directories: directories.collect() };
        let first = Lease { confirmed_at: None, length: fence.lease.duration() };
        let mut guard = Guard::new(self.uptime.now(), first);
        while guard.verdict(self.uptime.now()) != Verdict::Kill {
            sleep(guard.tick()).await;
            let now = self.uptime.now();
            if let Some(lease) = self.grants.borrow().lease_of(attempt) {
                guard.on_lease(now, lease);
            }
            if guard.is_look_due(now) {
                let plan = plan.clone();
                let user = launch.user.clone();
                let look = off_thread(move || look_as(&user, &plan)).await;
                guard.on_look(now, look.unwrap_or(Look::Failed));
            }
        }
    }
}

/// This blocks, perhaps for ever.
fn look_as(user: &Identity, plan: &Plan) -> io::Result<Look> {
    let refresh = |path: &Path| -> io::Result<()> {
        statx(CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)?;
        Ok(())
    };
    Account::look_up(user)?.run(|| plan.look(refresh))
}
