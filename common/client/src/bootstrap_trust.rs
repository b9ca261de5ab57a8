//! The first contact with a cluster, of which only a token is known.

use remuda_common::{
    auth::token::{Token, pin_of},
    base::{error::UserError, secrets::Secret},
    protocol::{agent::ApiEndpoint, enrollment::ServerInfo},
};

use crate::{Endpoint, Error};

/// Anyone may have written the answer. It still works when a wrong clock fails every certificate.
pub async fn introduce(url: &str) -> Result<ServerInfo, Error> {
    let stranger = Endpoint::untrusted(url).map_err(Error::UserError)?;
    stranger.call(stranger.get("agent/introduction")).await
}

/// The token's secret goes nowhere before the server has proved to be the one that made it.
pub async fn meet(token: &Token) -> Result<(ApiEndpoint, ServerInfo), Error> {
    let found = introduce(&token.url).await?;
    if found.issuer != token.issuer() || found.authority.as_deref().map(pin_of) != token.pin {
        let fault = format!(
            "the token is of another cluster than the one at {}, or that has a new authority",
            token.url
        );
        return Err(Error::UserError(
            UserError::new(fault).hint("get a new one there, with `remuda token create`"),
        ));
    }
    let url = token.url.clone();
    let token = Some(Secret(token.to_string()));
    Ok((ApiEndpoint::to(url, found.authority.clone(), token), found))
}
