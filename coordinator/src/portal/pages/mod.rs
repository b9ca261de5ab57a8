//! The pages. A form is posted to the page that it is on, which comes again if the form is refused.

mod audit;
mod classes;
mod job;
mod job_log;
mod job_usage;
mod job_wait;
mod jobs;
mod log_level;
mod node;
mod nodes;
mod overview;
mod policy;
mod submit;
mod timeline;
mod tokens;
mod usage;
mod users;

use std::sync::Arc;

use axum::{
    Router,
    http::header::{CONTENT_DISPOSITION, CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};

pub(super) use self::{
    timeline::Outlook,
    usage::{UsageKey, UsageSums},
};
use super::Portal;

pub(super) fn router() -> Router<Arc<Portal>> {
    Router::new()
        .route("/", get(overview::page))
        .route("/jobs", get(jobs::page))
        .route("/jobs/{id}", get(job::page).post(job::act))
        .route("/jobs/{id}/feed", get(job_log::feed))
        .route("/jobs/{id}/log", get(job_log::search))
        .route("/jobs/{id}/log.txt", get(job_log::download))
        .route("/jobs/{id}/outputs/{task}", get(job::outputs))
        .route("/timeline", get(timeline::page))
        .route("/submit", get(submit::page).post(submit::act))
        .route("/nodes", get(nodes::page))
        .route("/nodes/{name}", get(node::page).post(node::act))
        .route("/classes", get(classes::page))
        .route("/usage", get(usage::page))
        .route("/usage.csv", get(usage::csv))
        .route("/policy", get(policy::page).post(policy::act))
        .route("/users", get(users::page).post(users::act))
        .route("/tokens", get(tokens::page).post(tokens::act))
        .route("/audit", get(audit::page))
}

fn download(kind: &str, name: &str, body: impl IntoResponse) -> Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(CONTENT_TYPE, kind), (CONTENT_DISPOSITION, &disposition)], body).into_response()
}
