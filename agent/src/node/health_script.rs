//! Runs the admin's health check. The node takes no new work while the check fails.

use remuda_common::base::{error::excerpt, ids::NodeName, limits::DETAIL_CHARACTERS};
use tokio::{sync::watch, time::sleep};

use crate::{
    base::{Trigger, shell},
    config::Check,
};

/// The task that runs the check, if the admin has set one.
pub struct HealthScript {
    check: Option<Check>,
    failure: watch::Sender<Option<String>>,
}

impl HealthScript {
    /// A check counts as failing until its first run has ended.
    pub fn new(check: Option<Check>) -> Self {
        let failure = check.is_some().then(|| "its check has not ended yet".to_owned());
        Self { check, failure: watch::Sender::new(failure) }
    }

    /// Why the check does not pass, if it does not.
    pub fn failure(&self) -> watch::Receiver<Option<String>> {
        self.failure.subscribe()
    }

    pub async fn run(&self, node: &NodeName, recheck_health: &Trigger) -> anyhow::Result<()> {
        let Some(check) = &self.check else { return Ok(()) };
        let env = [("REMUDA_NODE".to_owned(), node.to_string())].into();
        loop {
            let error = shell::run(&check.command, &env, check.deadline).await.err();
            let failure = error
                .map(|error| excerpt(&format!("its check failed: {error:#}"), DETAIL_CHARACTERS));
            self.failure.send_replace(failure);
            recheck_health.fire();
            sleep(check.every.duration()).await;
        }
    }
}
