//! The life cycle of a container in Docker, and its statistics.

use std::{collections::HashMap, path::PathBuf, pin::pin};

use async_trait::async_trait;
use bollard::{
    errors::Error::DockerContainerWaitError,
    models::{
        ContainerCreateBody, ContainerInspectResponse, ContainerState, ContainerStateStatusEnum,
        ContainerStatsResponse, ContainerSummary,
    },
    query_parameters::{
        CreateContainerOptions, KillContainerOptions, ListContainersOptions,
        RemoveContainerOptions, StatsOptions,
    },
};
use futures_util::TryStreamExt;
use remuda_common::{
    base::{time::Timestamp, units::Bytes},
    protocol::agent::Assignment,
};

use super::{
    Docker,
    error::{CONFLICT, Error, if_found},
    labels, request,
};
use crate::runtime::{
    ContainerExit, ContainerName, ContainerRuntime, ContainerSpec, ContainerStats, ContainerStatus,
    ContainerStorage, Owner, RuntimeError,
};

#[async_trait]
impl ContainerRuntime for Docker {
    async fn list(&self, owner: &Owner) -> Result<Vec<Assignment>, RuntimeError> {
        let containers = self.list_containers("label", labels::filters(owner)).await?;
        let all_labels = containers.iter().filter_map(|container| container.labels.as_ref());
        Ok(all_labels.filter_map(labels::to_assignment).collect())
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<(), RuntimeError> {
        let body = request::for_attempt(spec, self.facts().await?.security);
        let created = self.create_container(&spec.name(), body).await;
        created.map_err(|error| error.classify_start(&spec.resources))
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<(), RuntimeError> {
        let started = self.start_container(&spec.name()).await;
        started.map_err(|error| error.classify_start(&spec.resources))
    }

    async fn inspect(&self, name: &ContainerName) -> Result<Option<ContainerStatus>, RuntimeError> {
        let container = self.inspect_container(&name.0).await?;
        Ok(container.map(|container| status(&container.state.unwrap_or_default())))
    }

    async fn wait(&self, name: &ContainerName) -> Result<(), RuntimeError> {
        let mut exits = pin!(self.client()?.wait_container(&name.0, None));
        let answer = match exits.try_next().await {
            // bollard reports an exit code other than 0 as an error.
            Ok(Some(_)) | Err(DockerContainerWaitError { .. }) => Ok(()),
            Ok(None) => Err(Error::unreachable(&self.socket, "it hung up")),
            Err(error) => Err(Error::new(&self.socket, error)),
        };
        if_found(answer)?;
        Ok(())
    }

    async fn signal(&self, name: &ContainerName, signal: &str) -> Result<(), RuntimeError> {
        let options = KillContainerOptions { signal: signal.to_owned() };
        let sent = self.client()?.kill_container(&name.0, Some(options)).await;
        match if_found(self.checked(sent)) {
            // A conflict means that the container is not running.
            Err(error) if !error.has_status(CONFLICT) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn remove(&self, name: &ContainerName) -> Result<(), RuntimeError> {
        let with_volumes = RemoveContainerOptions { v: true, ..Default::default() };
        Ok(self.remove_container(&name.0, with_volumes).await?)
    }
}

impl Docker {
    /// The containers, running or not, that match all these values of one filter.
    pub(super) async fn list_containers(
        &self,
        filter: &str,
        values: Vec<String>,
    ) -> Result<Vec<ContainerSummary>, Error> {
        let filters = Some(HashMap::from([(filter.to_owned(), values)]));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        self.checked(self.client()?.list_containers(Some(options)).await)
    }

    pub(super) async fn create_container(
        &self,
        name: &ContainerName,
        body: ContainerCreateBody,
    ) -> Result<(), Error> {
        let options = CreateContainerOptions { name: Some(name.to_string()), ..Default::default() };
        self.checked(self.client()?.create_container(Some(options), body).await).map(drop)
    }

    pub(super) async fn start_container(&self, name: &ContainerName) -> Result<(), Error> {
        self.checked(self.client()?.start_container(&name.0, None).await)
    }

    pub(super) async fn inspect_container(
        &self,
        name_or_id: &str,
    ) -> Result<Option<ContainerInspectResponse>, Error> {
        if_found(self.checked(self.client()?.inspect_container(name_or_id, None).await))
    }

    pub(super) async fn remove_container(
        &self,
        name_or_id: &str,
        options: RemoveContainerOptions,
    ) -> Result<(), Error> {
        let removed = self.client()?.remove_container(name_or_id, Some(options)).await;
        if_found(self.checked(removed)).map(drop)
    }

    pub(super) async fn read_stats(&self, name: &ContainerName) -> Result<ContainerStats, Error> {
        let options = StatsOptions { stream: false, one_shot: true };
        let mut samples = pin!(self.client()?.stats(&name.0, Some(options)));
        let sample = self.checked(samples.try_next().await)?.unwrap_or_default();
        let cpu_usage = sample.cpu_stats.as_ref().and_then(|cpu| cpu.cpu_usage.as_ref());
        let networks = sample.networks.as_ref();
        Ok(ContainerStats {
            cpu_nanoseconds: cpu_usage.and_then(|usage| usage.total_usage),
            received_bytes: networks.and_then(|all| all.values().map(|one| one.rx_bytes).sum()),
            sent_bytes: networks.and_then(|all| all.values().map(|one| one.tx_bytes).sum()),
            memory_used: memory_used(&sample),
        })
    }
}

pub(super) fn storage(container: ContainerInspectResponse) -> ContainerStorage {
    let layer = container.graph_driver.and_then(|mut driver| driver.data.remove("UpperDir"));
    let mounts = container.mounts.into_iter().flatten();
    let volumes = mounts.filter(|mount| mount.typ.as_deref() == Some("volume"));
    ContainerStorage {
        layer: layer.map(PathBuf::from),
        volumes: volumes.filter_map(|volume| volume.source).map(PathBuf::from).collect(),
    }
}

fn parse_time(text: Option<&String>) -> Option<Timestamp> {
    text?.parse().ok()
}

fn status(state: &ContainerState) -> ContainerStatus {
    use ContainerStateStatusEnum::{CREATED, DEAD, EXITED, REMOVING};
    let started_at = parse_time(state.started_at.as_ref());
    // For a container that has never started, Docker gives a start in the year 1.
    let since = started_at.filter(|at| *at > Timestamp::from_millis(0));
    let has_never_run = since.is_none() && state.running != Some(true);
    if state.status == Some(CREATED) || has_never_run {
        return ContainerStatus::Created;
    }
    if matches!(state.status, Some(EXITED | DEAD | REMOVING)) {
        return ContainerStatus::Exited(ContainerExit {
            code: state.exit_code.and_then(|code| code.try_into().ok()),
            was_oom_killed: state.oom_killed == Some(true),
            ran: started_at.zip(parse_time(state.finished_at.as_ref())),
        });
    }
    ContainerStatus::Running { since, pid: state.pid.and_then(|pid| pid.try_into().ok()) }
}

fn memory_used(sample: &ContainerStatsResponse) -> Option<Bytes> {
    let memory = sample.memory_stats.as_ref()?;
    // cgroup v1 and v2 have different names for the file cache that the kernel would give up.
    let counter = |name: &str| memory.stats.as_ref()?.get(name).copied();
    let cache = counter("total_inactive_file").or(counter("inactive_file")).unwrap_or(0);
    Some(Bytes(memory.usage?) - Bytes(cache))
}
