//! The coordinator's configuration file. docs/reference/configuration.md explains each key.
//!
//! - `s3`: the `[store.s3]` table.
//! - `checksum`: how heads compare their settings.

mod checksum;
pub(crate) mod s3;

use std::{net::SocketAddr, path::PathBuf};

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Bytes, Seconds, typed},
        url::WebUrl,
    },
    job::{
        directories::{AllowList, check_shareable},
        network::Ports,
        spec::Identity,
    },
    node::maintenance::SetLogLevel,
};
use remuda_scheduler::Settings;
use serde::Deserialize;

use self::s3::S3Config;

pub const DEFAULT_PORT: u16 = 7460;

/// `coordinator.toml`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "loopback")]
    pub listen: SocketAddr,
    /// The URL at which other machines reach `listen`. With `https`, the coordinator serves TLS.
    pub url: Option<String>,
    /// A Unix socket on which this machine's users are known by their uid, and need no token.
    pub socket: Option<PathBuf>,
    /// The site's certificate. Without one, the cluster has a certificate authority of its own.
    pub tls: Option<SiteCertificate>,
    pub state_dir: PathBuf,
    /// The URLs of the NATS servers, separated by commas.
    pub nats: String,
    /// Directories that every job may use.
    #[serde(default)]
    pub shared: Vec<PathBuf>,
    /// Whether a job may use its user's home.
    #[serde(default = "yes")]
    pub homes: bool,
    /// Machines with no agent that share the nodes' directories and software.
    #[serde(default)]
    pub login_hosts: Vec<String>,
    /// The first and the last port that tasks on a node's own network may be given.
    pub ports: Option<[u16; 2]>,
    #[serde(default)]
    pub store: StoreConfig,
    #[serde(default)]
    pub limits: Limits,
    /// Whether jobs may run as root. Only a `remuda dev` that root has started sets this.
    #[serde(skip)]
    pub allow_root: bool,
    /// The text that this was read from, for backups and new heads. The file may have changed since.
    #[serde(skip)]
    pub text: Option<String>,
    #[serde(skip)]
    pub set_log_level: Option<SetLogLevel>,
}

/// The `[tls]` table: a certificate that the site provides.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteCertificate {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authority's certificate. Without it, every machine's own roots must trust the certificate.
    pub authority: Option<PathBuf>,
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], DEFAULT_PORT).into()
}

fn yes() -> bool {
    true
}

/// The `[limits]` table.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub suspect_after: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub lost_after: Seconds,
    pub most_silent_percent: usize,
    /// For how long a leader may write nothing before another head takes over.
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub lease: Seconds,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub snapshot_every: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub log_store: Bytes,
    /// For how long a finished job can be looked up. Its usage stays in the totals.
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub history_retention: Seconds,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub least_free_disk: Bytes,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub certificate_life: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub credential_life: Seconds,
    /// How long a person's token is valid by default, and after each renewal.
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub token_life: Seconds,
    /// How long after its creation a person's token can be valid at most.
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub max_token_life: Seconds,
    /// The rate limit of each user.
    pub requests_per_second: u32,
}

/// Fails with `message` unless `holds`.
fn require(holds: bool, message: impl Into<String>) -> Result<(), UserError> {
    if holds { Ok(()) } else { Err(UserError::new(message)) }
}

impl Limits {
    fn check(&self) -> Result<(), UserError> {
        require(self.suspect_after >= Seconds(1), "limits.suspect_after must be at least 1s")?;
        require(
            self.lost_after >= self.suspect_after,
            "limits.lost_after must be at least suspect_after",
        )?;
        require(self.most_silent_percent <= 100, "limits.most_silent_percent must be at most 100")?;
        require(
            (Seconds(1)..=Seconds(60)).contains(&self.lease),
            "limits.lease must be from 1s to 1m",
        )?;
        require(
            self.snapshot_every <= Bytes::mib(256),
            "limits.snapshot_every must be at most 256M",
        )?;
        require(self.log_store >= Bytes::mib(1), "limits.log_store must be at least 1M")?;
        require(
            self.history_retention >= Seconds(1),
            "limits.history_retention must be at least 1s",
        )?;
        require(
            (Seconds(3)..=Seconds::days(825)).contains(&self.certificate_life),
            "limits.certificate_life must be from 3s to 825d",
        )?;
        require(
            (Seconds(3)..=Seconds::days(180)).contains(&self.credential_life),
            "limits.credential_life must be from 3s to 180d",
        )?;
        require(
            (Seconds(1)..=self.max_token_life).contains(&self.token_life),
            "limits.token_life must be from 1s to max_token_life",
        )?;
        require(
            self.max_token_life <= limits::TIME,
            "limits.max_token_life must be at most 3650d",
        )?;
        require(self.requests_per_second >= 1, "limits.requests_per_second must be at least 1")
    }
}

