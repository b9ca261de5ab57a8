//! The head's certificate, for REST and NATS. The cluster's own authority issues it, unless the site
//! provides one.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SerialNumber,
};
use remuda_client::{
    bus::provider,
    files::{self, PRIVATE, if_present},
};
use remuda_common::{
    auth::token::certificate_pin,
    base::{error::UserError, time::Timestamp, units::Seconds},
    job::bundle::Digest,
};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    Keys,
    auth::succession,
    config::{Config, SiteCertificate},
    util::clock_file,
};

pub const AUTHORITY: &str = "authority.pem";
pub(crate) const AUTHORITY_KEY: &str = "authority.key";
/// The ALPN protocol by which one head asks another about its keys. A head answers it itself, and
/// does not pass it on to the leader.
pub(crate) const KEYS_PROTOCOL: &[u8] = b"remuda-keys";
const SERVER_FILE: &str = "server.pem";
const MAX_RENEWAL_INTERVAL: Seconds = Seconds::minutes(1);
/// The limit on the size of a site's authority, which is sent to an agent with every task.
const MAX_AUTHORITY_BYTES: usize = 16 * 1024;

/// The file with the head's certificate. The key is in the same file, so that both are replaced at
/// once.
pub fn server_file(config: &Config) -> PathBuf {
    config.state_dir.join(SERVER_FILE)
}

/// What a certificate was issued for, as JSON on the first line of its file. PEM readers skip it.
#[derive(Serialize, Deserialize)]
struct Label {
    names: BTreeSet<String>,
    life: Seconds,
    expires: Timestamp,
    /// The pin of the authority that the issuing one has replaced, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    after: Option<Digest>,
}

/// Gives a certificate its subject, a random serial number and its period of validity.
fn with_subject(
    mut params: CertificateParams,
    name: &str,
    expires: SystemTime,
) -> CertificateParams {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(uuid::Uuid::new_v4().as_bytes()));
    // Valid since long ago, so that a head whose date has jumped ahead locks nobody out.
    params.not_before = rcgen::date_time_ymd(2000, 1, 1);
    params.not_after = expires.into();
    params
}

