//! REST under /api/v1. The OpenAPI document is generated from the handlers.
//!
//! - `server`: what stands before every route: connections, authentication, permissions and limits.
//! - `routes`: the handlers. [`router`] lists them all.
//! - `services`: the state that handlers share. `cache`: costly answers that callers share.

pub(crate) mod cache;
pub(crate) mod routes;
pub(crate) mod server;
mod services;

use std::sync::Arc;

use axum::{
    Json,
    extract::{DefaultBodyLimit, State},
    middleware,
    routing::{get, post},
};
use remuda_common::{
    base::{error::UserError, units::Bytes},
    protocol::telemetry,
};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(crate) use self::services::Services;
use self::{
    routes::{
        admin, agents, artifacts, bookings, cluster, for_portal, gpu_test, heads,
        jobs::{self, explain, logs, outputs, results, retry, sessions, submission, updates},
        keys::{recovery, rotation},
        login_links, machines, monitoring, nodes, policy, review, secrets, slurm, tokens, users,
    },
    server::auth_middleware,
};
pub(crate) use self::{
    routes::{
        cluster::status_for,
        jobs::{explain::on_a_copy, sessions::Sessions},
        login_links::LoginLinks,
        policy::usage_in,
    },
    server::{
        connection_limit::ConnectionPermit,
        connections::{Frontend, Listeners, Peer, Relayed, accept},
        error::ApiError,
        leavers::watch_for_leavers,
        throttle::Throttle,
    },
};

pub(crate) const API: &str = "/api/v1";
const MAX_BODY: Bytes = Bytes::mib(1);

type Shared = State<Arc<Services>>;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "remuda",
        description = "A GPU cluster scheduler. Every error has an `Error` as its body. \
                       The schemas also describe the messages on NATS."
    ),
    security(("token" = [])),
    components(schemas(
        UserError,
        telemetry::Heartbeat,
        telemetry::NodeUsage,
        telemetry::ClusterUsage,
        telemetry::JobEvent,
        telemetry::NodeEvent,
    ))
)]
struct Document;

