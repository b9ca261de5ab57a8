//! What a page is given: the portal's shared state, and the visitor who asked for the page.

pub mod cookies;

use std::sync::Arc;

use axum::response::{IntoResponse, Redirect, Response};
use remuda_common::{auth::users::User, base::time::Timestamp};
use remuda_coordinator::portal_backend::{self, Backend};

use self::cookies::Cookies;
use crate::{
    caches::{Caches, cluster_snapshot::ClusterSnapshot},
    rest::{ApiResult, RestClient},
    ui::form::Form,
};

/// The state that all requests share.
pub struct Portal {
    pub backend: Backend,
    pub cookies: Cookies,
    pub caches: Caches,
}

impl Portal {
    pub fn new(backend: Backend) -> Self {
        let cookies = Cookies::new(backend.cluster_id(), backend.uses_tls());
        Self { backend, cookies, caches: Caches::default() }
    }
}

/// A logged-in user, and one request of theirs. Pages take it as an `Extension`.
#[derive(Clone)]
pub struct Visitor {
    pub portal: Arc<Portal>,
    pub rest: RestClient,
    pub user: User,
    /// The query of a GET, or the body of a POST.
    pub form: Form,
    pub now: Timestamp,
}

impl Visitor {
    /// Fails unless the visitor's access role allows a REST route.
    pub fn require(&self, method: &str, path: &str) -> ApiResult<()> {
        portal_backend::check_permission(&self.user, method, path)
    }

    /// Whether the visitor's access role allows a REST route.
    pub fn may(&self, method: &str, path: &str) -> bool {
        self.require(method, path).is_ok()
    }

    /// The shared snapshot, if the visitor may read everything that it is made from.
    pub async fn cluster_snapshot(&self) -> ApiResult<Arc<ClusterSnapshot>> {
        for route in ["/status", "/nodes", "/gpus", "/pools/usage"] {
            self.require("GET", route)?;
        }
        let load = ClusterSnapshot::load(self.portal.backend.clone(), self.user.clone());
        self.portal.caches.cluster.get((), load).await
    }

    /// Sends the visitor to a page, which shows `notice` to say what was done.
    pub fn redirect(&self, path: &str, notice: &str) -> Response {
        (self.portal.cookies.set_notice(notice), Redirect::to(path)).into_response()
    }
}
