//! The Docker engine.

mod environment;
pub(crate) mod images;
pub(crate) mod pull;
pub(crate) mod request;
pub(crate) mod security;
pub(crate) mod trial;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Mutex, OnceLock},
};

use bollard::{
    BollardRequest, Docker,
    models::{
        ContainerCreateBody, ContainerState, ContainerStatsResponse, ContainerSummary, SystemInfo,
    },
    query_parameters::{
        CreateContainerOptions, KillContainerOptions, ListContainersOptions,
        RemoveContainerOptions, StatsOptions,
    },
};
use futures_util::TryStreamExt;
use remuda_common::{
    base::{
        ids::{AttemptId, ClusterId, NodeName},
        units::{Gpus, Seconds},
    },
    job::spec::DEFAULT_GRACE,
    protocol::agent::{Assignment, StopOrder},
};
use tokio::time::Instant;

const REQUEST_SECONDS: u64 = 120;
const NOT_FOUND: u16 = 404;
pub(crate) const CONFLICT: u16 = 409;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("Docker refused: {message}")]
    Refused { status: u16, message: String },
    /// What was asked may or may not have happened.
    #[error("Docker does not answer at {socket}: {cause}")]
    NoAnswer { socket: PathBuf, cause: String, is_late: bool },
}

impl Error {
    pub fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }
}

