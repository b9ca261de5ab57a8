//! Lists the attempts that are on the node, at intervals. The first survey tells an agent that has
//! restarted what it must adopt.

use std::{sync::Arc, time::Duration};

use backon::BackoffBuilder;
use remuda_common::protocol::agent::Assignment;
use tokio::{sync::mpsc, time::sleep};

use crate::{
    base::{backoff, off_thread},
    logs::KeptLogs,
    runtime::{ContainerRuntime, Owner, leftover_assignment},
    state_dir::StateDir,
};

/// Later surveys catch a container that the runtime has made late, after its attempt was given up.
const INTERVAL: Duration = Duration::from_secs(60);

/// The attempts that have a container or a directory on the node, or why those are not known.
pub type Survey = anyhow::Result<Vec<Assignment>>;

/// The task that takes the surveys.
pub struct Surveyor {
    pub runtime: Arc<dyn ContainerRuntime>,
    pub state_dir: Arc<StateDir>,
    pub kept_logs: Arc<KeptLogs>,
    pub owner: Owner,
}

impl Surveyor {
    pub async fn run(self, surveys: mpsc::Sender<Survey>) {
        let mut retry_delays = backoff::quick().build();
        loop {
            let survey = self.survey().await;
            let delay = if survey.is_ok() {
                retry_delays = backoff::quick().build();
                INTERVAL
            } else {
                retry_delays.next().unwrap_or(backoff::MAX_QUICK_DELAY)
            };
            if surveys.send(survey).await.is_err() {
                return;
            }
            sleep(delay).await;
        }
    }

    async fn survey(&self) -> Survey {
        let mut found = self.runtime.list(&self.owner).await?;
        let state_dir = self.state_dir.clone();
        for id in off_thread(move || state_dir.attempts()).await? {
            if !self.kept_logs.contains(id) {
                found.push(leftover_assignment(id));
            }
        }
        Ok(found)
    }
}
