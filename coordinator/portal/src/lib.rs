//! The web portal: HTML pages, rendered on the server from what REST answers to the visitor's own
//! token. The portal reaches the coordinator only through [`Backend`].
//!
//! Internal to remuda. To add a page, write a module in `pages`, give it a route in
//! `pages::router`, and list it in the menu in `layout`. The style sheets and the script are in
//! the `assets` directory beside `src`.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `assets`, `rest`: the static files, and the client that calls REST inside this process.
//! - `ui`: the pieces that pages are made of, such as tables, forms and charts.
//! - `caches`: costly data that all visitors share.
//! - `session`: the portal's state, the visitor, and cookies.
//! - `layout`: a page, and the document and menu around it.
//! - `server`: middleware, logging in, and live updates.
//! - `pages`: one module for each page.

mod assets;
mod caches;
mod layout;
mod pages;
mod rest;
mod server;
mod session;
mod ui;

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use remuda_common::base::error::UserError;
use remuda_coordinator::portal_backend::{ApiError, Backend};

use crate::{
    layout::Page,
    server::{login, middleware},
    session::Portal,
};

/// Builds the portal's routes. A coordinator calls this when it becomes the leader.
pub fn router(backend: Backend) -> Router {
    let portal = Arc::new(Portal::new(backend));
    pages::router()
        .route_layer(from_fn_with_state(portal.clone(), middleware::serve_page))
        .route("/login", get(login::page).post(login::with_token))
        .route("/login/{code}", get(login::with_link))
        .route("/logout", post(login::log_out))
        .route("/assets/{name}", get(assets::serve))
        .fallback(not_found)
        .layer(from_fn(middleware::protect))
        .with_state(portal)
}

/// Answers a path that neither REST nor the portal has.
async fn not_found(request: Request) -> Response {
    if request.uri().path().starts_with("/api/") {
        let error = UserError::new("no such path").hint("see /api/v1/openapi.json");
        return ApiError::new(StatusCode::NOT_FOUND, error).into_response();
    }
    let error = UserError::new("there is no such page").hint("check the address");
    layout::without_menu(&Page::of_error(&ApiError::new(StatusCode::NOT_FOUND, error)))
}
