//! The first contact with a cluster of which only a token is known.

use remuda_common::{
    auth::token::{Token, certificate_pin},
    base::{error::UserError, secrets::Secret},
    protocol::{agent::ApiEndpoint, enrollment::ServerInfo},
};

use crate::{error::Error, http::Client, routes};

/// Asks a server who it is, without checking its certificate, so the answer proves nothing. This
/// works even when a wrong clock makes every certificate invalid.
pub async fn fetch_server_info(url: &str) -> Result<ServerInfo, Error> {
    let client = Client::untrusted(url).map_err(Error::Refused)?;
    client.call(routes::agent::server_info()).await
}

/// Checks that the server at a token's URL has the authority that the token pins, and gives an
/// endpoint that trusts only that authority. The token's secret is not sent before then.
pub async fn verify_server(token: &Token) -> Result<(ApiEndpoint, ServerInfo), Error> {
    let server = fetch_server_info(&token.url).await?;
    // The server's chain leads back to a former authority too, and its first response names the current one.
    let mut authorities = server.authority.iter().chain(&server.former_authorities);
    let authority = authorities.find(|pem| Some(certificate_pin(pem)) == token.pin).cloned();
    let is_pinned = authority.is_some() || (token.pin.is_none() && server.authority.is_none());
    if server.issuer != token.issuer() || !is_pinned {
        let message = format!(
            "the token is of another cluster than the one at {}, or that has a new authority",
            token.url
        );
        let error = UserError::new(message).hint("get a new one there, with `remuda token create`");
        return Err(Error::Refused(error));
    }
    let secret = Secret(token.to_string());
    let endpoint = ApiEndpoint::new(token.url.clone(), authority, Some(secret));
    Ok((endpoint, server))
}
