//! The coordinator's configuration file. docs/reference/configuration.md explains each key.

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

use crate::artifacts::S3Config;

pub const DEFAULT_PORT: u16 = 7460;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "loopback")]
    pub listen: SocketAddr,
    /// How others reach `listen`. With `https`, that has TLS.
    pub url: Option<String>,
    /// Where this machine's users are known by their uid.
    pub socket: Option<PathBuf>,
    /// Without it, the cluster has an authority of its own.
    pub tls: Option<SiteCertificate>,
    pub state_dir: PathBuf,
    /// URLs, with commas between them.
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
    /// The first and the last that tasks on the nodes' own networks are given.
    pub ports: Option<[u16; 2]>,
    #[serde(default)]
    pub store: StoreConfig,
    #[serde(default)]
    pub limits: Limits,
    /// Only a `remuda dev` that root started sets this.
    #[serde(skip)]
    pub allow_root: bool,
    /// What this was read from, for backups. The file may have been changed since.
    #[serde(skip)]
    pub text: Option<String>,
    #[serde(skip)]
    pub set_log_level: Option<SetLogLevel>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteCertificate {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Without it, every machine's own roots must trust the certificate.
    pub authority: Option<PathBuf>,
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], DEFAULT_PORT).into()
}

fn yes() -> bool {
    true
}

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
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub least_free_disk: Bytes,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub certificate_life: Seconds,
    #[serde(deserialize_with = "typed::<_, Seconds, _>")]
    pub credential_life: Seconds,
    /// For each user.
    pub requests_per_second: u32,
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
            least_free_disk: Bytes::mib(64),
            certificate_life: Seconds::days(90),
            credential_life: Seconds::days(30),
            requests_per_second: 500,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct StoreConfig {
    /// With neither of these, files are kept in JetStream.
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
        let rule = match () {
            () if self.folder.is_some() && self.s3.is_some() => "store has either a folder or s3",
            () if self.folder.as_ref().is_some_and(|directory| directory.is_relative()) => {
                "store.folder must be an absolute path"
            }
            () if !(Seconds(1)..=limits::TIME).contains(&self.retention) => {
                "store.retention must be from 1s to 3650d"
            }
            () if self.size > Bytes::gib(1 << 30) => "store.size is too large",
            () if self.largest_checkpoint > limits::BUNDLE => {
                return Err(UserError::new(format!(
                    "store.largest_checkpoint must be at most {}",
                    limits::BUNDLE
                )));
            }
            () => return Ok(()),
        };
        Err(UserError::new(rule))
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

    pub(crate) fn public_url(&self, bound: SocketAddr) -> String {
        self.url
            .as_ref()
            .map_or_else(|| format!("http://{bound}"), |url| url.trim_end_matches('/').to_owned())
    }

    pub fn check(&self) -> Result<(), UserError> {
        self.shared.iter().try_for_each(|directory| check_shareable(directory))?;
        self.store.check()?;
        remuda_client::bus::servers(&self.nats)?;
        self.url.iter().try_for_each(|url| url.parse::<WebUrl>().map(drop))?;
        if !self.is_encrypted()
            && (self.url.is_some() || self.tls.is_some() || !self.listen.ip().is_loopback())
        {
            return Err(UserError::new("url must be `https://HOST:PORT`")
                .hint("only a coordinator that listens on loopback may go without one"));
        }
        if self.shared.len() > limits::MOUNTS
            || self.shared.iter().map(|directory| directory.as_os_str().len()).sum::<usize>()
                > limits::PATH_BYTES
        {
            return Err(UserError::new(format!(
                "shared has at most {} folders, and {} bytes",
                limits::MOUNTS,
                limits::PATH_BYTES
            )));
        }
        let needed = limits::ATTEMPTS_PER_NODE * u32::from(Ports::COUNT);
        if self.ports.is_some_and(|[first, last]| {
            first < 1024 || u32::from(last) + 1 < u32::from(first) + needed
        }) {
            return Err(UserError::new(format!(
                "ports must start at 1024 or above, and span at least {needed}"
            )));
        }
        let limits = self.limits;
        let rule = match () {
            () if limits.suspect_after < Seconds(1) => "suspect_after must be at least 1s",
            () if limits.lost_after < limits.suspect_after => {
                "lost_after must be at least suspect_after"
            }
            () if limits.most_silent_percent > 100 => "most_silent_percent must be at most 100",
            () if !(Seconds(1)..=Seconds(60)).contains(&limits.lease) => {
                "lease must be from 1s to 1m"
            }
            () if limits.snapshot_every > Bytes::mib(256) => "snapshot_every must be at most 256M",
            () if limits.log_store < Bytes::mib(1) => "log_store must be at least 1M",
            () if !(Seconds(3)..=Seconds::days(825)).contains(&limits.certificate_life) => {
                "certificate_life must be from 3s to 825d"
            }
            () if !(Seconds(3)..=Seconds::days(180)).contains(&limits.credential_life) => {
                "credential_life must be from 3s to 180d"
            }
            () if limits.requests_per_second == 0 => "requests_per_second must be at least 1",
            () => return Ok(()),
        };
        Err(UserError::new(format!("limits.{rule}")))
    }

    /// A checksum of what should be the same on every head.
    pub(crate) fn shared_settings(&self) -> u32 {
        let StoreConfig { folder, s3, size, quota, retention, largest_checkpoint, .. } =
            &self.store;
        let store = (
            folder,
            s3.as_ref().map(|s3| (&s3.bucket, s3.endpoint.to_string())),
            size,
            quota,
            retention,
            largest_checkpoint,
        );
        let all = (&self.shared, self.homes, &self.login_hosts, self.ports, self.limits, store);
        crc32fast::hash(format!("{all:?}").as_bytes())
    }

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
