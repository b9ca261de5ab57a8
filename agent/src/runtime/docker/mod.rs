//! Docker, as the container runtime. Only this directory uses bollard, and only this directory reads
//! Docker's error messages.

mod containers;
mod doctor;
mod error;
mod images;
mod labels;
mod pull;
mod request;
mod security;
mod trial;

use std::{
    path::PathBuf,
    sync::{Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use bollard::{BollardRequest, models::SystemInfo};
use remuda_common::{
    base::{
        ids::NodeName,
        secrets::Secret,
        units::{Cpus, Seconds},
    },
    node::doctor::Finding,
};
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};

pub use self::{doctor::LIVE_RESTORE, security::Allowances};
use self::{
    error::{CONFLICT, Error},
    security::Security,
};
use super::{
    Capabilities, ContainerEngine, ContainerName, ContainerStats, ContainerStorage, Image,
    OnProgress, RuntimeError, Tenant,
    trial::{Trial, TrialResult},
};

const REQUEST_TIMEOUT_SECONDS: u64 = 120;
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout of the calls that feed telemetry.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A client of the Docker daemon on this node.
pub struct Docker {
    socket: PathBuf,
    allowances: Allowances,
    /// The client is made on first use, because the socket does not exist while Docker is down.
    client: OnceLock<bollard::Docker>,
    facts: OnceCell<Facts>,
    /// When any pull last made progress.
    last_pull_progress: Mutex<Instant>,
}

/// What Docker is asked only once.
#[derive(Clone, Copy)]
struct Facts {
    capabilities: Capabilities,
    security: Security,
}

/// bollard writes a registry login in standard base 64. Docker reads the URL-safe kind, and pulls
/// anonymously if that fails.
fn fix_login_encoding(mut request: BollardRequest) -> BollardRequest {
    if let Some(header) = request.headers_mut().get_mut("x-registry-auth")
        && let Ok(login) = header.to_str()
        && let Ok(url_safe) = login.replace('+', "-").replace('/', "_").parse()
    {
        *header = url_safe;
    }
    request
}

impl Docker {
    /// Makes no call, so it succeeds while Docker is down.
    pub fn new(socket: PathBuf, allowances: Allowances) -> Self {
        Self {
            socket,
            allowances,
            client: OnceLock::new(),
            facts: OnceCell::new(),
            last_pull_progress: Mutex::new(Instant::now()),
        }
    }

    fn client(&self) -> Result<&bollard::Docker, Error> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let socket = self.socket.to_string_lossy();
        // bollard drops this version from each path, so a daemon of any age answers in its own version.
        let version = bollard::API_DEFAULT_VERSION;
        let client = bollard::Docker::connect_with_unix(&socket, REQUEST_TIMEOUT_SECONDS, version);
        let client = self.checked(client)?.with_request_modifier(fix_login_encoding);
        Ok(self.client.get_or_init(|| client))
    }

    /// Converts the error of a call to bollard.
    fn checked<T>(&self, result: Result<T, bollard::errors::Error>) -> Result<T, Error> {
        result.map_err(|error| Error::new(&self.socket, error))
    }

    /// Makes a call with a shorter timeout than the client's own.
    async fn within<T>(
        &self,
        duration: Duration,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        match timeout(duration, call).await {
            Ok(result) => result,
            Err(elapsed) => Err(Error::unreachable(&self.socket, elapsed)),
        }
    }

    async fn info(&self) -> Result<SystemInfo, Error> {
        self.checked(self.client()?.info().await)
    }

    async fn facts(&self) -> Result<Facts, Error> {
        let ask = || async {
            let info = self.info().await?;
            let capabilities = Capabilities {
                cpus: Cpus::whole(info.ncpu.unwrap_or(1).unsigned_abs()),
                has_cpusets: info.cpu_set != Some(false),
            };
            Ok(Facts { capabilities, security: Security::new(self.allowances, &info) })
        };
        self.facts.get_or_try_init(ask).await.copied()
    }
}

#[async_trait]
impl ContainerEngine for Docker {
    async fn ping(&self) -> Result<(), RuntimeError> {
        let ping = async { self.checked(self.client()?.ping().await) };
        self.within(PING_TIMEOUT, ping).await?;
        Ok(())
    }

    async fn capabilities(&self) -> Result<Capabilities, RuntimeError> {
        Ok(self.facts().await?.capabilities)
    }

    async fn cdi_devices(&self) -> Result<Vec<String>, RuntimeError> {
        let devices = self.info().await?.discovered_devices.unwrap_or_default();
        Ok(devices.into_iter().filter_map(|device| device.id).collect())
    }

    async fn image_directories(&self) -> Result<Vec<PathBuf>, RuntimeError> {
        Ok(images::directories(&self.info().await?))
    }

    async fn check_installation(&self) -> Result<Vec<Finding>, Finding> {
        match self.info().await {
            Ok(info) => Ok(doctor::check(&info)),
            Err(error) => Err(doctor::unreachable(&error)),
        }
    }

    async fn find_image(&self, name: &str) -> Result<Option<Image>, RuntimeError> {
        self.inspect_image(name).await.map_err(|error| error.classify_pull(name))
    }

    async fn pull_image(
        &self,
        name: &str,
        login: Option<&Secret>,
        stall_timeout: Seconds,
        on_progress: OnProgress<'_>,
    ) -> Result<Image, RuntimeError> {
        self.pull(name, login, stall_timeout, on_progress).await?;
        let missing = || "the pull ended, and Docker still lacks it".to_owned();
        self.find_image(name).await?.ok_or_else(|| RuntimeError::BadImage(missing()))
    }

    async fn node_image(&self) -> Result<Image, RuntimeError> {
        self.find_or_import_node_image().await
    }

    async fn image_names(&self) -> Result<Vec<String>, RuntimeError> {
        Ok(self.within(SAMPLE_TIMEOUT, self.list_image_names()).await?)
    }

    async fn remove_image(&self, id: &str, names: &[String]) -> Result<bool, RuntimeError> {
        match self.remove_unused_image(id, names).await {
            Err(error) if error.has_status(CONFLICT) => Ok(false),
            removed => Ok(removed?),
        }
    }

    async fn stats(&self, name: &ContainerName) -> Result<ContainerStats, RuntimeError> {
        Ok(self.within(SAMPLE_TIMEOUT, self.read_stats(name)).await?)
    }

    async fn container_storage(
        &self,
        name: &ContainerName,
    ) -> Result<ContainerStorage, RuntimeError> {
        let container = self.within(SAMPLE_TIMEOUT, self.inspect_container(&name.0)).await?;
        Ok(container.map(containers::storage).unwrap_or_default())
    }

    async fn tenant(&self, container_id: &str, node: &NodeName) -> Result<Tenant, RuntimeError> {
        let container = self.inspect_container(container_id).await?.unwrap_or_default();
        let labels = container.config.and_then(|config| config.labels).unwrap_or_default();
        let is_running = container.state.is_some_and(|state| state.running == Some(true));
        Ok(match labels::to_assignment(&labels) {
            Some(assignment) if labels::is_of_node(&labels, node) => {
                Tenant::Attempt { id: assignment.id, is_running }
            }
            _ => Tenant::Other,
        })
    }

    async fn run_trial(&self, trial: Trial) -> Result<TrialResult, RuntimeError> {
        self.run_and_remove(trial).await
    }

    async fn remove_trials(&self) -> Result<(), RuntimeError> {
        Ok(self.remove_trials_older_than(Seconds(0)).await?)
    }
}