pub(super) fn authority_params() -> CertificateParams {
    let expires = rcgen::date_time_ymd(2100, 1, 1).into();
    let mut params = with_subject(CertificateParams::default(), "remuda authority", expires);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// Reads the key of the cluster's own authority, and creates it if there is none.
pub(super) fn authority_key(state_dir: &Path) -> anyhow::Result<KeyPair> {
    let pem = files::read_or_create(&state_dir.join(AUTHORITY_KEY), || {
        Ok(KeyPair::generate()?.serialize_pem())
    })?;
    KeyPair::from_pem(&pem).with_context(|| format!("{AUTHORITY_KEY} is damaged"))
}

fn read(path: &Path) -> Result<String, UserError> {
    fs::read_to_string(path)
        .map_err(|error| UserError::new(format!("cannot read {}: {error}", path.display())))
}

/// The authority that clients must trust, in PEM. `None` if there is no TLS, or if the system's
/// roots are enough. This blocks.
pub fn authority(config: &Config) -> anyhow::Result<Option<String>> {
    match &config.tls {
        _ if !config.is_encrypted() => Ok(None),
        Some(site) => Ok(site.authority()?),
        None => {
            let make =
                || Ok(authority_params().self_signed(&authority_key(&config.state_dir)?)?.pem());
            files::read_or_create(&config.state_dir.join(AUTHORITY), make)
                .map(|pem| Some(pem + "\n"))
        }
    }
}

fn chain(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}

fn server_config(pem: &str) -> anyhow::Result<ServerConfig> {
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .context("there is no unencrypted key in PEM")?;
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain(pem), key)?;
    config.alpn_protocols =
        vec![KEYS_PROTOCOL.to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    Ok(config)
}

/// The roots of a client that trusts `authority`, or else the machine's own. This blocks.
pub(crate) fn client_roots(authority: Option<&str>) -> Result<RootCertStore, UserError> {
    if let Some(authority) = authority {
        return remuda_client::bus::roots(authority);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(roots)
}

/// Checks that `pem` has a usable key, and a certificate that a client with `roots` accepts for `host`.
fn verify(pem: &str, roots: RootCertStore, host: &str) -> anyhow::Result<()> {
    let chain = chain(pem);
    let (leaf, intermediates) = chain.split_first().context("it holds no certificate in PEM")?;
    server_config(pem)?;
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?;
    let name = ServerName::try_from(host)?;
    verifier.verify_server_cert(leaf, intermediates, &name, &[], UnixTime::now())?;
    Ok(())
}

impl SiteCertificate {
    fn authority(&self) -> Result<Option<String>, UserError> {
        let Some(path) = &self.authority else { return Ok(None) };
        let text = read(path)?;
        // Only the certificates are taken, because anyone may fetch the result and the file may
        // also hold a private key.
        let mut pem = String::new();
        for block in text.split_inclusive("-----END CERTIFICATE-----") {
            if let Some(start) = block.find("-----BEGIN CERTIFICATE-----") {
                pem += &block[start..].replace('\r', "");
                pem.push('\n');
            }
        }
        remuda_client::bus::roots(&pem).map_err(|error| error.at(path.display()))?;
        if pem.len() > MAX_AUTHORITY_BYTES {
            Err(UserError::new("it is over 16 KiB")
                .hint("keep only the authority that signed the head's certificate")
                .at(path.display()))
        } else {
            Ok(Some(pem))
        }
    }

    /// Reads the site's certificate and its key. They are checked as a client would check them,
    /// because a wrong certificate would lock every node out.
    pub fn load(&self, host: &str) -> Result<String, UserError> {
        let pem = format!("{}\n{}", read(&self.certificate)?, read(&self.key)?);
        let roots = client_roots(self.authority()?.as_deref())?;
        verify(&pem, roots, host).map_err(|error| {
            UserError::new(format!("{} cannot serve {host}: {error:#}", self.certificate.display()))
                .hint("it needs that name, its own key, its whole chain, and an authority that is not itself; give that too, unless every machine trusts it")
        })?;
        Ok(pem)
    }
}

/// A certificate from the cluster's own authority, with its key. The `current` one is kept while it
/// has the right names and issuer, and two thirds of its life left.
fn self_issued_certificate(
    config: &Config,
    current: Option<&str>,
    now: Timestamp,
) -> anyhow::Result<String> {
    let mut names =
        BTreeSet::from([config.host()?, "localhost".to_owned(), "127.0.0.1".to_owned()]);
    if let Ok(hostname) = gethostname::gethostname().into_string()
        && ServerName::try_from(hostname.as_str()).is_ok()
    {
        names.insert(hostname);
    }
    let life = config.limits.certificate_life;
    let former = succession::read(&config.state_dir)?;
    let after = former.first().map(|former| certificate_pin(&former.certificate));
    if let Some(pem) = current
        && let Ok(label) = serde_json::from_str::<Label>(pem.lines().next().unwrap_or_default())
        && label.names == names
        && label.life == life
        && label.after == after
        && now + life.share(2, 3) < label.expires
    {
        return Ok(pem.to_owned());
    }

    let key = KeyPair::generate()?;
    let expires = now + life;
    let end = UNIX_EPOCH + Duration::from_millis(expires.millis().unsigned_abs());
    let alternative_names: Vec<_> = names.iter().cloned().collect();
    let mut params = with_subject(CertificateParams::new(alternative_names)?, "remuda head", end);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let certificate = params
        .signed_by(&key, &Issuer::new(authority_params(), authority_key(&config.state_dir)?))?;
    let endorsements: String = former.iter().map(|former| former.endorsement.as_str()).collect();
    Ok(format!(
        "{}\n{}{endorsements}{}",
        serde_json::to_string(&Label { names, life, expires, after })?,
        certificate.pem(),
        key.serialize_pem()
    ))
}

/// For the routes between nats-servers: their authority, and this head's certificate with its key.
/// Only heads can make either, so neither needs to expire.
pub(crate) fn for_routes(keys: &Keys, host: &str) -> anyhow::Result<[String; 2]> {
    // PKCS #8 around an Ed25519 seed, as in RFC 8410.
    let der = [&hex::decode("302e020100300506032b657004220420")?[..], &keys.routes_seed()].concat();
    let authority_key = KeyPair::try_from(der)?;
    let key = KeyPair::generate()?;
    let authority = authority_params().self_signed(&authority_key)?;
    let mut params = with_subject(
        CertificateParams::new([host.to_owned()])?,
        "remuda route",
        rcgen::date_time_ymd(2100, 1, 1).into(),
    );
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    let certificate = params.signed_by(&key, &Issuer::new(authority_params(), authority_key))?;
    Ok([authority.pem(), certificate.pem() + &key.serialize_pem()])
}

/// Brings the file of the head's certificate up to date, and returns its content. This blocks.
pub fn renew(config: &Config, now: Timestamp) -> anyhow::Result<String> {
    let current = if_present(fs::read_to_string(server_file(config)))?;
    let pem = match &config.tls {
        Some(site) => site.load(&config.host()?)?,
        None => self_issued_certificate(config, current.as_deref(), now)?,
    };
    if current.as_ref() != Some(&pem) {
        files::replace(&server_file(config), pem.as_bytes(), PRIVATE)?;
    }
    Ok(pem)
}

/// The certificate that the head is serving.
pub(crate) struct ServedCertificate {
    pem: String,
    pub config: Arc<ServerConfig>,
    /// Why the last renewal failed, if it did.
    pub trouble: Option<String>,
}

impl ServedCertificate {
    fn of(pem: String) -> anyhow::Result<Self> {
        Ok(Self { config: server_config(&pem)?.into(), pem, trouble: None })
    }

    /// Loads the certificate to serve, if TLS is on. If it cannot be renewed, the previous one is
    /// used, so that a full disk does not stop a coordinator from starting. This blocks.
    pub fn open(config: &Config, now: Timestamp) -> anyhow::Result<Option<watch::Sender<Self>>> {
        if !config.is_encrypted() {
            return Ok(None);
        }
        let pem = renew(config, now)
            .or_else(|error| fs::read_to_string(server_file(config)).map_err(|_| error))?;
        Ok(Some(watch::Sender::new(Self::of(pem)?)))
    }
}

/// Renews the certificate at intervals. `remuda nats` notices the new file by itself.
pub(crate) async fn keep_renewed(
    config: Arc<Config>,
    served: watch::Sender<ServedCertificate>,
) -> anyhow::Result<()> {
    loop {
        let renewal = async {
            let config = config.clone();
            // A date that is behind must not make a certificate that the nodes take for expired.
            let renew_now = move || renew(&config, clock_file::latest(&config.state_dir));
            let pem = tokio::task::spawn_blocking(renew_now).await??;
            if pem != served.borrow().pem {
                served.send_replace(ServedCertificate::of(pem)?);
                tracing::info!("the head has a new certificate");
            }
            anyhow::Ok(())
        };
        let trouble = renewal.await.err();
        let trouble =
            trouble.map(|error| format!("the head's certificate cannot be renewed: {error:#}"));
        if let Some(trouble) = &trouble {
            tracing::error!("{trouble}");
        }
        served.send_modify(|served| served.trouble = trouble);
        let interval =
            config.limits.certificate_life.share(1, 10).clamp(Seconds(1), MAX_RENEWAL_INTERVAL);
        tokio::time::sleep(interval.duration()).await;
    }
}
