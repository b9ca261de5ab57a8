//! Runs trials in Docker.

use bollard::{
    models::ContainerCreateBody,
    query_parameters::{LogsOptions, RemoveContainerOptions},
};
use futures_util::TryStreamExt;
use remuda_common::base::{time::Timestamp, units::Seconds};
use tokio::time::timeout;

use super::{
    Docker,
    error::Error,
    request::{self, TRIAL_LABEL},
};
use crate::{
    base::now,
    runtime::{
        ContainerName, ContainerRuntime, RuntimeError,
        trial::{Trial, TrialResult},
    },
};

/// No trial lasts this long, so an older one was left by a process that died.
const STALE_AFTER: Seconds = Seconds::minutes(10);
const OUTPUT_LINES: &str = "20";

impl Docker {
    pub(super) async fn run_and_remove(&self, trial: Trial) -> Result<TrialResult, RuntimeError> {
        let security = self.facts().await?.security;
        if let Err(error) = self.remove_trials_older_than(STALE_AFTER).await {
            tracing::debug!("cannot remove the containers of earlier trials: {error}");
        }
        let image = self.find_or_import_node_image().await?;
        let body = request::for_trial(&trial, image.name, security);
        let name = ContainerName(format!("remuda-trial-{}", uuid::Uuid::new_v4().simple()));
        let outcome = timeout(trial.timeout.duration(), self.run_to_end(&name, body)).await;
        if let Err(error) = self.force_remove(&name.0).await {
            tracing::warn!("cannot remove the container {name}: {error}");
        }
        outcome.unwrap_or_else(|_elapsed| {
            Err(RuntimeError::TimedOut(format!("it did not end within {}", trial.timeout)))
        })
    }

    async fn run_to_end(
        &self,
        name: &ContainerName,
        body: ContainerCreateBody,
    ) -> Result<TrialResult, RuntimeError> {
        self.create_container(name, body).await?;
        self.start_container(name).await?;
        self.wait(name).await?;
        let container = self.inspect_container(&name.0).await?;
        let code = container.and_then(|container| container.state?.exit_code).unwrap_or(-1);
        let options = LogsOptions {
            stdout: true,
            stderr: true,
            tail: OUTPUT_LINES.to_owned(),
            ..Default::default()
        };
        let lines = self.client()?.logs(&name.0, Some(options)).map_ok(|line| line.to_string());
        let output: String = self.checked(lines.try_collect().await)?;
        Ok(TrialResult { code, output: output.trim().to_owned() })
    }

    pub(super) async fn remove_trials_older_than(&self, age: Seconds) -> Result<(), Error> {
        for container in self.list_containers("label", vec![TRIAL_LABEL.to_owned()]).await? {
            let created = Timestamp::from_millis(container.created.unwrap_or(0) * 1000);
            if let Some(id) = container.id
                && created + age <= now()
            {
                self.force_remove(&id).await?;
            }
        }
        Ok(())
    }

    async fn force_remove(&self, name_or_id: &str) -> Result<(), Error> {
        let options = RemoveContainerOptions { force: true, ..Default::default() };
        self.remove_container(name_or_id, options).await
    }
}
