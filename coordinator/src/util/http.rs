//! The HTTP client for servers outside the cluster: S3 and webhooks.

use std::time::Duration;

use remuda_common::base::url::WebUrl;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A builder of a client for `url`. For HTTPS, building reads the machine's certificates, and blocks.
pub(crate) fn web_client(url: &WebUrl) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT);
    if url.is_encrypted() { builder } else { builder.tls_certs_only([]) }
}
