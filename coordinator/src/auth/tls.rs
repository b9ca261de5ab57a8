//! The head's certificate, for REST and NATS: one of the cluster's own authority, or the site's.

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
use remuda_common::base::{error::UserError, time::Timestamp, units::Seconds};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    Keys,
    config::{Config, SiteCertificate},
};

pub(crate) const AUTHORITY: &str = "authority.pem";
pub(crate) const AUTHORITY_KEY: &str = "authority.key";
const SERVER: &str = "server.pem";
const MAX_PAUSE: Seconds = Seconds::minutes(1);
/// Agents get it with each task.
const MAX_AUTHORITY: usize = 16 * 1024;

/// The key is in the same file, so that the two are replaced at once.
pub fn server_file(config: &Config) -> PathBuf {
    config.state_dir.join(SERVER)
}

/// The first line of a certificate's file, which readers of PEM pass over.
#[derive(Serialize, Deserialize)]
struct Label {
    names: BTreeSet<String>,
    life: Seconds,
    expires: Timestamp,
}

fn named(mut params: CertificateParams, name: &str, expires: SystemTime) -> CertificateParams {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(uuid::Uuid::new_v4().as_bytes()));
    // Valid since long ago, so that a head whose date has jumped ahead locks nobody out.
    params.not_before = rcgen::date_time_ymd(2000, 1, 1);
    params.not_after = expires.into();
    params
}