/// Treats Docker's "no such thing" as no value.
fn if_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is(NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

/// Names and labels that mark containers as one node's in one cluster.
#[derive(Clone)]
pub(crate) struct Owner {
    pub cluster: ClusterId,
    pub node: NodeName,
}

impl Owner {
    pub fn container_name(&self, attempt: AttemptId) -> String {
        format!("remuda-{}-{}-{attempt}", self.cluster, self.node)
    }

    fn own_labels(&self) -> [(&'static str, String); 2] {
        [("remuda.cluster", self.cluster.to_string()), ("remuda.node", self.node.to_string())]
    }

    pub fn labels(&self, assignment: &Assignment) -> HashMap<String, String> {
        let of_attempt = [
            ("remuda.job", assignment.id.job.to_string()),
            ("remuda.attempt", assignment.id.to_string()),
            ("remuda.gpus", request::comma_separated(&assignment.gpus)),
            ("remuda.gpu-share", assignment.gpu_share.to_string()),
            ("remuda.grace", assignment.grace.to_string()),
            ("remuda.incarnation", assignment.incarnation.to_string()),
        ];
        self.own_labels().into_iter().chain(of_attempt).map(|(k, v)| (k.to_owned(), v)).collect()
    }
}

/// What is left of an attempt that the coordinator may no longer want.
pub(crate) fn leftover(id: AttemptId) -> Assignment {
    Assignment {
        id,
        gpus: Vec::new(),
        gpu_share: Gpus::whole(1),
        gpu_memory_limit: None,
        has_guessed_memory: false,
        is_colocated: false,
        user: None,
        may_start: true,
        follows: None,
        started: true,
        warn: false,
        stop: Some(StopOrder::PLAIN),
        grace: DEFAULT_GRACE,
        incarnation: u32::MAX,
    }
}

fn from_labels(labels: &HashMap<String, String>) -> Option<Assignment> {
    let gpus = labels.get("remuda.gpus")?.split(',').filter_map(|gpu| gpu.parse().ok()).collect();
    let grace: Seconds = labels.get("remuda.grace")?.parse().ok()?;
    let gpu_share = Gpus::from_count(labels.get("remuda.gpu-share")?.parse().ok()?);
    Some(Assignment {
        gpus,
        gpu_share,
        grace,
        incarnation: labels.get("remuda.incarnation")?.parse().ok()?,
        ..leftover(labels.get("remuda.attempt")?.parse().ok()?)
    })
}

/// Whose a container is.
#[derive(Clone, Copy)]
pub(crate) enum Tenant {
    Attempt { id: AttemptId, is_running: bool },
    Other,
}

/// bollard writes standard base 64. Docker reads the kind for URLs, and pulls anonymously if that fails.
fn mend_login(mut request: BollardRequest) -> BollardRequest {
    if let Some(login) = request.headers_mut().get_mut("x-registry-auth")
        && let Some(mended) =
            login.to_str().ok().and_then(|it| it.replace('+', "-").replace('/', "_").parse().ok())
    {
        *login = mended;
    }
    request
}

/// Where images take room. With containerd's store, the default of Docker 29, that is outside Docker's own directory.
pub(crate) fn image_directories(info: &SystemInfo) -> Vec<String> {
    let uses_containerd = info
        .driver_status
        .iter()
        .flatten()
        .flatten()
        .any(|it| it.starts_with("io.containerd.snapshotter"));
    info.docker_root_dir
        .iter()
        .cloned()
        .chain(uses_containerd.then(|| "/var/lib/containerd".to_owned()))
        .collect()
}

pub(crate) struct Engine {
    socket: PathBuf,
    /// Made on first use, because the socket is not there while Docker is down.
    client: OnceLock<Docker>,
    /// When any pull last made progress.
    pulled_at: Mutex<Instant>,
}

impl Engine {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, client: OnceLock::new(), pulled_at: Mutex::new(Instant::now()) }
    }

    fn client(&self) -> Result<&Docker, Error> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let socket = self.socket.to_string_lossy();
        // bollard drops this version from each path, so an engine of any age answers in its own.
        let client =
            Docker::connect_with_unix(&socket, REQUEST_SECONDS, bollard::API_DEFAULT_VERSION);
        let client = client.map_err(|error| self.explain(error))?.with_request_modifier(mend_login);
        Ok(self.client.get_or_init(|| client))
    }

    fn explain(&self, error: bollard::errors::Error) -> Error {
        use bollard::errors::Error::{DockerResponseServerError, DockerStreamError};
        match error {
            DockerResponseServerError { status_code: status, message } => {
                Error::Refused { status, message }
            }
            DockerStreamError { error: message } => Error::Refused { status: 500, message },
            late @ bollard::errors::Error::RequestTimeoutError => Error::NoAnswer {
                socket: self.socket.clone(),
                cause: late.to_string(),
                is_late: true,
            },
            other => self.no_answer(anyhow::Error::from(other).root_cause()),
        }
    }

    pub fn no_answer(&self, cause: impl ToString) -> Error {
        Error::NoAnswer { socket: self.socket.clone(), cause: cause.to_string(), is_late: false }
    }

    pub async fn ping(&self) -> Result<(), Error> {
        self.client()?.ping().await.map(drop).map_err(|error| self.explain(error))
    }

    pub async fn info(&self) -> Result<SystemInfo, Error> {
        self.client()?.info().await.map_err(|error| self.explain(error))
    }

    pub async fn list(&self, owner: &Owner) -> Result<Vec<Assignment>, Error> {
        let labels = owner.own_labels().map(|(key, value)| format!("{key}={value}"));
        let found = self.with_labels(labels.to_vec()).await?;
        Ok(found.iter().filter_map(|container| from_labels(container.labels.as_ref()?)).collect())
    }

    /// The containers, running or not, that have all these labels. Each is `KEY` or `KEY=VALUE`.
    async fn with_labels(&self, labels: Vec<String>) -> Result<Vec<ContainerSummary>, Error> {
        let filters = Some(HashMap::from([("label".to_owned(), labels)]));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        self.client()?.list_containers(Some(options)).await.map_err(|error| self.explain(error))
    }

    pub async fn create(&self, name: &str, body: ContainerCreateBody) -> Result<(), Error> {
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        let created = self.client()?.create_container(Some(options), body).await;
        created.map(drop).map_err(|error| self.explain(error))
    }

    pub async fn start(&self, name: &str) -> Result<(), Error> {
        self.client()?.start_container(name, None).await.map_err(|error| self.explain(error))
    }

    pub async fn inspect(&self, name: &str) -> Result<Option<ContainerState>, Error> {
        let found = self.client()?.inspect_container(name, None).await;
        let found = if_found(found.map_err(|error| self.explain(error)))?;
        Ok(found.map(|container| container.state.unwrap_or_default()))
    }

    pub async fn tenant(&self, container: &str, node: &NodeName) -> Result<Tenant, Error> {
        let found = self.client()?.inspect_container(container, None).await;
        let found = if_found(found.map_err(|error| self.explain(error)))?.unwrap_or_default();
        let labels = found.config.and_then(|config| config.labels).unwrap_or_default();
        let is_running = found.state.is_some_and(|state| state.running == Some(true));
        let own = from_labels(&labels)
            .filter(|_| labels.get("remuda.node").is_some_and(|name| name == node.as_str()));
        Ok(own.map_or(Tenant::Other, |own| Tenant::Attempt { id: own.id, is_running }))
    }

    /// Returns once the container is not running. Inspect it to learn more.
    pub async fn wait(&self, name: &str) -> Result<(), Error> {
        use bollard::errors::Error::DockerContainerWaitError;
        match std::pin::pin!(self.client()?.wait_container(name, None)).try_next().await {
            Ok(Some(_)) | Err(DockerContainerWaitError { .. }) => Ok(()),
            Ok(None) => Err(self.no_answer("it hung up")),
            Err(error) => if_found(Err::<(), _>(self.explain(error))).map(drop),
        }
    }

    /// A container that has already exited counts as signalled.
    pub async fn signal(&self, name: &str, signal: &str) -> Result<(), Error> {
        let options = KillContainerOptions { signal: signal.to_owned() };
        let sent = self.client()?.kill_container(name, Some(options)).await;
        match if_found(sent.map_err(|error| self.explain(error))) {
            Err(error) if !error.is(CONFLICT) => Err(error),
            _ => Ok(()),
        }
    }

    /// Never forced, so a container that turns out to be running is left to run.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        let options = RemoveContainerOptions { v: true, ..Default::default() };
        let removed = self.client()?.remove_container(name, Some(options)).await;
        if_found(removed.map_err(|error| self.explain(error))).map(drop)
    }

    pub async fn stats(&self, name: &str) -> Result<Option<ContainerStatsResponse>, Error> {
        let options = StatsOptions { stream: false, one_shot: true };
        let mut samples = std::pin::pin!(self.client()?.stats(name, Some(options)));
        samples.try_next().await.map_err(|error| self.explain(error))
    }
}