pub(crate) fn router(services: Arc<Services>) -> axum::Router {
    let api = OpenApiRouter::new()
        .routes(routes!(jobs::list, submission::submit))
        .routes(routes!(submission::plan))
        .routes(routes!(jobs::show))
        .routes(routes!(jobs::watch))
        .routes(routes!(jobs::cancel))
        .routes(routes!(updates::update))
        .routes(routes!(updates::hold))
        .routes(routes!(updates::release))
        .routes(routes!(retry::retry))
        .routes(routes!(sessions::open))
        .routes(routes!(outputs::list))
        .routes(routes!(artifacts::delete_files))
        .routes(routes!(artifacts::show))
        .routes(routes!(artifacts::has, artifacts::get, artifacts::put))
        .routes(routes!(artifacts::close_upload))
        .routes(routes!(secrets::list))
        .routes(routes!(secrets::set, secrets::remove))
        .routes(routes!(explain::trace))
        .routes(routes!(explain::why))
        .routes(routes!(explain::history))
        .routes(routes!(logs::log))
        .routes(routes!(nodes::nodes))
        .routes(routes!(nodes::gpus))
        .routes(routes!(nodes::drain))
        .routes(routes!(nodes::resume))
        .routes(routes!(nodes::lost))
        .routes(routes!(nodes::label))
        .routes(routes!(gpu_test::run))
        .routes(routes!(admin::log_level))
        .routes(routes!(admin::audit))
        .routes(routes!(admin::export_audit))
        .routes(routes!(admin::backup))
        .routes(routes!(recovery::list, recovery::add))
        .routes(routes!(recovery::challenge))
        .routes(routes!(recovery::remove))
        .routes(routes!(rotation::show, rotation::start))
        .routes(routes!(review::show, review::confirm))
        .routes(routes!(machines::list))
        .routes(routes!(machines::remove))
        .routes(routes!(heads::list))
        .routes(routes!(heads::remove))
        .routes(routes!(submission::predict))
        .routes(routes!(monitoring::tasks))
        .routes(routes!(monitoring::job_usage))
        .routes(routes!(monitoring::pool_usage))
        .routes(routes!(monitoring::events))
        .routes(routes!(cluster::status))
        .routes(routes!(policy::show, policy::apply))
        .routes(routes!(policy::set))
        .routes(routes!(policy::classes))
        .routes(routes!(policy::usage))
        .routes(routes!(bookings::list, bookings::book))
        .routes(routes!(bookings::cancel))
        .routes(routes!(users::list))
        .routes(routes!(users::set, users::remove))
        .routes(routes!(tokens::list, tokens::create))
        .routes(routes!(tokens::renew))
        .routes(routes!(tokens::revoke));
    let (router, mut document) =
        OpenApiRouter::with_openapi(Document::openapi()).nest(API, api).split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);

    router
        .route("/api/v1/openapi.json", get(async || Json(document)))
        .route("/healthz", get(health))
        .route("/metrics", get(monitoring::metrics))
        // The routes between coordinators and agents are internal, and may change in any release.
        .route("/api/v1/agent/inheritance", get(agents::inheritance))
        .route("/api/v1/agent/checkpoint", post(results::report_checkpoint))
        .route("/api/v1/agent/kept-results", get(results::judge_kept).post(results::report_kept))
        .route("/api/v1/agent/trace", post(agents::trace))
        .route("/api/v1/agent/session", get(sessions::answer))
        .route("/api/v1/agent/introduction", get(machines::introduction))
        .route("/api/v1/agent/join", post(machines::join))
        .route("/api/v1/agent/welcome", get(machines::welcome))
        .route("/api/v1/agent/trust", post(rotation::report_trust))
        .route("/api/v1/agent/relay", get(machines::relay))
        .route("/api/v1/agent/bus", get(machines::bus))
        .route("/api/v1/agent/head-files", get(heads::files))
        .route("/api/v1/agent/head", post(heads::join))
        .route("/api/v1/agent/head-report", post(heads::report))
        .route("/api/v1/agent/roster", get(heads::roster))
        .route("/api/v1/agent/forward", get(heads::forward))
        // The routes that only the portal uses are internal too.
        .route("/api/v1/portal/link", post(login_links::create))
        .route("/api/v1/portal/session", post(login_links::redeem))
        .route("/api/v1/portal/me", get(for_portal::me))
        .route("/api/v1/portal/jobs", get(for_portal::search))
        .route("/api/v1/portal/jobs/{id}/attempts", get(for_portal::attempts))
        .route("/api/v1/portal/jobs/{id}/usage", get(for_portal::usage))
        .route("/api/v1/portal/jobs/{id}/outputs/{task}", get(outputs::archive))
        .route("/api/v1/portal/nodes/{name}", get(for_portal::node))
        .route("/api/v1/portal/forecast", post(submission::forecast))
        // So are the routes of Slurm's commands.
        .route("/api/v1/slurm/jobs", post(slurm::listing::list))
        .route("/api/v1/slurm/jobs/{id}/cancel", post(slurm::cancel_tasks))
        .route("/api/v1/slurm/jobs/{id}/requeue", post(slurm::requeue))
        .route("/api/v1/slurm/cluster", get(slurm::cluster::show))
        .route("/api/v1/slurm/associations", get(slurm::cluster::associations))
        .route_layer(middleware::from_fn_with_state(
            services.clone(),
            auth_middleware::authorise_and_audit,
        ))
        .layer(DefaultBodyLimit::max(MAX_BODY.length()))
        .layer(middleware::map_response_with_state(services.clone(), heads::add_heads_header))
        .layer(middleware::from_fn_with_state(services.clone(), rotation::name_new_authority))
        .with_state(services)
}

async fn health(State(services): Shared) -> Result<&'static str, ApiError> {
    match services.leader.trouble() {
        Some(trouble) => Err(ApiError::unavailable(trouble)),
        None => Ok("ok\n"),
    }
}
