//! Connecting to NATS: server URLs, credentials and TLS.

use std::sync::Arc;

use async_nats::{Auth, AuthError, ConnectOptions, ServerAddr};
use nkeys::KeyPair;
use remuda_common::base::error::{UserError, quoted};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};

/// The two halves of a NATS credential.
#[derive(Clone)]
pub struct NatsCredentials {
    pub jwt: String,
    pub seed: String,
}

impl NatsCredentials {
    /// The text of a `.creds` file, which NATS's own tools and libraries read.
    pub fn to_file(&self) -> String {
        let block =
            |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n");
        format!("{}\n{}", block("NATS USER JWT", &self.jwt), block("USER NKEY SEED", &self.seed))
    }

    /// Reads a `.creds` file. A JWT starts with `ey`, and a user's seed with `SU`.
    pub fn from_file(text: &str) -> Option<Self> {
        let word =
            |start| text.split_whitespace().find(|word| word.starts_with(start)).map(str::to_owned);
        Some(Self { jwt: word("ey")?, seed: word("SU")? })
    }

    /// Answers the server's challenge.
    fn sign(self, nonce: &[u8]) -> Result<Auth, AuthError> {
        let signature = KeyPair::from_seed(&self.seed).and_then(|key| key.sign(nonce));
        let mut auth = Auth::new();
        auth.jwt = Some(self.jwt);
        auth.signature = Some(signature.map_err(AuthError::new)?);
        Ok(auth)
    }
}

/// Parses URLs that are separated by commas. Every server that is not on loopback must use TLS.
pub fn servers(urls: &str) -> Result<Vec<ServerAddr>, UserError> {
    let is_safe = |server: &ServerAddr| {
        server.tls_required()
            || server.host().parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
    };
    let read = |url: &str| {
        url.trim().parse().ok().filter(is_safe).ok_or_else(|| {
            UserError::new(format!("{} is not the URL of a nats-server", quoted(url)))
                .hint("write `tls://HOST:PORT`; `nats://` is only for loopback")
        })
    };
    urls.split(',').map(read).collect()
}

/// The cryptography that all of remuda's TLS uses.
#[expect(
    deprecated,
    reason = "the other provider is a large C library, and NATS needs ring anyway"
)]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// The certificates in a PEM text, as roots of trust.
pub fn roots(authority: &str) -> Result<RootCertStore, UserError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
    if roots.is_empty() { Err(UserError::new("it holds no certificate in PEM")) } else { Ok(roots) }
}

/// The options for a connection that trusts `authority`, or else the machine's own roots. `credentials`
/// is called at each reconnection, so that a renewed credential takes effect.
pub fn options(
    authority: Option<&str>,
    credentials: impl Fn() -> NatsCredentials + Send + Sync + 'static,
) -> Result<ConnectOptions, UserError> {
    let options = ConnectOptions::with_auth_callback(move |nonce| {
        std::future::ready(credentials().sign(&nonce))
    });
    let Some(authority) = authority else { return Ok(options) };
    let tls = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let tls = tls
        .map_err(|error| UserError::new(format!("cannot set up TLS: {error}")))?
        .with_root_certificates(roots(authority)?)
        .with_no_client_auth();
    Ok(options.tls_client_config(tls))
}
