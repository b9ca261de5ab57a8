//! The style sheet, the script and the icon.

use std::sync::LazyLock;

use axum::{
    extract::Path,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};

const ASSETS: [(&str, &str, &str); 3] = [
    (
        "portal.css",
        "text/css; charset=utf-8",
        concat!(
            include_str!("assets/theme.css"),
            include_str!("assets/layout.css"),
            include_str!("assets/parts.css"),
            include_str!("assets/figures.css"),
        ),
    ),
    ("portal.js", "text/javascript; charset=utf-8", include_str!("assets/portal.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// It changes with the content, so a browser may keep each for ever.
pub(super) fn url(name: &str) -> String {
    static VERSION: LazyLock<u32> =
        LazyLock::new(|| crc32fast::hash(ASSETS.map(|(_, _, text)| text).concat().as_bytes()));
    format!("/assets/{name}?{:x}", *VERSION)
}

pub(super) async fn serve(Path(name): Path<String>) -> Response {
    match ASSETS.into_iter().find(|(own, ..)| *own == name) {
        Some((_, kind, text)) => {
            ([(CONTENT_TYPE, kind), (CACHE_CONTROL, "max-age=31536000, immutable")], text)
                .into_response()
        }
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
