//! The pages. A module's `page` answers a GET, and its `act` answers a POST.
//!
//! A form is posted to the page that it is on. After a change, `act` redirects with a notice. If the
//! form has errors, `act` shows the page again with what was typed.

mod audit;
mod classes;
mod job;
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

use crate::session::Portal;

pub fn router() -> Router<Arc<Portal>> {
    Router::new()
        .route("/", get(overview::page))
        .route("/jobs", get(jobs::page))
        .route("/jobs/{id}", get(job::page).post(job::act))
        .route("/jobs/{id}/feed", get(job::log::feed))
        .route("/jobs/{id}/log", get(job::log::search))
        .route("/jobs/{id}/log.txt", get(job::log::download))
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

/// A response that the browser saves as a file.
fn download(content_type: &str, name: &str, body: impl IntoResponse) -> Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(CONTENT_TYPE, content_type), (CONTENT_DISPOSITION, &disposition)], body).into_response()
}
