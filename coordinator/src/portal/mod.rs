//! The portal: HTML pages, made from what REST answers to the visitor's own token.

mod api;
mod assets;
mod chart;
mod form;
mod frame;
mod gate;
mod live;
mod map;
mod pages;
mod panorama;
mod parts;
mod session;

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::Request,
    http::StatusCode,
    middleware,
    response::{IntoResponse, Response},
    routing::get,
};
use remuda_common::{
    api::{explanation::Explanation, shares::ClassView},
    auth::users::User,
    base::{error::UserError, ids::JobId, time::Timestamp},
};

use self::{api::Api, form::Form, frame::Page, panorama::Panorama};
use crate::{Services, api::ApiError, util::cache::Cache};

struct Portal {
    rest: Router,
    services: Arc<Services>,
    /// These cost more the larger the cluster is, and are the same for everyone.
    panorama: Cache<(), Panorama>,
    outlook: Cache<(), pages::Outlook>,
    classes: Cache<(), Vec<ClassView>>,
    usage: Cache<pages::UsageKey, pages::UsageSums>,
    whys: Cache<JobId, Explanation>,
}

/// Someone who is logged in, and what they have asked for.
#[derive(Clone)]
struct Visitor {
    portal: Arc<Portal>,
    api: Api,
    user: User,
    form: Form,
    now: Timestamp,
}

type Visit = Extension<Visitor>;
type Answer<T = Page> = Result<T, ApiError>;

impl Visitor {
    /// By the rule of that route of REST.
    fn require(&self, method: &str, path: &str) -> Answer<()> {
        crate::api::permit(&self.user, method, path)
    }

    fn may(&self, method: &str, path: &str) -> bool {
        self.require(method, path).is_ok()
    }
}

pub(crate) fn beside(rest: Router, services: Arc<Services>) -> Router {
    let portal = Arc::new(Portal {
        rest: rest.clone(),
        services,
        panorama: Cache::default(),
        outlook: Cache::default(),
        classes: Cache::default(),
        usage: Cache::default(),
        whys: Cache::default(),
    });
    let pages = pages::router()
        .route_layer(middleware::from_fn_with_state(portal.clone(), gate::admit))
        .route("/login", get(session::page).post(session::with_token))
        .route("/login/{code}", get(session::with_link))
        .route("/logout", axum::routing::post(session::end))
        .route("/assets/{name}", get(assets::serve))
        .fallback(unknown)
        .layer(middleware::from_fn(gate::protect))
        .with_state(portal);
    rest.merge(pages)
}

async fn unknown(request: Request) -> Response {
    let missing =
        |what: &str, hint| ApiError(StatusCode::NOT_FOUND, UserError::new(what).hint(hint));
    if request.uri().path().starts_with("/api/") {
        missing("no such path", "see /api/v1/openapi.json").into_response()
    } else {
        frame::bare(&Page::of_error(&missing("there is no such page", "check the address")))
    }
}
