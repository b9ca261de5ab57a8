//! Serves the style sheet, the script and the icon, which are compiled into the binary.

use std::sync::LazyLock;

use axum::{
    extract::Path,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};

struct Asset {
    name: &'static str,
    content_type: &'static str,
    text: &'static str,
}

const ASSETS: [Asset; 3] = [
    Asset {
        name: "portal.css",
        content_type: "text/css; charset=utf-8",
        text: concat!(
            include_str!("../assets/theme.css"),
            include_str!("../assets/layout.css"),
            include_str!("../assets/components.css"),
            include_str!("../assets/figures.css"),
        ),
    },
    Asset {
        name: "portal.js",
        content_type: "text/javascript; charset=utf-8",
        text: include_str!("../assets/portal.js"),
    },
    Asset {
        name: "icon.svg",
        content_type: "image/svg+xml",
        text: include_str!("../assets/icon.svg"),
    },
];

/// An asset's URL. It changes whenever any asset does, so a browser may cache it for ever.
pub fn url(name: &str) -> String {
    static CHECKSUM: LazyLock<u32> =
        LazyLock::new(|| crc32fast::hash(ASSETS.map(|asset| asset.text).concat().as_bytes()));
    format!("/assets/{name}?{:x}", *CHECKSUM)
}

pub async fn serve(Path(name): Path<String>) -> Response {
    let Some(asset) = ASSETS.iter().find(|asset| asset.name == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let headers =
        [(CONTENT_TYPE, asset.content_type), (CACHE_CONTROL, "max-age=31536000, immutable")];
    (headers, asset.text).into_response()
}