impl Default for Limits {
    fn default() -> Self {
        let Settings { suspect_after, lost_after, most_silent_percent, .. } = Settings::default();
        Self {
            suspect_after,
            lost_after,
            most_silent_percent,
            lease: Seconds(3),
            snapshot_every: Bytes::mib(8),
            log_store: Bytes::gib(8),
            history_retention: Seconds::days(1825),
            least_free_disk: Bytes::mib(64),
            certificate_life: Seconds::days(90),
            credential_life: Seconds::days(30),
            token_life: Seconds::days(90),
            max_token_life: Seconds::days(365),
            requests_per_second: 500,
        }
    }
}

/// The `[store]` table: where users' files are kept, and how many.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct StoreConfig {
    /// With neither `folder` nor `s3`, files are kept in JetStream.
    pub folder: Option<PathBuf>,
    pub s3: Option<S3Config>,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub size: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub quota: Bytes,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub retention: Seconds,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub largest_checkpoint: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub keep_free: Bytes,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            folder: None,
            s3: None,
            size: Bytes::gib(200),
            quota: Bytes::gib(50),
            retention: Seconds::days(30),
            largest_checkpoint: Bytes::gib(8),
            keep_free: Bytes::gib(1),
        }
    }
}

impl StoreConfig {
    pub(crate) fn is_in_nats(&self) -> bool {
        self.folder.is_none() && self.s3.is_none()
    }

    fn check(&self) -> Result<(), UserError> {
        if let Some(s3) = &self.s3 {
            s3.check()?;
        }
        require(self.folder.is_none() || self.s3.is_none(), "store has either `folder` or `s3`")?;
        require(
            self.folder.as_ref().is_none_or(|directory| directory.is_absolute()),
            "store.folder must be an absolute path",
        )?;
        require(
            (Seconds(1)..=limits::TIME).contains(&self.retention),
            "store.retention must be from 1s to 3650d",
        )?;
        require(self.size <= Bytes::gib(1 << 30), "store.size is too large")?;
        require(
            self.largest_checkpoint <= limits::BUNDLE,
            format!("store.largest_checkpoint must be at most {}", limits::BUNDLE),
        )
    }
}

impl Config {
    pub fn is_encrypted(&self) -> bool {
        self.url.as_ref().is_some_and(|url| url.starts_with("https://"))
    }

    /// The directories that a user's jobs may use.
    pub(crate) fn allow_list(&self, user: &Identity) -> AllowList {
        let home = if self.homes { user.home.as_ref() } else { None };
        AllowList::new(self.shared.iter().chain(home).cloned())
    }

    /// The host name or address in `url`.
    pub fn host(&self) -> Result<String, UserError> {
        let url: WebUrl = self.url.as_deref().unwrap_or_default().parse()?;
        Ok(url.host().trim_matches(['[', ']']).to_owned())
    }

    /// The URL that clients are given. `bound` is the address that the coordinator listens on.
    pub(crate) fn public_url(&self, bound: SocketAddr) -> String {
        match &self.url {
            Some(url) => url.trim_end_matches('/').to_owned(),
            None => format!("http://{bound}"),
        }
    }

    pub fn check(&self) -> Result<(), UserError> {
        for directory in &self.shared {
            check_shareable(directory)?;
        }
        self.store.check()?;
        remuda_client::bus::servers(&self.nats)?;
        if let Some(url) = &self.url {
            url.parse::<WebUrl>()?;
        }
        let needs_tls = self.url.is_some() || self.tls.is_some() || !self.listen.ip().is_loopback();
        if needs_tls && !self.is_encrypted() {
            return Err(UserError::new("url must be `https://HOST:PORT`")
                .hint("only a coordinator that listens on loopback may go without one"));
        }
        let shared_bytes: usize =
            self.shared.iter().map(|directory| directory.as_os_str().len()).sum();
        require(
            self.shared.len() <= limits::MOUNTS && shared_bytes <= limits::PATH_BYTES,
            format!(
                "shared has at most {} directories, and {} bytes",
                limits::MOUNTS,
                limits::PATH_BYTES
            ),
        )?;
        if let Some([first, last]) = self.ports {
            let needed = limits::ATTEMPTS_PER_NODE * u32::from(Ports::COUNT);
            require(
                first >= 1024 && u32::from(last) + 1 >= u32::from(first) + needed,
                format!("ports must start at 1024 or above, and span at least {needed}"),
            )?;
        }
        self.limits.check()
    }

    /// The scheduler's part of the configuration.
    pub(crate) fn settings(&self) -> Settings {
        Settings {
            suspect_after: self.limits.suspect_after,
            lost_after: self.limits.lost_after,
            most_silent_percent: self.limits.most_silent_percent,
            ports: self.ports.unwrap_or(Settings::default().ports),
            ..Settings::default()
        }
    }
}
