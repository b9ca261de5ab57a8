//! Short containers of remuda's own, which show what a node can do.

use std::path::Path;

use bollard::{
    models::{ContainerCreateBody, HostConfig, HostConfigLogConfig},
    query_parameters::{LogsOptions, RemoveContainerOptions},
};
use futures_util::TryStreamExt;
use remuda_common::base::{time::Timestamp, units::Seconds};
use remuda_wire::setup::CHECK;
use tokio::time::timeout;

use super::{
    Engine, Error, if_found,
    request::{bind, private},
    security::Security,
};
use crate::{failure::Failure, gpu::nvidia::devices::Devices};

const NOBODY: &str = "65534:65534";
const START_TIMEOUT: Seconds = Seconds(60);
const LABEL: &str = "remuda.trial";
/// No trial lasts so long, so one that is older was left by a process that died.
const STALE_AFTER: Seconds = Seconds::minutes(10);
const OUTPUT_LINES: &str = "20";

pub(crate) struct Trial {
    pub command: Vec<String>,
    pub env: Vec<String>,
    pub host_config: HostConfig,
    pub timeout: Seconds,
}

pub(crate) struct TrialResult {
    pub code: i64,
    pub output: String,
}

impl Engine {
    /// Runs a container that is known to be good, confined as a job is and with these devices.
    pub async fn run_known_good(
        &self,
        init: &Path,
        security: Security,
        devices: &Devices,
    ) -> Result<(), Failure> {
        let mut host_config = devices.add_to(security.host_config());
        host_config.mounts = Some(vec![bind(init, &private("init"), true)]);
        host_config.memory = Some(64 << 20);
        let trial = Trial {
            command: vec![private("init").display().to_string(), CHECK.to_owned()],
            env: vec![format!("NVIDIA_VISIBLE_DEVICES={}", devices.visible_to_the_hook())],
            host_config,
            timeout: START_TIMEOUT,
        };
        match self.run_trial(trial).await? {
            TrialResult { code: 0, .. } => Ok(()),
            TrialResult { code, output } => {
                Err(Failure::Node(format!("it exited with {code}: {output}")))
            }
        }
    }

    async fn remove_stale_trials(&self) -> Result<(), Error> {
        for container in self.with_labels(vec![LABEL.to_owned()]).await? {
            let created = Timestamp::from_millis(container.created.unwrap_or(0) * 1000);
            if let Some(id) = container.id.filter(|_| created + STALE_AFTER < crate::now()) {
                self.remove_by_force(&id).await?;
            }
        }
        Ok(())
    }

    pub async fn run_trial(&self, trial: Trial) -> Result<TrialResult, Failure> {
        if let Err(error) = self.remove_stale_trials().await {
            tracing::debug!("cannot remove the containers of earlier trials: {error}");
        }
        let log_config = HostConfigLogConfig { typ: Some("json-file".to_owned()), config: None };
        let request = ContainerCreateBody {
            image: Some(self.node_image().await?.name),
            user: Some(NOBODY.to_owned()),
            labels: Some([(LABEL.to_owned(), String::new())].into()),
            entrypoint: Some(trial.command),
            env: Some(trial.env),
            host_config: Some(HostConfig { log_config: Some(log_config), ..trial.host_config }),
            ..ContainerCreateBody::default()
        };
        let name = format!("remuda-trial-{}", uuid::Uuid::new_v4().simple());
        let outcome = timeout(trial.timeout.duration(), self.run_to_its_end(&name, request)).await;
        if let Err(error) = self.remove_by_force(&name).await {
            tracing::warn!("cannot remove the container {name}: {error}");
        }
        let late = |_| Failure::TimedOut(format!("it did not end within {}", trial.timeout));
        Ok(outcome.map_err(late)??)
    }

    async fn run_to_its_end(
        &self,
        name: &str,
        request: ContainerCreateBody,
    ) -> Result<TrialResult, Error> {
        self.create(name, request).await?;
        self.start(name).await?;
        self.wait(name).await?;
        let code = self.inspect(name).await?.and_then(|state| state.exit_code).unwrap_or(-1);
        let options = LogsOptions {
            stdout: true,
            stderr: true,
            tail: OUTPUT_LINES.to_owned(),
            ..Default::default()
        };
        let lines = self.client()?.logs(name, Some(options)).map_ok(|line| line.to_string());
        let output: String = lines.try_collect().await.map_err(|error| self.explain(error))?;
        Ok(TrialResult { code, output: output.trim().to_owned() })
    }

    async fn remove_by_force(&self, name: &str) -> Result<(), Error> {
        let options = RemoveContainerOptions { force: true, ..Default::default() };
        let removed = self.client()?.remove_container(name, Some(options)).await;
        if_found(removed.map_err(|error| self.explain(error))).map(drop)
    }
}