fn authority_params() -> CertificateParams {
    let expires = rcgen::date_time_ymd(2100, 1, 1).into();
    let mut params = named(CertificateParams::default(), "remuda authority", expires);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn authority_key(state_dir: &Path) -> anyhow::Result<KeyPair> {
    let pem =
        files::kept(&state_dir.join(AUTHORITY_KEY), || Ok(KeyPair::generate()?.serialize_pem()))?;
    KeyPair::from_pem(&pem).with_context(|| format!("{AUTHORITY_KEY} is damaged"))
}

fn read(path: &Path) -> Result<String, UserError> {
    fs::read_to_string(path)
        .map_err(|error| UserError::new(format!("cannot read {}: {error}", path.display())))
}

/// What clients are to trust. None where there is no TLS, or where their own roots do. This blocks.
pub fn authority(config: &Config) -> anyhow::Result<Option<String>> {
    match &config.tls {
        _ if !config.is_encrypted() => Ok(None),
        Some(site) => Ok(site.authority()?),
        None => {
            let make =
                || Ok(authority_params().self_signed(&authority_key(&config.state_dir)?)?.pem());
            files::kept(&config.state_dir.join(AUTHORITY), make).map(|pem| Some(pem + "\n"))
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
    Ok(builder.with_no_client_auth().with_single_cert(chain(pem), key)?)
}

impl SiteCertificate {
    fn authority(&self) -> Result<Option<String>, UserError> {
        let Some(path) = &self.authority else { return Ok(None) };
        let text = read(path)?;
        // Anyone may ask for it, and the file may hold a key too.
        let blocks = text.split_inclusive("-----END CERTIFICATE-----");
        let blocks = blocks.filter_map(|block| {
            Some(block[block.find("-----BEGIN CERTIFICATE-----")?..].replace('\r', "") + "\n")
        });
        let pem = String::from_iter(blocks);
        remuda_client::bus::roots(&pem).map_err(|error| error.at(path.display()))?;
        if pem.len() > MAX_AUTHORITY {
            Err(UserError::new("it is over 16 KiB")
                .hint("keep only the authority that signed the head's certificate")
                .at(path.display()))
        } else {
            Ok(Some(pem))
        }
    }

    /// With its key. It is checked as a client would, or a wrong one would shut every node out.
    pub fn load(&self, host: &str) -> Result<String, UserError> {
        let pem = format!("{}\n{}", read(&self.certificate)?, read(&self.key)?);
        let roots = match self.authority()? {
            Some(authority) => remuda_client::bus::roots(&authority)?,
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                roots
            }
        };
        let check = || {
            let chain = chain(&pem);
            let (own, others) = chain.split_first().context("it holds no certificate in PEM")?;
            server_config(&pem)?;
            let verifier =
                WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?;
            anyhow::Ok(verifier.verify_server_cert(
                own,
                others,
                &ServerName::try_from(host)?,
                &[],
                UnixTime::now(),
            )?)
        };
        check().map(|_| pem.clone()).map_err(|error| {
            UserError::new(format!("{} cannot serve {host}: {error:#}", self.certificate.display()))
                .hint("it needs that name, its own key, its whole chain, and an authority that is not itself; give that too, unless every machine trusts it")
        })
    }
}

fn own_certificate(config: &Config, known: Option<&str>, now: Timestamp) -> anyhow::Result<String> {
    let mut names =
        BTreeSet::from([config.host()?, "localhost".to_owned(), "127.0.0.1".to_owned()]);
    names.extend(
        gethostname::gethostname()
            .into_string()
            .ok()
            .filter(|name| ServerName::try_from(&name[..]).is_ok()),
    );
    let life = config.limits.certificate_life;
    let is_good = |pem: &&str| {
        let label = serde_json::from_str::<Label>(pem.lines().next().unwrap_or_default());
        label.is_ok_and(|label| {
            (&label.names, label.life) == (&names, life) && now + life.share(2, 3) < label.expires
        })
    };
    if let Some(pem) = known.filter(is_good) {
        return Ok(pem.to_owned());
    }
    let key = KeyPair::generate()?;
    let expires = now + life;
    let end = UNIX_EPOCH + Duration::from_millis(expires.millis().unsigned_abs());
    let mut params =
        named(CertificateParams::new(Vec::from_iter(names.clone()))?, "remuda head", end);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let certificate = params
        .signed_by(&key, &Issuer::new(authority_params(), authority_key(&config.state_dir)?))?;
    Ok(format!(
        "{}\n{}{}",
        serde_json::to_string(&Label { names, life, expires })?,
        certificate.pem(),
        key.serialize_pem()
    ))
}

/// The authority of the routes between nats-servers, and this head's certificate with its key. Only heads
/// can make either, so they need not expire.
pub(crate) fn for_routes(keys: &Keys, host: &str) -> anyhow::Result<[String; 2]> {
    // PKCS #8 around an Ed25519 seed, as in RFC 8410.
    let der = [&hex::decode("302e020100300506032b657004220420")?[..], &keys.routes_seed()].concat();
    let authority_key = KeyPair::try_from(der)?;
    let key = KeyPair::generate()?;
    let authority = authority_params().self_signed(&authority_key)?;
    let mut params = named(
        CertificateParams::new([host.to_owned()])?,
        "remuda route",
        rcgen::date_time_ymd(2100, 1, 1).into(),
    );
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    let certificate = params.signed_by(&key, &Issuer::new(authority_params(), authority_key))?;
    Ok([authority.pem(), certificate.pem() + &key.serialize_pem()])
}

/// Brings the head's certificate up to date, and gives its text. This blocks.
pub fn renew(config: &Config, now: Timestamp) -> anyhow::Result<String> {
    let known = if_present(fs::read_to_string(server_file(config)))?;
    let pem = match &config.tls {
        Some(site) => site.load(&config.host()?)?,
        None => own_certificate(config, known.as_deref(), now)?,
    };
    if known.as_ref() != Some(&pem) {
        files::replace(&server_file(config), pem.as_bytes(), PRIVATE)?;
    }
    Ok(pem)
}

/// The certificate in use, and why there is no newer one.
pub(crate) struct Served {
    pem: String,
    pub config: Arc<ServerConfig>,
    pub trouble: Option<String>,
}

impl Served {
    fn of(pem: String) -> anyhow::Result<Self> {
        Ok(Self { config: server_config(&pem)?.into(), pem, trouble: None })
    }

    /// The last one will do for a start, so that a full disk keeps no coordinator down. This blocks.
    pub fn open(config: &Config, now: Timestamp) -> anyhow::Result<Option<watch::Sender<Self>>> {
        if !config.is_encrypted() {
            return Ok(None);
        }
        let pem = renew(config, now)
            .or_else(|error| fs::read_to_string(server_file(config)).map_err(|_| error))?;
        Ok(Some(watch::Sender::new(Self::of(pem)?)))
    }
}

/// `remuda nats` sees the new file by itself.
pub(crate) async fn keep_renewed(
    config: Arc<Config>,
    served: watch::Sender<Served>,
) -> anyhow::Result<()> {
    loop {
        let renewal = async {
            let config = config.clone();
            let now = SystemTime::now().into();
            let pem = tokio::task::spawn_blocking(move || renew(&config, now)).await??;
            if pem != served.borrow().pem {
                served.send_replace(Served::of(pem)?);
                tracing::info!("the head has a new certificate");
            }
            anyhow::Ok(())
        };
        let trouble = renewal.await.err();
        let trouble =
            trouble.map(|error| format!("the head's certificate cannot be renewed: {error:#}"));
        for trouble in trouble.iter() {
            tracing::error!("{trouble}");
        }
        served.send_modify(|served| served.trouble = trouble);
        let pause = config.limits.certificate_life.share(1, 10).clamp(Seconds(1), MAX_PAUSE);
        tokio::time::sleep(pause.duration()).await;
    }
}
