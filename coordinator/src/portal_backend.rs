//! All that the portal may use of the coordinator.
//!
//! The portal is a REST client: it calls REST inside this process, with the visitor's token. The
//! queries on [`Backend`] are the exception. They fill caches that all visitors share, they change
//! nothing, and they check no permission, so the portal calls [`check_permission`] first.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    http::{Extensions, Request, request::Parts},
    response::Response,
};
use remuda_common::{
    api::{
        monitoring::PoolHistory,
        nodes::{GpuView, NodeView},
        shares::{Usage, UsageBy},
        status::Status,
    },
    auth::users::User,
    base::{
        ids::{ClusterId, JobId, UserName},
        secrets::Secret,
        time::Timestamp,
    },
    policy::Policy,
};
pub use remuda_scheduler::ExpectedRun;
use tokio::sync::OwnedSemaphorePermit;
use tower_service::Service;

use crate::{
    api::{self, ConnectionPermit, Peer, Services},
    auth::accounts::TokenHash,
    history::accounting::Period,
};
pub use crate::{
    api::{
        cache::Cache,
        routes::for_portal::{SESSION_LIFETIME, session_request},
        server::{error::ApiError, permissions::check_permission},
    },
    util::low_priority::run as run_at_low_priority,
};

/// Builds the portal's routes. The binary passes one in, because the portal's crate is above this.
pub type PortalRouter = fn(Backend) -> Router;

/// The portal's handle on a leading coordinator.
#[derive(Clone)]
pub struct Backend {
    services: Arc<Services>,
    rest: Router,
}

/// A node with its GPUs, as the GPU map shows it.
pub struct NodeSnapshot {
    pub node: NodeView,
    pub gpus: Vec<GpuView>,
    /// The jobs on the node, each with its user.
    pub job_owners: Vec<(JobId, UserName)>,
}

/// Calls REST inside this process, as if over one browser's connection.
#[derive(Clone)]
pub struct RestConnection {
    rest: Router,
    /// Where the browser's connection comes from, for the audit log and the connection limits.
    origin: Extensions,
}

/// The routes that a leader serves: REST's and the portal's.
pub(crate) fn router(services: Arc<Services>, portal: PortalRouter) -> Router {
    let rest = api::router(services.clone());
    let pages = portal(Backend { services, rest: rest.clone() });
    rest.merge(pages)
}

/// The id by which REST lists and revokes a token.
pub fn token_id(token: &Secret) -> String {
    TokenHash::of(&token.0).id().to_string()
}

impl RestConnection {
    pub async fn call(&self, mut request: Request<Body>) -> Result<Response, ApiError> {
        *request.extensions_mut() = self.origin.clone();
        let Ok(response) = self.rest.clone().call(request).await;
        match ApiError::of_response(&response) {
            Some(error) => Err(error),
            None => Ok(response),
        }
    }
}

impl Backend {
    pub fn rest_connection(&self, browser_request: &Parts) -> RestConnection {
        let mut origin = Extensions::new();
        if let Some(peer) = browser_request.extensions.get::<Peer>() {
            origin.insert(peer.clone());
        }
        if let Some(permit) = browser_request.extensions.get::<Arc<ConnectionPermit>>() {
            origin.insert(permit.clone());
        }
        RestConnection { rest: self.rest.clone(), origin }
    }

    /// Waits until the user may send another large body. Hold the permit while reading it.
    pub async fn upload_permit(&self, user: &User) -> Option<OwnedSemaphorePermit> {
        self.services.throttle.upload_permit(&user.identity.name).await
    }

    pub fn now(&self) -> Timestamp {
        self.services.clock.now()
    }

    pub fn cluster_id(&self) -> &ClusterId {
        &self.services.cluster
    }

    pub fn uses_tls(&self) -> bool {
        self.services.certificate.is_some()
    }

    /// The first admin, who can be neither changed nor removed.
    pub fn founder(&self) -> &UserName {
        &self.services.founder.name
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.services.leader.policy()
    }

    pub async fn status(&self, user: &User) -> Result<Status, ApiError> {
        api::status_for(&self.services, user).await
    }

    /// Every node, sorted by name.
    pub async fn nodes(&self) -> Result<Vec<NodeSnapshot>, ApiError> {
        let nodes = self.services.leader.read_nodes(|cluster, name| {
            let scheduler = cluster.scheduler();
            let node = scheduler.node(name)?;
            let jobs = node.jobs.iter().filter_map(|id| scheduler.state().job(*id));
            let job_owners = jobs.map(|job| (job.id, job.accepted.user.name.clone())).collect();
            Some(NodeSnapshot { node, gpus: scheduler.gpus_of(name), job_owners })
        });
        Ok(nodes.await?.into_iter().flatten().collect())
    }

    /// Each pool's size and use over time.
    pub async fn pool_history(&self, since: Timestamp) -> Result<Vec<PoolHistory>, ApiError> {
        Ok(self
            .services
            .leader
            .read(move |cluster| cluster.usage_history().of_pools(None, since))
            .await?)
    }

    /// The expected start and end of each running job, and of the oldest waiting ones.
    pub async fn forecast(&self, max_waiting: usize) -> Result<Vec<ExpectedRun>, ApiError> {
        api::on_a_copy(&self.services, move |scheduler, now| {
            scheduler.outlook(now, max_waiting).into_values().collect()
        })
        .await
    }

    pub async fn usage(
        &self,
        by: UsageBy,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<Usage>, ApiError> {
        api::usage_in(&self.services, by, Period { since, until }).await
    }
}
