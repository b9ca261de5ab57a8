//! Counts the files of tasks in the background, so that one task with very many delays no other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use remuda_common::base::{ids::AttemptId, units::Bytes};
use tokio::{sync::watch, time::timeout};

use super::{
    freezer::Hold,
    task::{ShareTerms, Task, Usage},
};
use crate::{
    base::off_thread,
    disk::{Device, DiskResource},
    runtime::ContainerEngine,
};

/// How long a frozen task waits for the engine to say where the task writes.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(2);

/// A task with what it takes up.
#[derive(Clone)]
pub(super) struct Measured {
    pub task: Arc<Task>,
    pub terms: Option<ShareTerms>,
    /// `None` while the task's files are still being counted.
    pub usage: Option<Usage>,
}

impl Measured {
    pub fn used(&self, device: Device, resource: DiskResource) -> Option<u64> {
        let on_disk = self.usage.as_ref()?.by_disk.get(&device).copied().unwrap_or_default();
        Some(resource.amount(on_disk))
    }
}

/// The measurement of a frozen task, which goes on in the background.
pub(super) struct Walk {
    result: watch::Receiver<Measured>,
    hold: Hold,
}

impl Walk {
    /// Starts to measure a task that is held.
    pub fn start(
        task: Arc<Task>,
        hold: Hold,
        engine: Arc<dyn ContainerEngine>,
        log_allowance: Bytes,
    ) -> Self {
        let (sender, result) =
            watch::channel(Measured { task: task.clone(), terms: None, usage: None });
        tokio::spawn(async move {
            // A stated size stays set aside while the task's files are counted.
            let directory = task.directory.clone();
            let terms = off_thread(move || ShareTerms::load(&directory)).await;
            sender.send_modify(|measured| measured.terms = terms);
            if timeout(ENGINE_TIMEOUT, task.find_storage(&*engine)).await.is_err() {
                tracing::debug!(attempt = %task.directory.id, "measuring it without its layer");
            }
            sender.send_replace(measure_one(task, log_allowance).await);
        });
        Self { result, hold }
    }

    pub fn has_ended(&self) -> bool {
        self.result.borrow().usage.is_some()
    }
}

pub(super) async fn measure_one(task: Arc<Task>, log_allowance: Bytes) -> Measured {
    off_thread(move || {
        let terms = ShareTerms::load(&task.directory);
        let usage = Some(task.measure(log_allowance));
        Measured { task, terms, usage }
    })
    .await
}

pub(super) async fn wait_for_walks(walks: &mut [Walk], max_wait: Duration) {
    let all_ended = async {
        for walk in walks {
            // A walk is dropped without a result only when the agent is stopping.
            let _has_result = walk.result.wait_for(|one| one.usage.is_some()).await.is_ok();
        }
    };
    if timeout(max_wait, all_ended).await.is_err() {
        tracing::info!("judging the tasks before all their files are counted");
    }
}

/// Returns what is known of each task, and the holds of the tasks that have been measured. The other
/// walks go to `slow_walks`, with their holds.
pub(super) fn collect_walks(
    walks: Vec<Walk>,
    slow_walks: &mut BTreeMap<AttemptId, Walk>,
) -> (Vec<Measured>, Vec<Hold>) {
    let mut measured = Vec::new();
    let mut holds = Vec::new();
    for walk in walks {
        let known = walk.result.borrow().clone();
        if known.usage.is_some() {
            holds.push(walk.hold);
        } else {
            slow_walks.insert(known.task.directory.id, walk);
        }
        measured.push(known);
    }
    (measured, holds)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use remuda_wire::uptime::Uptime;

    use super::*;
    use crate::state_dir::AttemptDirectory;

    #[tokio::test]
    async fn a_walk_that_does_not_end_keeps_only_its_own_task_frozen() {
        let uptime = Arc::new(Uptime::open().unwrap());
        let [slow, quick] = ["1-0-1", "2-0-1"].map(|id| {
            let directory = AttemptDirectory::at(Path::new("/nonexistent"), id.parse().unwrap());
            Arc::new(Task::new(directory, uptime.clone()))
        });
        let walk = |task: &Arc<Task>, usage: Option<Usage>| {
            let (sender, result) =
                watch::channel(Measured { task: task.clone(), terms: None, usage });
            (sender, Walk { result, hold: task.freezer.hold() })
        };
        let (_still_walking, slow_walk) = walk(&slow, None);
        let (_, quick_walk) = walk(&quick, Some(Usage::default()));
        let mut walks = vec![slow_walk, quick_walk];
        wait_for_walks(&mut walks, Duration::ZERO).await;

        let mut slow_walks = BTreeMap::new();
        drop(collect_walks(walks, &mut slow_walks));
        assert!(slow.update_freeze());
        assert!(!quick.update_freeze());
    }
}
